"""Manages a job's folder on the scheduler's machine, which is also the job's store. Sent as text."""

from __future__ import annotations

import contextlib
import json
import shutil
import tarfile
import time
from pathlib import Path
from typing import Any


class SchedulerJobFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.archive, self.stop = path / "job.tar", path / "stop"
        self.running = path / "running"  # exists once each node has had a worker
        self._ending = path / "ending.json"

    def unpack(self) -> None:
        """Unpacks as much of the archive as the controller needs."""
        with tarfile.open(self.archive) as archive:
            archive.extraction_filter = lambda member, path: member  # trusted: we run its code anyway
            needed = ("bundle/lib/", "launch.json", "job.json")
            archive.extractall(self.path, [each for each in archive if each.name.startswith(needed)])

    def write(self, name: str, content: bytes) -> None:
        """Writes a file atomically, unless the folder has been removed."""
        if self.path.exists():
            (self.path / name).parent.mkdir(exist_ok=True)
            draft = self.path / f"{Path(name).name}.draft"
            draft.write_bytes(content)
            draft.replace(self.path / name)

    def end(self, state: str, error: str = "") -> None:
        """Records how the job ended, only once. `error` is a failure that the controller did not report."""
        if not self._ending.exists():
            ending = {"state": state, "error": error, "ended_at": time.time()}
            self.write(self._ending.name, json.dumps(ending).encode())

    def ending(self) -> dict[str, Any]:
        return json.loads(self._ending.read_bytes()) if self._ending.exists() else {}

    def describe(self) -> dict[str, Any]:
        """Returns the job's entry for `discover`."""
        started_at, ending = self.running.stat().st_mtime if self.running.exists() else None, self.ending()
        return {
            "record": json.loads((self.path / "job.json").read_bytes()),
            "state": ending.get("state") or ("running" if started_at else "pending"),
            "started_at": started_at,
            "ended_at": ending.get("ended_at"),
        }

    def remove(self) -> None:
        removed = self.path.with_name(f"removed-{self.path.name}")
        with contextlib.suppress(FileNotFoundError):
            self.path.rename(removed)  # first, so that no reader sees a part of the output
        shutil.rmtree(removed, ignore_errors=True)
