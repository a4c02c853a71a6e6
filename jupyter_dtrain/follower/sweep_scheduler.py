"""Runs a sweep's scheduler: a detached process that starts the trials in order, until none is queued.

A trial is due once fewer than `max_parallel` before it are unfinished. That never stops being true, so the
limit needs no state, and holds across any number of schedulers.
"""

from __future__ import annotations

import contextlib
import json
import sys
import time
from collections.abc import Mapping
from pathlib import Path

from ..store.job_folder import JobFolder, Unreadable
from ..store.store import JobStore
from ..store.sweep_folder import QUEUED, SweepFolder, end_if_cancelled, is_queued, set_queued_activity
from .supervisor import FollowerSupervisor, start_follower

_POLL_SECONDS = 0.1
_SECONDS_AFTER_ERROR = 0.5


class _Scheduler:
    def __init__(self, sweep: SweepFolder, secrets: Mapping[str, str]) -> None:
        self._max_parallel, self._secrets = sweep.record.max_parallel, secrets
        self._unfinished = {trial: FollowerSupervisor(trial, secrets) for trial in sweep.trials()}

    def run(self) -> None:
        for trial in list(self._unfinished)[self._max_parallel :]:
            with contextlib.suppress(OSError, Unreadable):
                set_queued_activity(trial, QUEUED)  # clears any earlier blocker
        while any(map(is_queued, self._unfinished)):
            self._check_all()
            time.sleep(_POLL_SECONDS)

    def _check_all(self) -> None:
        ahead = 0
        for trial in list(self._unfinished):
            try:
                if trial.finished or not trial.exists:
                    del self._unfinished[trial]
                    continue
                self._check(trial, is_due=ahead < self._max_parallel)
            except Unreadable:
                del self._unfinished[trial]  # a damaged trial must not hold up the rest
            except OSError as error:  # the trial is checked again in the next round
                print(error, file=sys.stderr, flush=True)
                time.sleep(_SECONDS_AFTER_ERROR)
            ahead += 1

    def _check(self, trial: JobFolder, *, is_due: bool) -> None:
        if not is_queued(trial):
            _ = trial.record, trial.launch  # raises for a damaged trial, which no follower could end
            self._unfinished[trial].ensure_follower()
        elif not end_if_cancelled(trial) and is_due:
            set_queued_activity(trial, "")
            with contextlib.closing(trial.follower_lock()) as lock:
                if lock.acquire() and is_queued(trial):
                    start_follower(trial, lock, self._secrets)


def main(path: str) -> None:
    """Schedules the sweep at `path`. The process inherits its lock, and secrets come on standard input."""
    folder = Path(path)
    _Scheduler(SweepFolder(JobStore(folder.parents[1]), folder.name), json.load(sys.stdin)).run()
