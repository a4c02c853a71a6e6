"""One job on OCI, as its follower sees it: a definition and a run, each made at most once, then watched."""

from __future__ import annotations

import contextlib
import io
import math
import time
import zipfile
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from ...snapshot import State
from ..base import AttemptPaths
from ..batch.attempt_notes import AttemptNotes
from ..batch.starting import script_of
from . import start
from .api import Api, ApiError, Resource
from .errors import refusal
from .options import ID_TAG
from .request import ARTIFACT, groups

_STATES = {
    **dict.fromkeys(["IN_PROGRESS", "NEEDS_ATTENTION"], State.RUNNING),
    **dict.fromkeys(["FAILED", "DELETED"], State.FAILED),
    "SUCCEEDED": State.SUCCEEDED,
    "CANCELED": State.CANCELLED,
}
_SECONDS_TO_APPEAR = 60


def state_of(run: Resource) -> State:
    return _STATES.get(run.get("lifecycleState", ""), State.PENDING)


def moment(run: Resource, field: str) -> float | None:
    return datetime.fromisoformat(run[field]).timestamp() if run.get(field) else None


def id_of(resource: Resource) -> str | None:
    """Our own, for a job or a run that is ours."""
    return (
        None
        if resource.get("lifecycleState") == "DELETED"
        else (resource.get("freeformTags") or {}).get(ID_TAG)
    )


class Tracker:
    def __init__(self, api: Api, paths: AttemptPaths) -> None:
        self._api, self._paths = api, paths
        # "compartment" and "name" from just before the first create; "job" and "run" once they are known.
        self.memo = AttemptNotes(paths.private / "oci.json")

    def create(self, job: Mapping[str, Any], run: Mapping[str, Any]) -> None:
        """Safe to repeat. Each step is looked up, and has a retry token for what is not yet listed."""
        found = next(iter(self._definitions()), None)
        self.memo.remember(compartment=job["compartmentId"], name=job["displayName"])
        found = found or self._api.call("create_job", job, opc_retry_token=f"dtrain-job-{self._paths.id}")
        self.memo.remember(job=found["id"])
        has_image = "jobEnvironmentConfigurationDetails" in groups(job)[0]
        needs_artifact = not has_image or found["lifecycleState"] == "CREATING"
        if needs_artifact and not self._api.try_call("head_job_artifact", found["id"]):
            name = f"attachment; filename={ARTIFACT}.zip"
            self._api.call("create_job_artifact", found["id"], _artifact(), content_disposition=name)
        details = {**run, "compartmentId": job["compartmentId"], "jobId": found["id"]}
        in_doubt = self.memo.get("in_doubt", False)
        self.memo.remember(in_doubt=True)  # whether there is a run
        try:
            made = self._api.call("create_job_run", details, opc_retry_token=f"dtrain-run-{self._paths.id}")
        except ApiError as error:
            self.memo.remember(in_doubt=in_doubt or not refusal(error))
            raise
        self.memo.remember(run=made["id"], made_at=time.time())

    def find(self) -> Resource | None:
        if not self.memo.get("run"):
            if not (job := self.memo.get("job")) or not (runs := self._runs(job)):
                return None
            self.memo.remember(run=min(runs, key=lambda run: run["timeAccepted"])["id"])
        try:
            return dict(self._api.call("get_job_run", self.memo.get("run")))
        except ApiError as error:
            # A lost policy is a 404 too, and must not fail a job that runs on. So the list has to agree.
            is_new = time.time() - self.memo.get("made_at", -math.inf) < _SECONDS_TO_APPEAR
            if error.status != 404 or is_new or self.memo.get("run") in self._live_runs():
                raise
            return {"id": self.memo.get("run"), "lifecycleState": "DELETED"}

    def cancel(self, run: str) -> None:
        try:
            self._api.try_call("cancel_job_run", run)
        except ApiError as error:
            if error.status != 409:
                raise
            now = self._api.call("get_job_run", run)
            if not (state_of(now).finished or now["lifecycleState"] == "CANCELING"):
                raise

    def delete(self) -> None:
        """With any run that a lost reply has left, which is stopped first."""
        known = self.memo.get("job")
        for job in [known] if known else [each["id"] for each in self._definitions()]:
            with contextlib.suppress(ApiError):  # then the delete fails too, if it has to
                for run in self._runs(job):
                    if not state_of(run).finished:
                        self.cancel(run["id"])
            self._api.try_call("delete_job", job, delete_related_job_runs=True)

    def _definitions(self) -> list[Resource]:
        if not (compartment := self.memo.get("compartment")):
            return []
        alike = self._api.listed("list_jobs", compartment, display_name=self.memo.get("name"))
        return [job for job in alike if id_of(job) == self._paths.id]

    def _runs(self, job: str) -> list[Resource]:
        return list(self._api.listed("list_job_runs", self.memo.get("compartment"), job_id=job))

    def _live_runs(self) -> list[str]:
        return [run["id"] for run in self._runs(self.memo.get("job")) if id_of(run)]


def _artifact() -> bytes:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(f"{ARTIFACT}/start.py", script_of(start))
    return content.getvalue()
