"""The scheduler: one detached process that starts a sweep's trials in order, until none is queued.

A trial is due once fewer than `max_parallel` before it are unfinished. That never stops being true, so the
limit needs no state, and holds across any number of schedulers. Readers and the trials' followers replace a
scheduler that has died, as it does their followers.
"""

from __future__ import annotations

import atexit
import contextlib
import json
import sys
import threading
import time
from collections.abc import Mapping
from pathlib import Path

from ..store.job_folder import JobFolder, Unreadable
from ..store.store import JobStore
from ..store.sweep_folder import SweepFolder
from . import sweep_queue
from .supervisor import FollowerSupervisor, ensure_scheduler, start_follower

_TURN_SECONDS = 0.1
_STAND_BY_SECONDS = 0.5


def stand_by(trial: JobFolder, secrets: Mapping[str, str]) -> None:
    """For a trial's follower, which may be the last process that has the secrets."""
    sweep = SweepFolder.of(trial)
    if sweep is None:
        return

    def check() -> None:
        with contextlib.suppress(OSError, Unreadable):
            ensure_scheduler(sweep, secrets)

    def keep_checking() -> None:
        while True:
            time.sleep(_STAND_BY_SECONDS)
            check()

    threading.Thread(target=keep_checking, daemon=True).start()
    atexit.register(check)


class _Scheduler:
    def __init__(self, sweep: SweepFolder, secrets: Mapping[str, str]) -> None:
        self._places, self._secrets = sweep.record.max_parallel, secrets
        self._left = {trial: FollowerSupervisor(trial, secrets) for trial in sweep.trials()}

    def run(self) -> None:
        for trial in list(self._left)[self._places :]:
            with contextlib.suppress(OSError, Unreadable):
                sweep_queue.mark(trial, sweep_queue.QUEUED)  # it may say that it needs a secret
        while any(map(sweep_queue.is_queued, self._left)):
            self._take_turn()
            time.sleep(_TURN_SECONDS)

    def _take_turn(self) -> None:
        ahead = 0
        for trial in list(self._left):
            try:
                if trial.finished or not trial.exists:
                    del self._left[trial]
                    continue
                self._tend(trial, is_due=ahead < self._places)
            except Unreadable:
                del self._left[trial]  # a damaged trial must not hold up the rest
            except OSError as error:  # next turn, then
                print(error, file=sys.stderr, flush=True)
                time.sleep(_STAND_BY_SECONDS)
            ahead += 1

    def _tend(self, trial: JobFolder, *, is_due: bool) -> None:
        if not sweep_queue.is_queued(trial):
            _ = trial.record, trial.launch  # without which no follower could end it
            self._left[trial].ensure_follower()
        elif not sweep_queue.end_if_cancelled(trial) and is_due:
            sweep_queue.mark(trial, "")
            with contextlib.closing(trial.follower_lock()) as lock:
                if lock.acquire() and sweep_queue.is_queued(trial):
                    start_follower(trial, lock, self._secrets)


def main(path: str) -> None:
    """Its lock is inherited. Secrets come on standard input."""
    folder = Path(path)
    _Scheduler(SweepFolder(JobStore(folder.parents[1]), folder.name), json.load(sys.stdin)).run()
