"""When the follower asks a job to stop, and when it stops asking."""

from __future__ import annotations

import contextlib
import math
import time
from typing import Any

from ..backends import Backend
from ..runtime.events import past_timeout
from ..runtime.result_saver import SECONDS_TO_SAVE
from .attempts import AttemptFolder
from .folder import JobFolder
from .progress import Progress

_TIMEOUT_MARGIN = 60  # the agents keep the deadline; this is for agents that hang


def request_cancel(folder: JobFolder) -> None:
    with contextlib.suppress(OSError):
        folder.request_cancel()


def cancel_requested(folder: JobFolder) -> bool:
    if folder.record.owned and not folder.owner_lock().held():
        request_cancel(folder)
    return folder.cancel_requested_at is not None


class Stopper:
    def __init__(self, attempt: AttemptFolder, backend: Backend[Any], progress: Progress) -> None:
        self._attempt, self._backend, self._progress = attempt, backend, progress
        self._asked = False
        self._stopping_since = math.inf
        self.forced = False

    def stop_if_due(self, *, informed: bool) -> None:
        """`informed` once the events so far are folded in. Till then, busy nodes look like absent ones."""
        attempt, backend, course = self._attempt, self._backend, self._progress.course
        cancelled, failed = cancel_requested(attempt.job), self._overdue() or course.doomed
        if attempt.job.record.adopted and attempt.number < attempt.job.record.retries:
            failed = False  # the machine that submitted it would take this one's stop for a cancel
        if not (cancelled or failed):
            return
        self._stopping_since = min(self._stopping_since, time.monotonic())
        patience = 3 * attempt.launch.limits.stop_grace + backend.seconds_to_save
        patience += SECONDS_TO_SAVE * course.had_to_wait_for_results
        # A remote job is billed until the platform ends it, also once its agents have nothing left to do.
        idle = cancelled and backend.remote and informed and not course.at_work
        try:
            if not self._asked and (cancelled or not backend.stops_by_itself):
                self._cancel(force=False)
                self._asked = True
        finally:
            if idle or time.monotonic() - self._stopping_since > patience:
                self.force()

    def force(self) -> None:
        self._cancel(force=True)
        self.forced = True

    def _cancel(self, *, force: bool) -> None:
        with contextlib.suppress(OSError):
            self._attempt.stopped.touch()
        self._backend.cancel(self._attempt.site, self._attempt.request, force=force)

    def _overdue(self) -> bool:
        course, timeout = self._progress.course, self._attempt.launch.timeout or math.inf
        deadline = (course.first_node_up_at or math.inf) + timeout
        deadline += SECONDS_TO_SAVE * course.had_to_wait_for_results
        if overdue := time.time() > deadline + _TIMEOUT_MARGIN + self._backend.seconds_to_save:
            course.fail(past_timeout(timeout))
        return overdue
