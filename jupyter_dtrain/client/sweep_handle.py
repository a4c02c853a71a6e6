"""Implements every operation on a recorded sweep, with the same methods as `JobHandle` where they apply."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable

from ..errors import DTrainError, JobFailed, Refused, WaitTimeout
from ..locks import Lock
from ..snapshot import Snapshot, State, SweepSnapshot
from ..store.job_folder import Unreadable
from ..store.record import Record
from ..store.sweep_folder import SweepFolder, remove_empty
from .handle import Handle
from .job_handle import JobHandle

_FAILURES_LISTED = 8


class SweepHandle(Handle):
    def __init__(self, folder: SweepFolder, owner: Lock | None = None) -> None:
        super().__init__("Sweep", folder.id, list(folder.trials()), owner)
        self.folder = folder
        self._trials = [JobHandle(folder.store, trial) for trial in self._jobs]
        self._ended: dict[str, Snapshot] = {}

    @property
    def trials(self) -> list[JobHandle]:
        """Returns the trials in the grid's order, without those that were deleted."""
        return [trial for trial in self._trials if trial.folder.exists]

    def snapshot(self, *, figures: bool = False) -> SweepSnapshot:
        """Returns the readable trials' snapshots. `figures` is ignored, since a sweep's card has none."""
        found, record = [], self.folder.record
        for trial in self.trials:
            with contextlib.suppress(Unreadable):
                found.append(self._ended.get(trial.id) or trial.snapshot(figures=False))
        if not found:
            raise Unreadable(f"Sweep {self.id} has been deleted.")
        self._ended = {each.id: each for each in found if each.state.finished}
        return SweepSnapshot(self.id, record.name, tuple(found), record.max_parallel)

    @property
    def finished(self) -> bool:
        return self.snapshot().finished

    def await_end(self, timeout: float | None = None, tick: Callable[[], object] | None = None) -> None:
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        for trial in self.trials:
            left = None if timeout is None else max(0, deadline - time.monotonic())
            try:
                with contextlib.suppress(Unreadable):
                    trial.await_end(left, tick)
            except WaitTimeout:
                alive = sum(not each.state.finished for each in self.snapshot().trials)
                raise WaitTimeout(
                    f"Sweep {self.id} still has {alive} of {len(self.trials)} trials to go "
                    f"after {timeout:g} s. It goes on."
                ) from None

    def raise_unless_succeeded(self) -> None:
        trials = self.snapshot().trials
        failed = [each for each in trials if each.state == State.FAILED]
        cancelled = sum(each.state == State.CANCELLED for each in trials)
        if not failed and not cancelled:
            return
        counts = [f"{len(failed)} failed"] * bool(failed) + [f"{cancelled} cancelled"] * bool(cancelled)
        lines = [f"Sweep {self.id}, of {len(trials)} trials: {', '.join(counts)}."]
        lines += [
            f"  {each.id} ({label(each)}): {each.failure and each.failure.summary}"
            for each in failed[:_FAILURES_LISTED]
        ]
        if failed and (first := failed[0].failure) and (first.traceback or first.hint):
            lines.append(f"\nJob {failed[0].id}: {first}")
        raise JobFailed("\n".join(lines))

    def request_cancel(self) -> bool:
        """Cancels the trials from last to first, so that none starts. Returns False if all have ended."""
        alive = [trial for trial in self.trials if not trial.folder.finished]
        for trial in reversed(alive):
            try:
                with contextlib.suppress(FileNotFoundError):
                    trial.folder.request_cancel()
            except OSError as error:
                raise DTrainError(
                    f"Sweep {self.id} can't be asked to stop: {error}. Fix that and try again."
                ) from None
        for trial in alive:
            _ = trial.finished  # starts a follower, if there is none to act on the request
        return bool(alive)

    def delete(self, *, models: bool = False) -> list[str]:
        """Deletes an ended sweep's trials. Returns the registered models that were deleted."""
        with contextlib.suppress(Unreadable):
            if not self.finished:
                raise DTrainError(f"Sweep {self.id} has not ended. Cancel it first: dtrain cancel {self.id}")
        removed, problems = [], []
        for trial in self.trials:
            try:
                removed += trial.delete(models=models)
            except DTrainError as error:
                problems.append(str(error))
        remove_empty(self.folder.store)
        Refused.raise_for(problems)
        return removed


def record_of(handle: JobHandle | SweepHandle) -> Record:
    """Returns a job's record, or for a sweep that of its first trial."""
    return (handle.trials[0] if isinstance(handle, SweepHandle) else handle).folder.record


def label(trial: Snapshot) -> str:
    return ", ".join(f"{name}={value}" for name, value in trial.trial.values) if trial.trial else ""
