"""The places from which a job's parcels and luggage can be read: the cluster's head, and --staging."""

from __future__ import annotations

import re
from pathlib import Path

from ... import storage
from ..staging import Staging
from .dashboard import Dashboard


class OnCluster:
    """In the log folder of the steward's node, which the dashboard serves."""

    def __init__(self, dashboard: Dashboard, node: str, job_id: str) -> None:
        self._dashboard, self._node, self._folder = dashboard, node, f"dtrain/{job_id}"
        self._listed: set[str] = set()

    def fetch(self, name: str) -> bytes | None:
        # Listed first, ten at a time, since the dashboard logs a traceback for each file that is not there.
        path = f"{self._folder}/{name}"
        if path not in self._listed:
            self._listed.update(self._dashboard.files(self._node, re.sub(r"\d(?=\.parcel$)", "?", path)))
        return b"".join(self._dashboard.read(self._node, path)) if path in self._listed else None

    def fetch_luggage(self, to: Path) -> None:
        with to.open("wb") as file:
            file.writelines(self._dashboard.read(self._node, f"{self._folder}/luggage"))


class Staged:
    """STAGING/dtrain/jobs/<id>/ has the follower's luggage, and the courier's depot/."""

    def __init__(self, uri: str, job_id: str) -> None:
        self._job = Staging(uri, job_id).job
        self.depot = self._job / "depot"

    def put(self, luggage: Path) -> None:
        storage.upload(luggage, self._job / "luggage")

    def has_luggage(self) -> bool:
        return (self._job / "luggage").exists()

    def fetch(self, name: str) -> bytes | None:
        try:
            return (self.depot / name).read()
        except FileNotFoundError:
            return None

    def fetch_luggage(self, to: Path) -> None:
        storage.download(self._job / "luggage", to)

    def remove(self) -> None:
        try:
            self._job.remove()
        except storage.NoBucket:
            return
