"""The places from which a job's parcels and luggage can be read: the cluster's head, and --staging."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from ... import storage
from ...runtime.guest import parcels
from ..base import RECORD, Site
from ..staging import Staging
from .dashboard import Dashboard

_MOST_LISTED = 100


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
    """STAGING/dtrain/jobs/<id>/ has the follower's job.json and luggage, and the courier's depot/."""

    def __init__(self, uri: str, job_id: str) -> None:
        self._job = Staging(uri, job_id).job
        self.depot = self._job / "depot"

    def put(self, site: Site, luggage: Path) -> None:
        storage.upload(luggage, self._job / "luggage")
        (self._job / RECORD).write(site.launch.with_name(RECORD).read_bytes())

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


def finished_in(uri: str, job_id: str | None) -> list[dict[str, Any]]:
    """For `discover`: the latest jobs, or that one, whose whole output is under this --staging."""
    jobs = Staging(uri, "any").shared / "jobs"
    names = [f"{job_id}/{name}" for name in (jobs / job_id).sizes()] if job_id else jobs.sizes()
    last = {name.partition("/")[0]: name for name in sorted(names) if name.endswith(".parcel")}
    records = [json.loads(text) for text in jobs.read_many(f"{each}/{RECORD}" for each in last)]
    found = []
    for record in sorted(records, key=lambda each: each["submitted_at"])[-_MOST_LISTED:]:
        state, _ = parcels.unpack((jobs / last[record["id"]]).read())
        if state.over:
            failed = state.error or any(state.gone.values())
            outcome = "cancelled" if state.cancelled else "failed" if failed else "succeeded"
            found.append({"record": record, "state": outcome, "started_at": None, "ended_at": None})
    return found
