"""Updates the state of queued trials. They have no follower yet, so whoever holds that lock may write it."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from typing import Any

from ..snapshot import Blocker, State
from ..store.job_folder import JobFolder

QUEUED = "queued, until an earlier trial ends"


def is_queued(trial: JobFolder) -> bool:
    return not trial.follower_log.exists() and not trial.finished and trial.exists


def mark(trial: JobFolder, activity: str, blocker: Blocker | None = None) -> None:
    _update(trial, activity=activity, blocker=blocker)


def end_if_cancelled(trial: JobFolder) -> bool:
    """Ends a queued trial if it was cancelled. Nothing was launched, so that needs no follower."""
    if cancelled := trial.check_cancelled():
        _update(trial, state=State.CANCELLED, ended_at=time.time())
    return cancelled


def _update(trial: JobFolder, **changes: Any) -> None:
    with contextlib.closing(trial.follower_lock()) as lock:
        if lock.acquire() and is_queued(trial):
            trial.save(dataclasses.replace(trial.record.first_snapshot(), as_of=time.time(), **changes))
