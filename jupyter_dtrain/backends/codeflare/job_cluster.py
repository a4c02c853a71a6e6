"""Manages a job's own cluster, which KubeRay creates for a RayJob that is named after the job."""

from __future__ import annotations

import contextlib
import functools
import json
from datetime import datetime
from typing import Any

from ...errors import Refused
from ..base import RECORD, AttemptPaths, Request, Status
from ..downloader import add_warning
from ..ray.request import PREFIX
from . import diagnosis, manifests
from .api import Api, Object, dig
from .clusters import check_token_auth, create_once
from .diagnosis import NotReadyReason

_JOB_ANNOTATION = "jupyter-dtrain/job"  # holds enough for another machine to list the job, and to cancel it
_MAX_ANNOTATION = 200_000  # Kubernetes allows 256 KiB
_ENDED = ("Complete", "Failed", "ValidationFailed")


class RayJobCluster:
    def __init__(self, api: Api, job_id: str) -> None:
        self._api, self._name = api, PREFIX + job_id

    def ray_job(self) -> Object | None:
        return self._api.get("rayjobs", self._name)

    def manifest(self, paths: AttemptPaths, request: Request) -> Object:
        record = json.loads(paths.launch.with_name(RECORD).read_bytes())
        stored = json.dumps({"record": {**record, "receipt": []}, "launch": paths.launch.read_text()})
        return manifests.ray_job(
            manifests.ray_cluster(self._api, self._name, request["own_cluster"]),
            {**request["lifetime"], "staged": bool(request["staging"])},
            {_JOB_ANNOTATION: stored} if len(stored) < _MAX_ANNOTATION else {},
        )

    def create(self, paths: AttemptPaths, manifest: Object, request: Request) -> None:
        made = create_once(self._api, "rayjobs", manifest)
        check_token_auth(request["own_cluster"], made["spec"]["rayClusterSpec"])
        if "preRunningDeadlineSeconds" not in made["spec"]:  # dropped as an unknown field
            hours = made["spec"]["activeDeadlineSeconds"] / 3600
            add_warning(
                paths,
                "KubeRay before 1.6 can't enforce --start-timeout, so only this machine does. "
                f"If that is off, a cluster that never starts is kept for {hours:.1f} h.",
            )

    def fetch(self) -> Object | NotReadyReason:
        """Returns the RayCluster, or why there is none yet."""
        if not (job := self.ray_job()):
            raise Refused("Its cluster was removed while it was starting.")
        if has_ended(job):
            message = dig(job, "status.message") or "KubeRay has ended its RayJob"
            return NotReadyReason(message, permanent=True)
        name = dig(job, "status.rayClusterName")
        return (
            diagnosis.why_not_admitted(self._api, job)
            or (name and self._api.get("rayclusters", name))
            or NotReadyReason("waiting for KubeRay to make its cluster")
        )

    def remove(self) -> None:
        if job := self.ray_job():
            self._api.delete("rayjobs", job)

    def final_status(self, request: Request) -> Status:
        """Returns the status of a job whose cluster has gone before all of its output arrived."""
        job, ended = self.ray_job(), functools.partial(Status, finished=True)
        if job and dig(job, "spec.suspend"):
            error = "Kueue took the job's cluster away, to make room for other work\nSubmit it again."
            return ended(error=error, interrupted=True)
        if dig(job, "status.reason") == "DeadlineExceeded":
            error = "the job's cluster reached its deadline, and was removed\nGive it longer with --timeout."
            return ended(error=error)
        if not (job and has_ended(job)):  # deleting the RayJob is deliberate, so it is not retried
            error = "the job's cluster was removed before its output had been fetched"
            return ended(error=error, interrupted=bool(job))
        status = dig(job, "status.jobStatus")
        if status not in ("SUCCEEDED", "FAILED"):  # the RayJob's entrypoint did not finish
            reason = dig(job, "status.message") or "it gave no reason"
            return ended(error=f"KubeRay removed the job's cluster: {reason}", interrupted=True)
        outcome = "succeeded" if status == "SUCCEEDED" else "ended"
        return ended(
            error=f"the job {outcome}, but its output expired with its cluster before it was fetched\n"
            f"It was kept for {request['lifetime']['grace']:g} s. Give a longer --grace, or give --staging."
        )


def has_ended(job: Object) -> bool:
    return dig(job, "status.jobDeploymentStatus") in _ENDED


def stored_job(job: Object | None) -> dict[str, Any]:
    """Returns the record and the launch file that a RayJob's annotation holds, or {} if it has none."""
    with contextlib.suppress(KeyError, ValueError, TypeError):
        stored = json.loads(dig(job, "metadata.annotations")[_JOB_ANNOTATION])
        if PREFIX + stored["record"]["id"] == dig(job, "metadata.name"):
            return dict(stored)
    return {}


def listing_of(job: Object) -> dict[str, Any]:
    """Returns a RayJob's entry for `discover`, which is used where no dashboard lists the job."""
    succeeded = dig(job, "status.jobStatus") == "SUCCEEDED"
    state = ("succeeded" if succeeded else "failed") if has_ended(job) else "pending"
    times = (dig(job, f"status.{key}") if has_ended(job) else None for key in ("startTime", "endTime"))
    started, ended = (each and datetime.fromisoformat(each).timestamp() for each in times)
    return {"record": stored_job(job)["record"], "state": state, "started_at": started, "ended_at": ended}
