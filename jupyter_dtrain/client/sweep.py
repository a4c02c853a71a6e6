"""Defines `Sweep`, which represents a sweep in the Python API."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, overload

from ..errors import DTrainError, public_api
from ..snapshot import State
from ..spec.values import suggest
from ..wording import listed
from .job import Job, ShowCard, Submitted
from .job_handle import JobHandle
from .sweep_handle import SweepHandle
from .sweep_table import last_metrics, table_of


class Sweep(Submitted[SweepHandle], Sequence[Job]):
    """Holds the jobs of one `--sweep`, in the grid's order. Any process can `dtrain.get_job` it."""

    @public_api
    def table(self) -> list[dict[str, Any]]:
        """Returns a row for each trial: `id`, `state`, the swept values, and each metric's last value."""
        return table_of(self._handle.folder.store, self._handle.snapshot().trials)

    @public_api
    def best(self, metric: str, mode: str = "min") -> Job:
        """Waits for all trials. Returns the successful one whose last `metric` is lowest, or highest."""
        if mode not in ("min", "max"):
            raise DTrainError(f'mode={mode!r}: expected "min" or "max".')
        with self._handle.interruptible():
            self._handle.await_end()
        store, trials = self._handle.folder.store, self._handle.snapshot().trials
        last = {each.id: last_metrics(store, each) for each in trials if each.state == State.SUCCEEDED}
        if not last:
            self._handle.raise_unless_succeeded()
        names = list(dict.fromkeys(name for each in last.values() for name in each))
        if metric not in names:
            known = f" They have: {listed(names)}." if names else " Report one with dtrain.log(loss=…)."
            raise DTrainError(
                f"No trial of sweep {self.id} that succeeded has the metric {metric!r}."
                + (suggest(str(metric), names) or known)
            )
        scored = [job for job in self if not math.isnan(last.get(job.id, {}).get(metric, math.nan))]
        if not scored:
            raise DTrainError(f"{metric} ended as NaN in every trial of sweep {self.id}, so none is best.")
        return (min if mode == "min" else max)(scored, key=lambda job: last[job.id][metric])

    @overload
    def __getitem__(self, index: int) -> Job: ...
    @overload
    def __getitem__(self, index: slice) -> list[Job]: ...
    def __getitem__(self, index: int | slice) -> Job | list[Job]:
        return list(self)[index]

    def __iter__(self) -> Iterator[Job]:
        return (Job(trial, self._show_card) for trial in self._handle.trials)

    def __len__(self) -> int:
        return len(self._handle.trials)

    def __repr__(self) -> str:
        try:
            return f"<Sweep {self.id} {self.name!r} of {len(self)}: {self._handle.snapshot().state}>"
        except DTrainError:
            return f"<Sweep {self.id}: deleted or damaged>"


def job_or_sweep(handle: JobHandle | SweepHandle, show_card: ShowCard) -> Job | Sweep:
    return Sweep(handle, show_card) if isinstance(handle, SweepHandle) else Job(handle, show_card)
