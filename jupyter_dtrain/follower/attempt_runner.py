"""Makes the follower's backend calls for one attempt: it launches, polls, stops and releases it."""

from __future__ import annotations

import contextlib
import functools
import math
import time
from collections.abc import Iterator, Mapping

from .. import backends
from ..backends import Status
from ..errors import Refused
from ..runtime.frameworks.engines.tls_identity import identity_variables
from ..runtime.system.polling import poll_interval
from ..snapshot import Blocker
from ..status.snapshot_builder import SnapshotBuilder
from ..store.attempts import AttemptFolder
from .state_writer import StateWriter
from .stopping import Stopper

_QUICKEST_POLL = 0.005
_SLOWEST_POLL = 60


class MissingSecret(BaseException):
    """Raised when this follower was not given a secret that it needs. A later follower may have it."""


class _Cancelled(BaseException):
    """Raised to end a long upload. It is not an `Exception`, so that no library catches it and retries."""


class AttemptRunner:
    def __init__(
        self,
        attempt: AttemptFolder,
        secrets: Mapping[str, str],
        builder: SnapshotBuilder,
        writer: StateWriter,
    ) -> None:
        self.attempt, self._hangs, self._writer = attempt, builder.hangs, writer
        self.state, record = builder.attempt_state, attempt.job.record
        self.backend = backends.create(record.backend_class, record.options, secrets)
        self._missing_credentials = [name for name in record.credential_names if name not in secrets]
        self._job = (attempt.paths, attempt.request)
        self._secrets = {name: secrets[name] for name in record.secret_names if name in secrets}
        self._needs_load_check = self.backend.remote and not attempt.number
        self._unlaunched: Status | None = None  # the outcome, if the attempt has ended without a launch
        self.stopper = Stopper(attempt, self.backend, self.state)
        self._started = time.monotonic()
        self._caught_up = self._released = False
        self._failed_calls = 0
        self.activity = ""
        self.blocker: Blocker | None = None

    def poll(self) -> Status | None:
        """Returns the attempt's status, or None while that is unknown. Launches or stops it if due.

        Each backend call is made even if an earlier one failed, since one service may be down alone.
        """
        if self._missing_credentials:
            raise MissingSecret(", ".join(self._missing_credentials))
        if outcome := self.attempt.outcome:
            return outcome
        errors: list[Exception] = []
        status = known = None
        with _collecting(errors):
            known = self.backend.status(*self._job)
            if not known:
                self._unlaunched = self._unlaunched or self._launch()
            status = known or self._unlaunched
        if known and not self.attempt.sent.exists():
            with contextlib.suppress(OSError):
                self.attempt.sent.touch()
        if status and status.cancelled and self._was_cancelled_by_user():
            self.attempt.job.try_request_cancel()
        if known or self.attempt.sent.exists():
            if not (status and status.finished):
                with _collecting(errors):
                    sending = bool(status and status.sending)
                    self.stopper.stop_if_due(caught_up=self._caught_up, sending=sending)
            elif self.backend.remote and not self._failed_calls:  # keeps an error on the card
                self._writer.save_if_due("fetching its files", next_in=math.inf)
            with _collecting(errors):
                self.backend.read(*self._job)
        if errors:
            self.lose_contact(errors[0])
            return None
        self.activity, self._failed_calls = status.activity if status else "", 0
        self.blocker = Blocker.AWAITING_SUBMITTER if status and status.awaits_submitter else None
        if status and status.link:
            self._writer.link = status.link
        if status and status.details:
            self._writer.details = status.details
        return status

    def _launch(self) -> Status | None:
        """Submits an attempt that the backend doesn't know. Returns a status only if it ends unlaunched."""
        attempt, record = self.attempt, self.attempt.job.record
        if attempt.sent.exists():
            return Status(finished=True, error=f"the {record.backend} backend no longer knows the job")
        try:
            self._report("")
            if missing := [name for name in record.secret_names if name not in self._secrets]:
                raise MissingSecret(", ".join(missing))
            if self._needs_load_check and not self._passes_load_check():
                return Status(finished=True)
            self._needs_load_check = False
            secrets = {**self._secrets, **identity_variables(attempt.launch)}
            self.backend.submit(*self._job, secrets, self._report)
        except _Cancelled:
            return Status(finished=True)
        except Refused as error:
            return Status(finished=True, error=f"the job could not be launched. {error}")
        return None

    def _passes_load_check(self) -> bool:
        from .load_check import check_loading

        tick = functools.partial(self._report, "checking the bundle")
        if failure := check_loading(self.attempt.paths, self._secrets, tick):
            self.state.fail(failure.summary, failure.hint, failure.traceback)
        return not failure

    def _report(self, activity: str) -> None:
        """Shows the launch's progress, and aborts the launch if the job has been cancelled."""
        if self.attempt.job.check_cancelled():
            raise _Cancelled
        if activity:
            self._writer.save_if_due(activity)

    def _was_cancelled_by_user(self) -> bool:
        """Returns whether a user cancelled the attempt, and not a follower that gave up after a failure."""
        if self.attempt.may_be_retried_elsewhere:
            return False  # unknown until it is clear that no retry follows
        return not (self.stopper.forced or self.attempt.stopped.exists())

    def apply(self, status: Status) -> None:
        """Applies a status from `poll`. Call it only after all earlier events have been added."""
        self.state.add_status(status, forced=self.stopper.forced)
        self._caught_up = True
        if not status.finished:
            self.stopper.check_silence()
            with contextlib.suppress(Exception):  # a failed request for stacks is retried at the next poll
                ask = functools.partial(self.backend.ask_for_stacks, *self._job)
                self._hangs.ask_if_due(self.attempt.job, ask)

    def release(self, outcome: Status) -> bool:
        """Has the backend tear down the attempt, and returns whether that has succeeded."""
        if self._released:
            return True
        if not self.backend.remote and (outcome.error or self.state.has_failed_node):
            # Local agents may look dead but still run, if someone is deleting the folder with their locks.
            with contextlib.suppress(Exception):
                self.stopper.force()
        try:
            if type(self.backend).release is not backends.Backend.release:
                self.attempt.save_outcome(outcome)  # first, since a release makes the backend forget it
                self._writer.save_if_due("clearing up", next_in=math.inf)
                self.backend.release(*self._job)
        except Exception as error:
            self.lose_contact(error)
            return False
        self._released, self.activity, self.blocker = True, "", None
        return True

    def lose_contact(self, error: Exception) -> None:
        self.activity = f"lost contact: {str(error) or type(error).__name__}"
        self.blocker = Blocker.LOST_CONTACT
        self._failed_calls += 1

    def pause(self) -> float:
        """Returns the seconds until the next poll, which grow while backend calls fail."""
        usual = self.backend.poll_seconds
        if self._failed_calls:
            return min(_SLOWEST_POLL, usual * 2.0 ** min(self._failed_calls - 1, 6))
        if self.backend.remote and self.attempt.sent.exists():
            return usual
        return poll_interval(time.monotonic() - self._started, _QUICKEST_POLL, usual)


@contextlib.contextmanager
def _collecting(errors: list[Exception]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        errors.append(error)
