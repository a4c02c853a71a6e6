"""A job's own cluster: a RayJob, which has the name of the job's submission, and what it brings up."""

from __future__ import annotations

import contextlib
import functools
import json
from datetime import datetime
from typing import Any

from ...errors import Refused
from ..base import RECORD, AttemptPaths, Request, Status
from ..ray.jobs import warn
from ..ray.request import PREFIX
from . import diagnosis, manifests
from .api import Api, Object, dig
from .clusters import check_token_auth, create_once
from .diagnosis import NotReadyReason

_PAPERS = "jupyter-dtrain/job"  # an annotation: enough for another machine to list the job, and to cancel it
_MOST_PAPERS = 200_000  # Kubernetes allows 256 KiB
_ENDED = ("Complete", "Failed", "ValidationFailed")


class JobCluster:
    def __init__(self, api: Api, job_id: str) -> None:
        self._api, self._name = api, PREFIX + job_id

    def ray_job(self) -> Object | None:
        return self._api.get("rayjobs", self._name)

    def describe(self, paths: AttemptPaths, request: Request) -> Object:
        record = json.loads(paths.launch.with_name(RECORD).read_bytes())
        papers = json.dumps({"record": {**record, "receipt": []}, "launch": paths.launch.read_text()})
        return manifests.ray_job(
            manifests.ray_cluster(self._api, self._name, request["own_cluster"]),
            {**request["lifetime"], "staged": bool(request["staging"])},
            {_PAPERS: papers} if len(papers) < _MOST_PAPERS else {},
        )

    def create(self, paths: AttemptPaths, manifest: Object, request: Request) -> None:
        made = create_once(self._api, "rayjobs", manifest)
        check_token_auth(request["own_cluster"], made["spec"]["rayClusterSpec"])
        if "preRunningDeadlineSeconds" not in made["spec"]:  # dropped as an unknown field
            hours = made["spec"]["activeDeadlineSeconds"] / 3600
            warn(
                paths,
                "KubeRay before 1.6 can't enforce --start-timeout, so only this machine does. "
                f"If that is off, a cluster that never starts is kept for {hours:.1f} h.",
            )

    def look(self) -> Object | NotReadyReason:
        if not (job := self.ray_job()):
            raise Refused("Its cluster was removed while it was starting.")
        if has_ended(job):
            return NotReadyReason(dig(job, "status.message") or "KubeRay has ended its RayJob", hopeless=True)
        name = dig(job, "status.rayClusterName")
        return (
            diagnosis.admission(self._api, job)
            or (name and self._api.get("rayclusters", name))
            or NotReadyReason("waiting for KubeRay to make its cluster")
        )

    def remove(self) -> None:
        if job := self.ray_job():
            self._api.delete("rayjobs", job)

    def fate(self, request: Request) -> Status:
        """Of a job whose cluster is gone, and whose output has not all arrived."""
        job, ended = self.ray_job(), functools.partial(Status, finished=True)
        if job and dig(job, "spec.suspend"):
            error = "Kueue took the job's cluster away, to make room for other work\nSubmit it again."
            return ended(error=error, interrupted=True)
        if dig(job, "status.reason") == "DeadlineExceeded":
            error = "the job's cluster reached its deadline, and was removed\nGive it longer with --timeout."
            return ended(error=error)
        if not (job and has_ended(job)):  # whoever removes the RayJob itself means to end the job
            error = "the job's cluster was removed before its output had been fetched"
            return ended(error=error, interrupted=bool(job))
        if (verdict := dig(job, "status.jobStatus")) not in ("SUCCEEDED", "FAILED"):  # so no grace has passed
            said = dig(job, "status.message") or "it gave no reason"
            return ended(error=f"KubeRay removed the job's cluster: {said}", interrupted=True)
        outcome = "succeeded" if verdict == "SUCCEEDED" else "ended"
        return ended(
            error=f"the job {outcome}, but its output expired with its cluster before it was fetched\n"
            f"It was kept for {request['lifetime']['grace']:g} s. Give a longer --grace, or give --staging."
        )


def has_ended(job: Object) -> bool:
    return dig(job, "status.jobDeploymentStatus") in _ENDED


def papers_of(job: Object | None) -> dict[str, Any]:
    with contextlib.suppress(KeyError, ValueError, TypeError):
        papers = json.loads(dig(job, "metadata.annotations")[_PAPERS])
        if PREFIX + papers["record"]["id"] == dig(job, "metadata.name"):
            return dict(papers)
    return {}


def listing_of(job: Object) -> dict[str, Any]:
    """For `discover`, where no dashboard tells more."""
    succeeded = dig(job, "status.jobStatus") == "SUCCEEDED"
    state = ("succeeded" if succeeded else "failed") if has_ended(job) else "pending"
    times = (dig(job, f"status.{key}") if has_ended(job) else None for key in ("startTime", "endTime"))
    started, ended = (each and datetime.fromisoformat(each).timestamp() for each in times)
    return {"record": papers_of(job)["record"], "state": state, "started_at": started, "ended_at": ended}
