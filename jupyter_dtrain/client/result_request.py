"""Checks what `Job.result` is asked for, and loads it from the results of one rank or of all."""

from __future__ import annotations

import contextlib
import operator
from typing import Any

from ..errors import DTrainError
from ..runtime.changes.summary import SUMMARY, folder_of
from ..runtime.protocol.manifest import RETURNED
from ..spec.values import suggest_name
from ..wording import listed
from .job_handle import JobHandle

_ALL = "all"


def _number_of(rank: Any) -> int:
    with contextlib.suppress(TypeError):  # an array has `__index__` too
        if not isinstance(rank, bool):
            return operator.index(rank)
    raise DTrainError(f'rank={rank!r}: expected the number of a rank, or "all".')


class ResultRequest:
    def __init__(self, handle: JobHandle, name: str | None, rank: Any) -> None:
        """Raises at once if the job can't have these results, so that nobody waits for it in vain."""
        if not isinstance(name, str | None):
            raise DTrainError(f"name={name!r}: expected the name of one variable. Give a rank as rank=N.")
        record = handle.folder.record
        self._handle, self._name = handle, name or (RETURNED if record.returns else None)
        self._names = record.pull if self._name is None else (self._name,)
        self._is_all = isinstance(rank, str) and rank == _ALL
        if self._is_all:
            self._ranks = list(range(handle.folder.launch.world_size))
        else:
            self._ranks = [_number_of(rank)]
            handle.check_rank(*self._ranks)
        is_kept = self._names and {*self._names} <= {*record.pull, *[RETURNED] * record.returns}
        if any(self._ranks) and not is_kept:
            named = f"it named {listed(record.pull, '`{}`')}" if record.pull else "it named none"
            raise DTrainError(
                f"Ranks other than 0 keep only what --pull names, and for job {handle.id} {named}."
                + (suggest_name(name or "", record.pull) or f" Submit again with --pull {name or 'NAMES'}.")
            )

    def load(self, namespace: dict[str, Any]) -> Any:
        values = [self._load(namespace, rank) for rank in self._ranks]
        return values if self._is_all else values[0]

    def _load(self, namespace: dict[str, Any], rank: int) -> Any:
        handle = self._handle
        if rank and not (folder_of(handle.folder.results, rank) / SUMMARY).exists():
            return self._without_results(rank)
        values, problems = handle.results(namespace, self._names or None, rank)
        if missing := [each for each in self._names if each not in values]:
            reasons = dict.fromkeys(problems.get(each) or handle.why_lacking(each) for each in missing)
            where = f"On rank {rank}: " if rank or self._is_all else ""
            raise DTrainError("\n".join(why if f"rank {rank} " in why else where + why for why in reasons))
        return values if self._name is None else values[self._name]

    def _without_results(self, rank: int) -> None:
        """Returns None for a function that returned it, which is not saved. Otherwise it raises the cause."""
        handle, summary = self._handle, self._handle.summary()
        if handle.has_results and not (summary and summary.has_other_ranks):
            raise DTrainError(
                f"Job {handle.id} was submitted by an earlier jupyter-dtrain, which kept only rank 0's "
                "variables. Submit it again."
            )
        if handle.folder.launch.forms_cluster:
            raise DTrainError(f"Only rank 0 of job {handle.id} ran the code. The others were its workers.")
        if handle.folder.record.pull or not summary:
            raise DTrainError(
                f"Rank {rank} of job {handle.id} exited or was lost before it saved its results."
            )
