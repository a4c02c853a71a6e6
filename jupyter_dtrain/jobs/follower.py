"""The follower: a detached process that sends one job to its backend, and mirrors it into the store."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from .. import backends
from ..backends import Status
from ..errors import Refused
from ..runtime import artifacts
from ..runtime.events import Ballast, EventReader
from ..snapshot import Snapshot
from . import heartbeat
from .folder import JobFolder
from .progress import Progress

_BATCH_SECONDS = 0.2  # of folding events, so that a flood of output never delays a cancel
_SAVE_SECONDS = 0.2
_QUICKEST_POLL = 0.005
_LONGEST_RETRY = 60
_TIMEOUT_MARGIN = 60  # the agents keep the deadline; this is for agents that hang


class _Cancelled(BaseException):
    """Ends a long upload. Not an `Exception`, so that no library takes it for a reason to try again."""


class _Lacking(BaseException):
    """This follower was not given a secret that it needs. One that a later reader starts may be."""


class Follower:
    def __init__(self, folder: JobFolder, secrets: Mapping[str, str]) -> None:
        self._folder, self._secrets = folder, secrets
        self._record, self._launch = folder.record, folder.launch
        self._backend = backends.create(self._record.backend_class, self._record.options)
        self._job = (folder.site, self._record.request)
        self._events = EventReader(folder.site.out)
        self._progress = Progress(self._record, self._launch)
        self._ballast = Ballast(folder.path / "ballast")
        self._activity = ""
        self._link = ""
        self._verdict: Status | None = None  # on a job that ends without being sent
        self._tried = self._asked = self._forced = False  # the trial load; to stop; to end
        self._stopping_since = math.inf
        self._saying = threading.Lock()
        self._failed_calls = 0
        self._saved: Snapshot | None = None
        self._saved_figures: tuple[str, ...] = ()
        self._saved_at = -math.inf

    def run(self, on_caught_up: Callable[[], None]) -> None:
        started = time.monotonic()
        while self._folder.exists:
            try:
                status = self._contact()
            except _Lacking as lacking:
                self._save(self._snapshot(activity=f"needs {lacking}"))
                return
            if caught_up := self._fold(status):
                on_caught_up()
                if status and status.over:
                    self._finish()
                    return
            pause = self._pause(elapsed=time.monotonic() - started) if caught_up else 0
            if time.monotonic() + pause - self._saved_at >= _SAVE_SECONDS:
                with contextlib.suppress(OSError):  # tried again next time
                    self._save(self._snapshot(activity=self._activity))
            self._rest(pause)
        self._backend.cancel(*self._job, force=True)  # someone removed the folder by hand

    def _contact(self) -> Status | None:
        """None while the job's state is unknown. Each call is tried, since one service may be down alone."""
        errors: list[Exception] = []
        status = None
        with _noting(errors):
            status = self._backend.status(*self._job) or self._send()
        if self._folder.sent.exists() or (status and self._mark_sent(status)):
            if not (status and status.over):
                with _noting(errors):
                    self._stop_if_due()
            with _noting(errors):
                self._backend.read(*self._job)
        if errors:
            self._activity = f"lost contact: {str(errors[0]) or type(errors[0]).__name__}"
            self._failed_calls += 1
            return None
        self._activity, self._failed_calls = status.activity if status else "", 0
        if status and status.cancelled and not self._forced:
            self._request_cancel()
        self._link = (status and status.link) or self._link
        return status

    def _mark_sent(self, status: Status) -> bool:
        if status is not self._verdict:
            with contextlib.suppress(OSError):
                self._folder.sent.touch()
        return status is not self._verdict

    def _send(self) -> Status | None:
        """A status only if the job ends here, unsent."""
        if self._verdict:
            return self._verdict
        if self._folder.sent.exists():
            return Status(over=True, error=f"the {self._record.backend} backend no longer knows the job")
        try:
            self._say("")
            if lacking := [name for name in self._record.secret_names if name not in self._secrets]:
                raise _Lacking(", ".join(lacking))
            if self._backend.remote and not self._tried:
                self._try_loading()
            if not self._verdict:
                self._backend.submit(*self._job, self._secrets, self._say)
        except _Cancelled:
            self._verdict = Status(over=True)
        except Refused as error:
            self._verdict = Status(over=True, error=f"the job could not be launched. {error}")
        return self._verdict

    def _try_loading(self) -> None:
        from .trial import try_loading

        if failure := try_loading(self._folder.site, self._secrets, lambda: self._say("checking the bundle")):
            self._progress.fail(failure.summary, failure.hint, failure.traceback)
            self._verdict = Status(over=True)
        self._tried = True

    def _say(self, activity: str) -> None:
        if self._cancel_requested():
            raise _Cancelled
        with self._saying, contextlib.suppress(OSError):  # uploads have many threads
            if activity and time.monotonic() - self._saved_at >= _SAVE_SECONDS:
                self._save(self._snapshot(activity=activity))

    def _cancel_requested(self) -> bool:
        if self._record.owned and not self._folder.owner_lock().held():
            self._request_cancel()
        return self._folder.cancel_requested_at is not None

    def _request_cancel(self) -> None:
        with contextlib.suppress(OSError):
            self._folder.request_cancel()

    def _stop_if_due(self) -> None:
        progress, backend = self._progress, self._backend
        deadline = (progress.first_node_up_at or math.inf) + (self._launch.timeout or math.inf)
        if overdue := time.time() > deadline + _TIMEOUT_MARGIN + backend.seconds_to_save:
            progress.fail(f"the job ran past its timeout of {self._launch.timeout:g} s")
        cancelled = self._cancel_requested()
        if not self._asked and (cancelled or ((overdue or progress.doomed) and not backend.stops_by_itself)):
            backend.cancel(*self._job)
            self._asked = True
        if cancelled or overdue or progress.doomed:
            self._stopping_since = min(self._stopping_since, time.monotonic())
        patience = 2 * self._launch.limits.stop_grace + backend.seconds_to_save
        # A remote job is billed until the platform ends it, also once its agents have nothing left to do.
        idle = cancelled and backend.remote and not progress.at_work
        if idle or time.monotonic() - self._stopping_since > patience:
            backend.cancel(*self._job, force=True)
            self._forced = True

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
            self._progress.agent_gone(node, how, forced=self._forced)
        return True

    def _rest(self, seconds: float) -> None:
        """A new request to cancel cuts it short."""
        until, cancelled = time.monotonic() + seconds, self._folder.cancel_requested_at
        while (left := until - time.monotonic()) > 0 and self._folder.cancel_requested_at == cancelled:
            time.sleep(min(left, _SAVE_SECONDS))

    def _pause(self, elapsed: float) -> float:
        if self._failed_calls:
            return min(_LONGEST_RETRY, self._backend.poll_seconds * 2.0 ** min(self._failed_calls - 1, 6))
        usual = self._backend.poll_seconds
        # Here a short job is watched closely, so that the delay is a small share of its own time.
        return (
            usual
            if self._backend.remote and self._folder.sent.exists()
            else min(usual, max(_QUICKEST_POLL, elapsed / 200))
        )

    def _finish(self) -> None:
        self._ballast.release()
        snapshot = self._snapshot(over=True)
        try:
            artifacts.merge(self._folder.site.out / "artifacts", self._folder.artifacts)
        except OSError as error:
            warning = f"Some files are still in {self._folder.site.out / 'artifacts'}: {error}."
            snapshot = dataclasses.replace(snapshot, warnings=(*snapshot.warnings, warning))
        self._save(dataclasses.replace(snapshot, artifact_count=len(artifacts.names(self._folder.artifacts))))

    def _snapshot(self, *, over: bool = False, activity: str = "") -> Snapshot:
        snapshot = self._progress.snapshot(
            over=over, cancelled_at=self._folder.cancel_requested_at, activity=activity
        )
        return dataclasses.replace(snapshot, link=self._link)

    def _save(self, snapshot: Snapshot) -> None:
        self._saved_at = time.monotonic()
        if (figures := tuple(self._progress.figures)) != self._saved_figures:
            with contextlib.suppress(OSError):  # on a full disk the state matters more
                self._folder.save_figures(figures)
                self._saved_figures = figures
        if self._saved is None or dataclasses.replace(self._saved, as_of=snapshot.as_of) != snapshot:
            self._folder.save(snapshot)
            self._saved = snapshot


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
