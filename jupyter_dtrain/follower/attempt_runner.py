"""The follower's dealings with the backend over one attempt: sending, asking, stopping and releasing."""

from __future__ import annotations

import contextlib
import functools
import math
import time
from collections.abc import Iterator, Mapping

from .. import backends
from ..backends import Status
from ..runtime.system.polling import poll_interval
from ..status.snapshot_builder import SnapshotBuilder
from ..store.attempts import AttemptFolder
from .sending import AttemptSender, MissingSecret
from .state_writer import StateWriter
from .stopping import Stopper

_QUICKEST_POLL = 0.005
_LONGEST_RETRY = 60


class AttemptRunner:
    def __init__(
        self,
        attempt: AttemptFolder,
        secrets: Mapping[str, str],
        progress: SnapshotBuilder,
        saver: StateWriter,
    ) -> None:
        self.attempt, self._progress, self._saver = attempt, progress, saver
        record = attempt.job.record
        self.backend = backends.create(record.backend_class, record.options, secrets)
        self._lacking = [name for name in record.credential_names if name not in secrets]
        self._job = (attempt.paths, attempt.request)
        self._sender = AttemptSender(attempt, self.backend, secrets, progress.course, saver)
        self.stopper = Stopper(attempt, self.backend, progress)
        self._started = time.monotonic()
        self._informed = self._released = False
        self._failed_calls = 0
        self.activity = ""
        self.owner_due_at: float | None = None  # by the monotonic clock: when to stop waiting for its retry

    def contact(self) -> Status | None:
        """None while the job's state is unknown. Each call is tried, since one service may be down alone."""
        if self._lacking:
            raise MissingSecret(", ".join(self._lacking))
        if outcome := self.attempt.outcome:
            return outcome
        errors: list[Exception] = []
        status = known = None
        with _noting(errors):
            known = self.backend.status(*self._job)
            status = known or self._sender.send()
        if known and not self.attempt.sent.exists():
            with contextlib.suppress(OSError):
                self.attempt.sent.touch()
        if status and status.cancelled and self._is_a_cancel():
            self.attempt.job.try_request_cancel()
        if known or self.attempt.sent.exists():
            if not (status and status.finished):
                with _noting(errors):
                    self.stopper.stop_if_due(informed=self._informed)
            elif self.backend.remote and not self._failed_calls:  # else the card says what failed
                self._saver.keep_up("fetching its files", next_in=math.inf)
            with _noting(errors):
                self.backend.read(*self._job)
        if errors:
            self.lose_contact(errors[0])
            return None
        self.activity, self._failed_calls = status.activity if status else "", 0
        if status and status.link:
            self._saver.link = status.link
        if status and status.details:
            self._saver.details = status.details
        return status

    def _is_a_cancel(self) -> bool:
        """A backend also calls an attempt cancelled that its follower, here or elsewhere, has given up."""
        record = self.attempt.job.record
        if record.adopted and self.attempt.number < record.retries:
            return False  # not until it is clear that no other follows
        return not (self.stopper.forced or self.attempt.stopped.exists())

    def take_in(self, status: Status) -> None:
        """Once all the events before it are folded in."""
        self._progress.course.add_status(status, forced=self.stopper.forced)
        self._informed = True
        if not status.finished:
            self.stopper.note_silence()
            with contextlib.suppress(Exception):  # it is asked again on the next turn
                ask = functools.partial(self.backend.ask_for_stacks, *self._job)
                self._progress.hangs.ask_if_due(self.attempt.job, ask)

    def release(self, outcome: Status) -> bool:
        """Whether nothing is left of it. The outcome is kept first, since the backend will forget it."""
        if self._released:
            return True
        if not self.backend.remote and (outcome.error or self._progress.course.doomed):
            # Its agents also seem gone while someone removes the folder, with their locks.
            with contextlib.suppress(Exception):
                self.stopper.force()
        try:
            if type(self.backend).release is not backends.Backend.release:
                self.attempt.save_outcome(outcome)
                self._saver.keep_up("clearing up", next_in=math.inf)
                self.backend.release(*self._job)
        except Exception as error:
            self.lose_contact(error)
            return False
        self._released, self.activity = True, ""
        return True

    def lose_contact(self, error: Exception) -> None:
        self.activity = f"lost contact: {str(error) or type(error).__name__}"
        self._failed_calls += 1

    def pause(self) -> float:
        usual = self.backend.poll_seconds
        if self._failed_calls:
            return min(_LONGEST_RETRY, usual * 2.0 ** min(self._failed_calls - 1, 6))
        if self.backend.remote and self.attempt.sent.exists():
            return usual
        return poll_interval(time.monotonic() - self._started, _QUICKEST_POLL, usual)


@contextlib.contextmanager
def _noting(errors: list[Exception]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        errors.append(error)
