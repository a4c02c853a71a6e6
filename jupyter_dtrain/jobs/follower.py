"""The follower: a detached process that sends one job to its backend, and mirrors it into the store."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from .. import backends
from ..backends import Status
from ..runtime.events import EventReader
from . import heartbeat
from .folder import JobFolder
from .progress import Progress
from .saving import SAVE_SECONDS, Saver
from .sending import Lacking, Sender
from .stopping import Stopper, request_cancel

_BATCH_SECONDS = 0.2  # of folding events, so that a flood of output never delays a cancel
_QUICKEST_POLL = 0.005
_LONGEST_RETRY = 60


class Follower:
    def __init__(self, folder: JobFolder, secrets: Mapping[str, str]) -> None:
        self._folder, record = folder, folder.record
        self._backend = backends.create(record.backend_class, record.options, secrets)
        self._lacking = [name for name in record.credential_names if name not in secrets]
        self._job = (folder.site, record.request)
        self._events = EventReader(folder.site.out)
        self._progress = Progress(record, folder.launch)
        self._saver = Saver(folder, self._progress)
        self._sender = Sender(folder, self._backend, secrets, self._progress, self._saver)
        self._stopper = Stopper(folder, self._backend, self._progress)
        self._activity = ""
        self._informed = False
        self._failed_calls = 0

    def run(self, on_caught_up: Callable[[], None]) -> None:
        started = time.monotonic()
        while self._folder.exists:
            cancelled_at = self._folder.cancel_requested_at
            try:
                status = self._contact()
            except Lacking as lacking:
                self._saver.save(f"needs {lacking}")
                return
            if caught_up := self._fold(status):
                on_caught_up()
                if status and status.over and self._release(status):
                    self._finish(status)
                    return
                self._informed |= bool(status)
                if status and not status.over:
                    with contextlib.suppress(Exception):  # it is asked again on the next turn
                        ask = functools.partial(self._backend.ask_for_stacks, *self._job)
                        self._progress.hangs.ask_if_due(self._folder, ask)
            pause = self._pause(elapsed=time.monotonic() - started) if caught_up else 0
            self._saver.keep_up(self._activity, next_in=pause)
            self._rest(pause, cancelled_at)
        self._stopper.force()  # someone removed the folder by hand

    def _contact(self) -> Status | None:
        """None while the job's state is unknown. Each call is tried, since one service may be down alone."""
        if self._lacking:
            raise Lacking(", ".join(self._lacking))
        if outcome := self._folder.outcome:
            return outcome
        errors: list[Exception] = []
        status = known = None
        with _noting(errors):
            known = self._backend.status(*self._job)
            status = known or self._sender.send()
        if known and not self._folder.sent.exists():
            with contextlib.suppress(OSError):
                self._folder.sent.touch()
        if known or self._folder.sent.exists():
            if not (status and status.over):
                with _noting(errors):
                    self._stopper.stop_if_due(informed=self._informed)
            elif self._backend.remote:
                self._saver.keep_up("fetching its files", next_in=math.inf)
            with _noting(errors):
                self._backend.read(*self._job)
        if errors:
            self._lose_contact(errors[0])
            return None
        self._activity, self._failed_calls = status.activity if status else "", 0
        if status and status.cancelled and not self._stopper.forced:
            request_cancel(self._folder)
        if status and status.link:
            self._saver.link = status.link
        if status and status.details:
            self._saver.details = status.details
        return status

    def _lose_contact(self, error: Exception) -> None:
        self._activity = f"lost contact: {str(error) or type(error).__name__}"
        self._failed_calls += 1

    def _release(self, outcome: Status) -> bool:
        """Whether that is done. The outcome is kept first, since the backend will no longer know it."""
        if type(self._backend).release is backends.Backend.release:
            return True
        try:
            self._folder.save_outcome(outcome)
            self._saver.keep_up("clearing up", next_in=math.inf)
            self._backend.release(*self._job)
        except Exception as error:
            self._lose_contact(error)
            return False
        return True

    def _fold(self, status: Status | None) -> bool:
        """Whether all that has arrived is now folded in."""
        limit = time.monotonic() + _BATCH_SECONDS
        for event in self._events.read():
            self._progress.add(event)
            if time.monotonic() > limit:
                return False
        if status and status.error:
            summary, _, hint = status.error.partition("\n")
            self._progress.fail(summary, hint, explains_loss=True)
        for node, how in status.gone.items() if status else ():
            self._progress.agent_gone(node, how, forced=self._stopper.forced)
        return True

    def _finish(self, status: Status) -> None:
        if not self._backend.remote and (status.error or self._progress.doomed):
            # Its agents also seem gone while someone removes the folder, with their locks.
            with contextlib.suppress(Exception):
                self._stopper.force()
        self._saver.finish()

    def _pause(self, elapsed: float) -> float:
        usual = self._backend.poll_seconds
        if self._failed_calls:
            return min(_LONGEST_RETRY, usual * 2.0 ** min(self._failed_calls - 1, 6))
        if self._backend.remote and self._folder.sent.exists():
            return usual
        # A short job is watched closely, so that the delay is a small share of its own time.
        return min(usual, max(_QUICKEST_POLL, elapsed / 200))

    def _rest(self, seconds: float, cancelled_at: float | None) -> None:
        """A newer request to cancel cuts it short."""
        until = time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0 and self._folder.cancel_requested_at == cancelled_at:
            time.sleep(min(left, SAVE_SECONDS))


@contextlib.contextmanager
def _noting(errors: list[Exception]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        errors.append(error)


def main(path: str, slot: str = "") -> None:
    """The follower's lock, and perhaps a start-up slot, are inherited. Secrets come on standard input."""
    secrets = json.loads(sys.stdin.read() or "{}")
    folder, slots = JobFolder(Path(path)), [int(slot)] if slot else []

    def free_slot() -> None:
        if slots:
            os.close(slots.pop())

    heartbeat.start(folder)
    if not folder.finished:
        Follower(folder, secrets).run(on_caught_up=free_slot)
