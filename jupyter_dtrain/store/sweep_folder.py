"""Stores a sweep's list of trials and its limit, and the state of the trials that are still queued."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..locks import Lock
from ..runtime.system.files import write_atomically
from ..snapshot import Blocker, State
from .job_folder import JobFolder, Unreadable
from .store import JobStore, is_id

_RECORD = "sweep.json"
QUEUED = "queued, until an earlier trial ends"


@dataclass(frozen=True)
class SweepRecord:
    name: str
    submitted_at: float
    trials: list[str]  # job ids, in the grid's order
    max_parallel: int


class SweepFolder:
    def __init__(self, store: JobStore, sweep_id: str) -> None:
        self.store, self.id = store, sweep_id
        self.path = store.home / "sweeps" / sweep_id
        self.scheduler_log = self.path / "scheduler.log"

    @classmethod
    def of(cls, job: JobFolder) -> SweepFolder | None:
        """Returns the job's sweep, if it is in this store. An adopted trial's sweep is on another machine."""
        with contextlib.suppress(Unreadable):
            if trial := job.record.trial:
                sweep = cls(JobStore(job.path.parents[1]), trial.sweep)
                return sweep if sweep.exists else None
        return None

    def scheduler_lock(self) -> Lock:
        return Lock(self.path / "scheduler.lock")

    def owner_lock(self) -> Lock:
        """Returns the lock of a headless wait. Each trial's owner lock is a link to it."""
        return Lock(self.path / "owner.lock")

    def create(self, record: SweepRecord) -> None:
        write_atomically(self.path / _RECORD, json.dumps(dataclasses.asdict(record), indent=2) + "\n")

    @functools.cached_property
    def record(self) -> SweepRecord:
        try:
            return SweepRecord(**json.loads((self.path / _RECORD).read_bytes()))
        except (OSError, ValueError, TypeError):
            raise Unreadable(f"Sweep {self.id} has been deleted, or {self.path} is damaged.") from None

    @property
    def exists(self) -> bool:
        try:
            return is_id(self.id) and bool(self.record)
        except Unreadable:
            return False

    def trials(self) -> Iterator[JobFolder]:
        """Yields the trials that have not been deleted."""
        return (trial for trial in map(self.store.folder, self.record.trials) if trial.exists)


def all_in(store: JobStore) -> list[SweepFolder]:
    """Returns the store's sweeps that still have a trial, newest first."""
    found = (sweep for sweep in _recorded(store) if any(sweep.trials()))
    return sorted(found, key=lambda sweep: -sweep.record.submitted_at)


def remove_empty(store: JobStore) -> None:
    for sweep in _recorded(store):
        # A submit holds the scheduler's lock until it has published the trials.
        if not sweep.scheduler_lock().held() and not any(sweep.trials()):
            shutil.rmtree(sweep.path, ignore_errors=True)


def _recorded(store: JobStore) -> Iterator[SweepFolder]:
    sweeps = (SweepFolder(store, path.name) for path in store.home.glob("sweeps/*"))
    return (sweep for sweep in sweeps if sweep.exists)


def is_queued(trial: JobFolder) -> bool:
    return not trial.follower_log.exists() and not trial.finished and trial.exists


def set_queued_activity(trial: JobFolder, activity: str, blocker: Blocker | None = None) -> None:
    _update_queued(trial, activity=activity, blocker=blocker)


def end_if_cancelled(trial: JobFolder) -> bool:
    """Ends a queued trial if it was cancelled. Nothing was launched, so that needs no follower."""
    if cancelled := trial.check_cancelled():
        _update_queued(trial, state=State.CANCELLED, ended_at=time.time())
    return cancelled


def _update_queued(trial: JobFolder, **changes: Any) -> None:
    """Saves a queued trial's state. The trial has no follower yet, so any holder of its lock may write."""
    with contextlib.closing(trial.follower_lock()) as lock:
        if lock.acquire() and is_queued(trial):
            trial.save(dataclasses.replace(trial.record.first_snapshot(), as_of=time.time(), **changes))
