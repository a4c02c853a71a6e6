"""A job's folder on the scheduler's machine: its luggage, its depot, and how it stands. Travels as text."""

from __future__ import annotations

import json
import shutil
import tarfile
import time
from pathlib import Path
from typing import Any


class SchedulerJobFolder:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.luggage, self.parcels = folder / "luggage", folder / "depot"
        self.stop, self.kill = folder / "stop", folder / "kill"  # requests
        self._ask = folder / "ask"  # the name of the latest request for stacks
        self.running = folder / "running"  # since each node has had a worker
        self._ending = folder / "ending.json"

    def unpack(self) -> None:
        """As much of the luggage as the steward needs."""
        trusted: Any = {"filter": "fully_trusted"} if hasattr(tarfile, "data_filter") else {}
        with tarfile.open(self.luggage) as archive:
            needed = ("bundle/lib/", "launch.json", "job.json")
            archive.extractall(
                self.folder, [each for each in archive if each.name.startswith(needed)], **trusted
            )

    def parcel(self, name: str) -> bytes | None:
        path = self.parcels / name
        return path.read_bytes() if path.exists() else None

    def ask_to_stop(self, force: bool) -> None:
        for request in (self.stop, self.kill) if force else (self.stop,):
            request.touch()

    def ask_for_stacks(self, name: str) -> None:
        draft = self._ask.with_suffix(".draft")
        draft.write_text(name)
        draft.replace(self._ask)

    def last_ask(self) -> str:
        return self._ask.read_text() if self._ask.exists() else ""

    def end(self, state: str, error: str = "") -> None:
        """The first word counts. An `error` is one that the parcels could not tell."""
        if self.folder.exists() and not self._ending.exists():
            draft = self._ending.with_suffix(".draft")
            draft.write_text(json.dumps({"state": state, "error": error, "ended_at": time.time()}))
            draft.replace(self._ending)

    def ending(self) -> dict[str, Any]:
        return json.loads(self._ending.read_bytes()) if self._ending.exists() else {}

    def describe(self) -> dict[str, Any]:
        """As `Backend.discover` does."""
        started_at, ending = self.running.stat().st_mtime if self.running.exists() else None, self.ending()
        return {
            "record": json.loads((self.folder / "job.json").read_bytes()),
            "state": ending.get("state") or ("running" if started_at else "pending"),
            "started_at": started_at,
            "ended_at": ending.get("ended_at"),
        }

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
