"""Writes a job's snapshot to the store as it changes, and merges and returns its files when it ends."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import threading
import time
from collections.abc import Mapping
from pathlib import Path

from ..runtime.output import artifacts
from ..runtime.protocol.events import ReservedSpace
from ..snapshot import Blocker, Snapshot, State
from ..status.snapshot_builder import SnapshotBuilder
from ..store.claims import read_claim
from ..store.job_folder import JobFolder
from .retry import RetryPolicy
from .returned_files import return_files

SAVE_SECONDS = 0.2
_MOST_FILES_NAMED = 5


class StateWriter:
    def __init__(self, folder: JobFolder, builder: SnapshotBuilder, policy: RetryPolicy) -> None:
        self._folder, self._builder, self._policy = folder, builder, policy
        self._reserved = ReservedSpace(folder.path)
        self._lock = threading.Lock()  # uploads report from many threads
        self._saved: Snapshot | None = None
        self._saved_figures: tuple[str, ...] = ()
        self._saved_at = -math.inf
        self.link = ""
        self.details: Mapping[str, str] = {}

    def save(self, activity: str, blocker: Blocker | None) -> None:
        self._write(dataclasses.replace(self._snapshot(activity=activity), blocker=blocker))

    def save_if_due(self, activity: str, blocker: Blocker | None = None, *, next_in: float = 0) -> None:
        """Saves the snapshot, unless the next call comes soon enough. That call retries a failed write."""
        with self._lock, contextlib.suppress(OSError):
            if time.monotonic() + next_in - self._saved_at >= SAVE_SECONDS:
                self.save(activity, blocker)

    def finish(self) -> None:
        self._reserved.release()
        snapshot, by_node = self._snapshot(finished=True), self._folder.paths.out / "artifacts"
        try:
            artifacts.merge(by_node, self._folder.artifacts, self._folder.written)
            snapshot = self._return_files(snapshot)
        except OSError as error:
            warning = f"Some files are still in {by_node}: {error}."
            snapshot = dataclasses.replace(snapshot, warnings=(*snapshot.warnings, warning))
        count = len(artifacts.names(self._folder.artifacts))
        self._write(dataclasses.replace(snapshot, artifact_count=count))

    def _return_files(self, snapshot: Snapshot) -> Snapshot:
        folder, claim = self._folder, read_claim(self._folder)
        if not folder.record.round_trip or snapshot.state != State.SUCCEEDED or (claim and claim.superseded):
            return snapshot
        files = return_files(folder, Path(folder.record.origin.folder))
        return dataclasses.replace(
            snapshot,
            returned_files=len(files.placed),
            notes=(*snapshot.notes, *files.notes(folder)),
            warnings=(*snapshot.warnings, *list(files.left.values())[:_MOST_FILES_NAMED]),
        )

    def _snapshot(self, *, finished: bool = False, activity: str = "") -> Snapshot:
        snapshot = self._builder.snapshot(
            finished=finished,
            cancelled_at=self._folder.cancel_requested_at,
            activity=activity,
            retrying=self._policy.is_due,
            why_no_retry=self._policy.why_no_retry,
        )
        return dataclasses.replace(
            snapshot, link=self.link, details=(*self.details.items(), *snapshot.details)
        )

    def _write(self, snapshot: Snapshot) -> None:
        self._saved_at = time.monotonic()
        if (figures := tuple(self._builder.figures)) != self._saved_figures:
            with contextlib.suppress(OSError):  # on a full disk the state matters more
                self._folder.save_figures(figures)
                self._saved_figures = figures
        if self._saved is None or dataclasses.replace(self._saved, as_of=snapshot.as_of) != snapshot:
            self._folder.save(snapshot)
            self._saved = snapshot
