"""The follower: a detached process that sends one job to its backend, and mirrors it into the store."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import os
import sys
import time
from collections.abc import Callable, Mapping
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


class _Lacking(Exception):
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
        self._stopping_since: float | None = None
        self._forced = False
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
            if self._fold(status):
                on_caught_up()
                if status and status.over:
                    self._finish()
                    return
                # Short jobs are watched closely: the delay stays a small share of the job's own time.
                time.sleep(self._pause(elapsed=time.monotonic() - started))
            if time.monotonic() - self._saved_at >= _SAVE_SECONDS:
                with contextlib.suppress(OSError):  # tried again next time
                    self._save(self._snapshot(activity=self._activity))
        self._backend.cancel(*self._job, force=True)  # someone removed the folder by hand

    def _contact(self) -> Status | None:
        """None while the job's state is unknown."""
        if self._record.owned and not self._folder.owner_lock().held():
            with contextlib.suppress(OSError):
                self._folder.request_cancel()
        try:
            status = self._backend.status(*self._job)
            if status is None:
                return self._send()
            with contextlib.suppress(OSError):
                self._folder.sent.touch(exist_ok=False)
            if not status.over:
                self._stop_if_due()
            self._backend.read(*self._job)
        except _Lacking:
            raise
        except Exception as error:
            self._activity = f"lost contact: {str(error) or type(error).__name__}"
            self._failed_calls += 1
            return None
        self._activity, self._failed_calls = status.activity, 0
        return status

    def _send(self) -> Status | None:
        if self._folder.sent.exists():
            return Status(over=True, error=f"the {self._record.backend} backend no longer knows the job")
        if self._folder.cancel_requested_at:
            return Status(over=True)
        if lacking := [name for name in self._record.secret_names if name not in self._secrets]:
            raise _Lacking(", ".join(lacking))
        try:
            self._backend.submit(*self._job, self._secrets)
        except Refused as error:
            return Status(over=True, error=f"the job could not be launched. {error}")
        return None

    def _stop_if_due(self) -> None:
        deadline = (self._progress.first_node_up_at or math.inf) + (self._launch.timeout or math.inf)
        overdue = time.time() > deadline + _TIMEOUT_MARGIN
        if overdue:
            self._progress.fail(f"the job ran past its timeout of {self._launch.timeout:g} s")
        if self._stopping_since is None:
            if overdue or self._progress.doomed or self._folder.cancel_requested_at:
                self._backend.cancel(*self._job)
                self._stopping_since = time.monotonic()
        elif time.monotonic() - self._stopping_since > 2 * self._launch.limits.stop_grace + 5:
            self._backend.cancel(*self._job, force=True)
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
            self._progress.fail(summary, hint)
        for node, how in status.gone.items() if status else ():
            self._progress.agent_gone(node, how, forced=self._forced)
        return True

    def _pause(self, elapsed: float) -> float:
        if self._failed_calls:
            return min(_LONGEST_RETRY, self._backend.poll_seconds * 2.0 ** min(self._failed_calls - 1, 6))
        usual = self._backend.poll_seconds
        return min(usual, max(_QUICKEST_POLL, usual / 20, elapsed / 200))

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
        return self._progress.snapshot(
            over=over, cancelled_at=self._folder.cancel_requested_at, activity=activity
        )

    def _save(self, snapshot: Snapshot) -> None:
        self._saved_at = time.monotonic()
        if (figures := tuple(self._progress.figures)) != self._saved_figures:
            with contextlib.suppress(OSError):  # on a full disk the state matters more
                self._folder.save_figures(figures)
                self._saved_figures = figures
        if self._saved is None or dataclasses.replace(self._saved, as_of=snapshot.as_of) != snapshot:
            self._folder.save(snapshot)
            self._saved = snapshot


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
