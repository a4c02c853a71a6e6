"""When the follower asks a job to stop, and when it stops asking."""

from __future__ import annotations

import contextlib
import math
import time
from typing import Any

from ..backends import Backend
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
    def __init__(self, folder: JobFolder, backend: Backend[Any], progress: Progress) -> None:
        self._folder, self._backend, self._progress = folder, backend, progress
        self._asked = False
        self._stopping_since = math.inf
        self.forced = False

    def stop_if_due(self, *, informed: bool) -> None:
        """`informed` once the events so far are folded in. Till then, busy nodes look like absent ones."""
        backend, progress = self._backend, self._progress
        cancelled, failed = cancel_requested(self._folder), self._overdue() or progress.doomed
        if not (cancelled or failed):
            return
        self._stopping_since = min(self._stopping_since, time.monotonic())
        patience = 2 * self._folder.launch.limits.stop_grace + backend.seconds_to_save
        # A remote job is billed until the platform ends it, also once its agents have nothing left to do.
        idle = cancelled and backend.remote and informed and not progress.at_work
        try:
            if not self._asked and (cancelled or not backend.stops_by_itself):
                backend.cancel(self._folder.site, self._folder.record.request)
                self._asked = True
        finally:
            if idle or time.monotonic() - self._stopping_since > patience:
                self.force()

    def force(self) -> None:
        self._backend.cancel(self._folder.site, self._folder.record.request, force=True)
        self.forced = True

    def _overdue(self) -> bool:
        timeout = self._folder.launch.timeout or math.inf
        deadline = (self._progress.first_node_up_at or math.inf) + timeout
        if overdue := time.time() > deadline + _TIMEOUT_MARGIN + self._backend.seconds_to_save:
            self._progress.fail(f"the job ran past its timeout of {timeout:g} s")
        return overdue
