"""Reads and writes the files in one job's folder. docs/internals/store.md lists them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
from collections.abc import Iterator
from pathlib import Path

from ..backends.base import RECORD, AttemptPaths
from ..errors import DTrainError
from ..locks import Lock
from ..runtime.protocol.launch import Launch
from ..runtime.system.files import write_atomically
from ..snapshot import Snapshot
from .record import FORMAT, Record


class Unreadable(DTrainError):
    """Raised when a job's folder is damaged, deleted, or in a newer format."""


class JobFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.id = path, path.name
        self.paths = self.attempt_paths(0, path)
        self.results = self.paths.out / "results"
        self.artifacts = path / "artifacts"
        self.written = path / "written.jsonl"  # which of the artifacts belong in the notebook's folder
        self.replaced = path / "replaced"  # copies of the user's files that those artifacts replaced
        self.sent = path / "sent"  # exists once the backend has confirmed that it has the job
        self.heartbeat = path / "follower.json"
        self.follower_log = path / "follower.log"

    def attempt_paths(self, number: int, folder: Path) -> AttemptPaths:
        attempt_id = f"{self.id}-{number + 1}" if number else self.id
        bundle, launch, private = folder / "bundle", folder / "launch.json", folder / "nodes"
        out, cache = self.path / "out", self.path.parents[1] / "cache"
        return AttemptPaths(attempt_id, bundle, launch, out, private, cache, number)

    def follower_lock(self) -> Lock:
        return Lock(self.path / "follower.lock")

    def owner_lock(self) -> Lock:
        return Lock(self.path / "owner.lock")

    # Written once, by the submit

    def create(self, record: Record, launch: Launch) -> None:
        write_atomically(self.paths.launch, launch.to_json())
        write_atomically(self.path / RECORD, record.to_json())

    @property
    def exists(self) -> bool:
        return (self.path / RECORD).exists()

    @functools.cached_property
    def record(self) -> Record:
        with self.reading(self.path / RECORD) as path:
            saved = json.loads(path.read_bytes())
            if saved["format"] > FORMAT:
                raise Unreadable(f"Job {self.id} was made by a newer jupyter-dtrain. Upgrade to open it.")
            return Record.from_json(saved)

    @functools.cached_property
    def launch(self) -> Launch:
        with self.reading(self.paths.launch) as path:
            return Launch.read(path)

    # Written by the follower alone

    def save(self, snapshot: Snapshot) -> None:
        write_atomically(
            self.path / "state.json", json.dumps({**vars(snapshot), "figures": ()}, default=vars)
        )
        if snapshot.state.finished:
            write_atomically(self.path / "finished", snapshot.state)

    def save_figures(self, figures: tuple[str, ...]) -> None:
        """Saves the figures separately from the snapshot, since they are large and seldom change."""
        write_atomically(self.path / "figures.json", json.dumps(figures))

    @property
    def finished(self) -> bool:
        return (self.path / "finished").exists()

    @property
    def has_state(self) -> bool:
        return (self.path / "state.json").exists()

    def snapshot(self, *, figures: bool = True) -> Snapshot:
        first, finished = self.record.first_snapshot(), self.finished
        if not finished:
            first = dataclasses.replace(first, timeout=self.launch.timeout)  # a damaged launch.json raises
        with self.reading(self.path / "state.json") as path:
            if not finished and self.path.exists() and not path.exists():
                return first
            snapshot = Snapshot.from_json(json.loads(path.read_bytes()))
        with contextlib.suppress(OSError, ValueError):
            if figures:
                saved = json.loads((self.path / "figures.json").read_bytes())
                return dataclasses.replace(snapshot, figures=tuple(saved))
        return snapshot

    # Written by anyone

    def request_cancel(self) -> None:
        with contextlib.suppress(FileExistsError):
            (self.path / "cancel").touch(exist_ok=False)

    def try_request_cancel(self) -> None:
        with contextlib.suppress(OSError):
            self.request_cancel()

    def check_cancelled(self) -> bool:
        """Returns whether the job must stop. First requests a cancel if an owned job's owner has gone."""
        if self.record.owned and not self.owner_lock().held():
            self.try_request_cancel()
        return self.cancel_requested_at is not None

    @property
    def cancel_requested_at(self) -> float | None:
        try:
            return (self.path / "cancel").stat().st_mtime
        except FileNotFoundError:
            return None

    @contextlib.contextmanager
    def reading(self, path: Path) -> Iterator[Path]:
        """Turns any error in reading or parsing `path` into `Unreadable`."""
        try:
            yield path
        except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            if not self.path.exists():
                raise Unreadable(f"Job {self.id} has been deleted.") from None
            cause = error.strerror if isinstance(error, OSError) else "its content is not as it was written"
            raise Unreadable(
                f"Job {self.id} is damaged: {path} can't be read ({cause}). Other jobs are not "
                f"affected. Save what you need from that folder, then remove it: dtrain delete {self.id}"
            ) from None
