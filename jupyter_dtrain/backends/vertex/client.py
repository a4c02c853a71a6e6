"""Creates, finds, cancels and deletes custom jobs on Vertex."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ...bundle import formats
from ...errors import Refused
from ...snapshot import State
from ..base import Request
from ..batch.client import (
    ApiError,
    AttemptContext,
    BatchClient,
    PlatformJob,
    Resource,
    Submission,
    refusing,
    timestamp,
)
from ..batch.options import ID_TAG
from ..staging import Staging
from . import bucket, errors
from .api import Api, NoCredentials
from .bootstrap import VertexBootstrap
from .models import output_folder
from .options import VertexOptions
from .request import SDIST_MODULE, UNKNOWN_PROJECT, completed

_STATES = {
    "JOB_STATE_RUNNING": State.RUNNING,
    "JOB_STATE_SUCCEEDED": State.SUCCEEDED,
    "JOB_STATE_CANCELLED": State.CANCELLED,
    **dict.fromkeys(["JOB_STATE_FAILED", "JOB_STATE_EXPIRED", "JOB_STATE_PARTIALLY_SUCCEEDED"], State.FAILED),
}
_ACTIVITIES = {
    "JOB_STATE_QUEUED": "queued",
    "JOB_STATE_PENDING": "provisioning",
    "JOB_STATE_PAUSED": "paused",
}
_CONSOLE = "https://console.cloud.google.com/agent-platform"


class VertexClient(BatchClient):
    platform = "Vertex"
    bootstrap = VertexBootstrap()
    has_startup_log = keeps_unused_uploads = True

    def __init__(self, options: VertexOptions, request: Request | None) -> None:
        project, region, key_file = options.known_project(), options.known_region(), options.key_file()
        if request:  # use the settings from submit time, whatever this process's environment says
            _, project, _, region = request["parent"].split("/")
            key_file = request["_credentials"] or key_file
        self.api = Api(None if project == UNKNOWN_PROJECT else project, region, options.endpoint, key_file)

    def check_access(self, attempt: AttemptContext) -> None:
        try:
            _ = self.api.project, self.api.token()
        except NoCredentials as error:
            raise Refused(str(error)) from None
        if problem := bucket.problem_with(attempt.request["_staging"], self.api.project, self.api.region):
            raise Refused(problem)

    def prepare(self, attempt: AttemptContext, submission: Submission) -> None:
        """Stages the job as a source distribution too, if --package asks for one."""
        if attempt.request["_package"] != "sdist":
            return
        with tempfile.TemporaryDirectory() as folder:
            (script := Path(folder, "start.py")).write_bytes(submission.start_script)
            members = [*submission.small_files, (script.name, script)]
            sdist = formats.write_sdist(members, SDIST_MODULE, attempt.paths.job_id, Path(folder))
            (Staging(attempt.request["_staging"], attempt.id).job / f"{SDIST_MODULE}.tar.gz").upload(sdist)

    def create(self, attempt: AttemptContext, submission: Submission) -> str:
        job = completed(attempt.request, self.api.project, submission.variables, submission.images)
        with refusing(self.api.explain):
            return str(self.api.create_job(job)["name"])

    def find(self, attempt: AttemptContext) -> Sequence[PlatformJob]:
        return list(map(self._describe, self.api.find_jobs(attempt.id)))

    def get(self, attempt: AttemptContext, name: str) -> PlatformJob:
        return self._describe(self.api.get_job(name))

    def cancel(self, name: str) -> None:
        self.api.cancel_job(name)

    def delete(self, attempt: AttemptContext, names: Sequence[str]) -> None:
        for name in names:
            self.api.delete_job(name)

    def list_jobs(self, attempt_id: str | None) -> Sequence[PlatformJob]:
        jobs = (attempt_id and self.api.find_jobs(attempt_id)) or self.api.find_jobs()
        return list(map(self._describe, jobs))

    def explain_failure(self, attempt: AttemptContext, job: PlatformJob, may_wait: bool) -> str:
        message, log = _message(job.raw), []
        if may_wait and not message:
            return ""
        with contextlib.suppress(ApiError):  # such as a spent quota for logs; the message is still shown
            log = self.api.last_log_lines(job.raw) if errors.needs_log(message) else []
        return errors.failure(message, log, self.api.project, self.api.region)

    def waiting_reason(self, job: PlatformJob) -> str:
        lines = self.api.last_log_lines(job.raw, service_only=True)
        return lines[-1][1].partition("\n")[0] if lines else ""

    def download_outputs(self, attempt: AttemptContext) -> None:
        output_folder(attempt.paths, attempt.request).download_all(attempt.paths.out / "artifacts/0/output")

    def registry_login(self, host: str) -> tuple[str, str] | None:
        token = self.api.token() if f".{host}".endswith((".gcr.io", "-docker.pkg.dev")) else None
        return ("oauth2accesstoken", token) if token else None

    def connection_keys(self) -> Request:
        return {"parent": self.api.parent, "_credentials": None}

    def _describe(self, job: Resource) -> PlatformJob:
        state, spec = job.get("state", ""), job.get("jobSpec", {})
        *_, region, _, number = job["name"].split("/")
        output = spec.get("baseOutputDirectory", {}).get("outputUriPrefix", "")
        staging = output.rpartition("/dtrain/jobs/")[0]
        return PlatformJob(
            job["name"],
            _STATES.get(state, State.PENDING),
            activity=_ACTIVITIES.get(state, ""),
            stopping=state in ("JOB_STATE_CANCELLING", "JOB_STATE_CANCELLED"),
            no_capacity=errors.is_stockout(_message(job)),
            link=f"{_CONSOLE}/locations/{region}/training/{number}?project={self.api.project}",
            created_at=timestamp(job, "createTime"),
            started_at=timestamp(job, "startTime"),
            ended_at=timestamp(job, "endTime"),
            time_limit=float(spec.get("scheduling", {}).get("timeout", "inf").removesuffix("s")),
            raw=job,
            attempt_id=job.get("labels", {}).get(ID_TAG, ""),
            staging=staging if staging.startswith("gs://") else "",
            display_name=job.get("displayName", ""),
        )


def _message(job: Resource) -> str:
    return str(job.get("error", {}).get("message", ""))
