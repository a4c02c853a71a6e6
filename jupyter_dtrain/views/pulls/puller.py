"""Applies an ended job's changes to the kernel, and tells the user what was left out."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ...capture.effects.written_paths import may_overlap
from ...client.job_handle import JobHandle
from ...errors import DTrainError, Refused
from ...follower.returned_files import ReturnedFiles, return_files
from ...runtime.changes.shards.index import SHARDS
from ...runtime.changes.unavailable import Unavailable
from ...snapshot import Claim, State
from ...store.claims import read_claim, this_kernel, write_claim
from ...wording import counted, listed
from .binding import Binding, BindRequest, BindResult, bind_copies
from .guards import StaleGuards
from .originals import Originals
from .pending import PendingJob

_MOST_KEPT = 3  # how many jobs' originals are kept for a later `pull`


class Puller:
    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self._kept: dict[str, tuple[JobHandle, Originals]] = {}  # by job id
        self._holders: dict[str, set[str]] = {}  # the variables that each kept job changed in place
        self.guards = StaleGuards(namespace)

    def keep(self, handle: JobHandle, originals: Originals) -> None:
        self._kept.pop(handle.id, None)
        self._kept = dict([*self._kept.items(), (handle.id, (handle, originals))][-_MOST_KEPT:])

    def has_bound(self, handle: JobHandle) -> bool:
        claim = read_claim(handle.folder)
        return bool(claim and claim.kernel == this_kernel() and (claim.bound or claim.superseded))

    def tidy(self) -> None:
        """Releases the originals that the user has dropped, so that their memory is freed."""
        for job_id, (handle, originals) in list(self._kept.items()):
            if job_id not in self._holders and handle.folder.finished:
                self._holders[job_id] = _changed_in_place(handle)
            if not originals.are_still_in_use(self._namespace, self._holders.get(job_id, ())):
                del self._kept[job_id]
        self._holders = {job_id: names for job_id, names in self._holders.items() if job_id in self._kept}
        self.guards.tidy()

    def receive(self, pending: PendingJob) -> BindResult:
        """Binds the variables that were expected from a job that has succeeded."""
        handle, record = pending.handle, pending.handle.folder.record
        taken = {name for name in handle.variables() if pending.is_rebound(name)}
        bound = self._bind(handle, pending.originals, BindRequest(pending.asked, taken, pending.reseeded))
        files = ReturnedFiles.of(handle.folder)
        self.guards.add_files(record.origin.folder, files.left)
        for warning in _warnings(pending, bound, files):
            print(warning, file=sys.stderr)
            pending.claim(warning)
        pending.claim(bound=True, names=tuple(bound.names))
        return bound

    def pull(
        self, handle: JobHandle, names: Sequence[str], originals: Originals | None
    ) -> tuple[BindResult, str]:
        """Pulls the named variables, or else all variables and files. Returns the result and a message."""
        if not originals and handle.id in self._kept:
            _, originals = self._kept[handle.id]
        has = handle.variables()
        names = names or (() if handle.runs_notebook_code else handle.folder.record.pull)
        Refused.raise_for(handle.why_lacking(name) for name in names if name not in has)
        if originals:
            self.guards.lift(originals.baseline.tokens)
        bound = self._bind(handle, originals, BindRequest(tuple(names), overwrites=True))
        record = handle.folder.record
        files = ReturnedFiles({}, [], {})
        if not names and not record.trial and handle.runs_notebook_code:
            files = return_files(handle.folder, Path(record.origin.folder or os.getcwd()))
        for why in files.left.values():
            print(why, file=sys.stderr)
        for name, why in bound.problems.items():
            if not names and type(self._namespace.get(name)) is not Unavailable:
                print(why, file=sys.stderr)
        earlier = read_claim(handle.folder) or Claim("")
        kernel = this_kernel()
        before = earlier.names if earlier.bound and earlier.kernel == kernel else ()
        write_claim(
            handle.folder, Claim(kernel, True, tuple(dict.fromkeys((*before, *bound.names))), earlier.notes)
        )
        Refused.raise_for(bound.problems[name] for name in names if name in bound.problems)
        return bound, _describe_pull(handle, bound, files, in_place=bool(originals))

    def _bind(self, handle: JobHandle, originals: Originals | None, wanted: BindRequest) -> BindResult:
        summary = handle.summary()
        if not (summary and originals):
            if not handle.has_results and (originals or wanted.names):
                raise DTrainError(handle.why_lacking(""))
            return bind_copies(handle, self._namespace, wanted)
        bound = Binding(handle, summary, originals, self._namespace).bind(wanted)
        originals.note_bound(self._namespace, [*bound.names, *summary.deleted])
        self.guards.add_stale(bound.stale)
        return bound


def _changed_in_place(handle: JobHandle) -> set[str]:
    try:
        summary = handle.summary()
    except DTrainError:  # a later pull reports the error
        return set()
    return set(summary.variables_of(summary.groups)) if summary else set()


def _describe_pull(handle: JobHandle, bound: BindResult, files: ReturnedFiles, in_place: bool) -> str:
    parts = [listed(bound.names), counted(len(files.placed), "file") if files.placed else ""]
    state = handle.snapshot(figures=False).state
    when = {
        State.FAILED: ", as it was when it failed",
        State.CANCELLED: ", as it was when it was cancelled",
    }.get(state, "")
    lines = [f"Pulled {' and '.join(filter(None, parts)) or 'nothing'} from job {handle.id}{when}."]
    if when and (handle.folder.results / SHARDS).exists():
        lines.append("Each rank saved its shards where it stopped, so they may be a training step apart.")
    if not in_place and _changed_in_place(handle).intersection(bound.names):
        lines.append("These are new objects, since this kernel does not have the ones that went out.")
    return "\n".join([*lines, *files.notes(handle.folder)])


def _names(names: Sequence[str]) -> str:
    return listed(names, "`{}`")


def _warnings(pending: PendingJob, bound: BindResult, files: ReturnedFiles) -> Iterator[str]:
    """Yields a warning for each way in which the kernel's work meanwhile clashed with the job's."""
    job_id, home = pending.handle.id, pending.handle.folder.record.origin.folder
    if bound.left:
        yield (
            f"{_names(bound.left)} changed here while job {job_id} ran, so it was left alone. "
            f"To replace it with the job's: %dtrain pull {job_id}"
        )
    if rebound := [name for name in bound.rebound if pending.is_worth_telling(name)]:
        hint = f"dtrain.get_job({job_id!r}).result({rebound[0]!r})"
        yield f"{_names(rebound)} was rebound after the submit, so it was left alone. The job's: {hint}"
    if set(bound.generators_left) & set(pending.generators):
        yield f"Random numbers were drawn here while job {job_id} ran, so they don't go on from the job's."
    too_early = [f"`{name}`" for name in bound.names if name in pending.names_read]
    too_early += [
        name for name in files.placed if any(may_overlap(name, path, home) for path in pending.paths_named)
    ]
    if too_early:
        what = listed(too_early)
        yield f"Job {job_id} has changed {what}, which a cell used meanwhile. Run that cell again."
