"""Creates, finds, cancels and deletes jobs on OCI. Each attempt is a job definition with one run."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import io
import itertools
import time
import zipfile
from collections.abc import Iterator, Sequence

from ... import storage
from ...errors import Refused
from ...snapshot import State
from ..base import Request
from ..batch.bootstrap import fault_in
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
from ..batch.options import ID_TAG, STAGING_TAG
from ..batch.planning import present
from . import errors, machines
from .api import Api
from .bootstrap import OciBootstrap
from .options import URI, OciOptions
from .request import ARTIFACT, completed, groups

_STATES = {
    **dict.fromkeys(["IN_PROGRESS", "NEEDS_ATTENTION"], State.RUNNING),
    **dict.fromkeys(["FAILED", "DELETED"], State.FAILED),
    "SUCCEEDED": State.SUCCEEDED,
    "CANCELED": State.CANCELLED,
}
_ACTIVITIES = {"IN_PROGRESS": "starting", "NEEDS_ATTENTION": "needs attention"}
_POLLS_FOR_CONFLICT = 24
_RECENT, _MOST_SEARCHED = 100, 2000  # numbers of job runs


class OciClient(BatchClient):
    """Calls OCI. It notes a definition's "compartment" and "name" before creating it, then its "job" id."""

    platform = "OCI"
    bootstrap = OciBootstrap()
    ignores_repeats = True  # each create call carries a retry token
    name_note = "run"

    def __init__(self, options: OciOptions, request: Request | None) -> None:
        self._options = options
        # Use the settings from submit time, whatever this process's environment says.
        self.api = Api(request["_login"] if request else options.login(), options.endpoint)
        self._project = request["job"]["projectId"] if request else options.known_project()
        self._conflict_since: float | None = None

    @functools.cached_property
    def compartment(self) -> str:
        if not (self._options.compartment or self._project):
            raise Refused("OCI lists jobs by compartment. Add --project OCID or --compartment OCID.")
        return self._options.compartment or str(self.api.call("get_project", self._project)["compartmentId"])

    def check_access(self, attempt: AttemptContext) -> None:
        def explain(error: ApiError) -> str | None:
            subject = "" if error.status == 401 else f"The project {self._project} can't be used. "
            return (advice := errors.refusal(error)) and subject + advice

        with refusing(explain):
            self.api.call("get_project", self._project)
        wanted = [each["jobInfrastructureConfigurationDetails"] for each in groups(attempt.request["job"])]
        if unknown := [each["shapeName"] for each in wanted if each["shapeName"] not in machines.SHAPES]:
            self._check_shapes(unknown)
        if sync_to := attempt.request["_sync_to"]:
            try:
                storage.Location(sync_to).exists()
            except storage.StorageError as error:  # the job's run may have access that the user lacks
                if isinstance(error, storage.NoBucket):
                    raise Refused(f"--sync-to: {error}") from None

    def prepare(self, attempt: AttemptContext, submission: Submission) -> None:
        """Creates the definition and its artifact. A retry token covers a definition not yet listed."""
        with self._creating():
            job = completed(attempt.request, self.compartment, submission.variables, submission.images)
            found = next(iter(self._definitions(attempt)), None)
            attempt.notes.remember(compartment=job["compartmentId"], name=job["displayName"])
            found = found or self.api.call("create_job", job, opc_retry_token=f"dtrain-job-{attempt.id}")
            attempt.notes.remember(job=found["id"])
            has_image = "jobEnvironmentConfigurationDetails" in groups(job)[0]
            needs_artifact = not has_image or found["lifecycleState"] == "CREATING"
            if needs_artifact and not self.api.try_call("head_job_artifact", found["id"]):
                artifact, name = _zipped(submission.start_script), f"attachment; filename={ARTIFACT}.zip"
                self.api.call("create_job_artifact", found["id"], artifact, content_disposition=name)

    def create(self, attempt: AttemptContext, submission: Submission) -> str:
        ids = {"compartmentId": self.compartment, "jobId": attempt.notes.get("job")}
        run = attempt.request["jobRun"] | ids
        with self._creating():
            return str(self.api.call("create_job_run", run, opc_retry_token=f"dtrain-run-{attempt.id}")["id"])

    def find(self, attempt: AttemptContext) -> Sequence[PlatformJob]:
        return self._runs(attempt, job) if (job := attempt.notes.get("job")) else []

    def get(self, attempt: AttemptContext, name: str) -> PlatformJob:
        run, job = self.api.call("get_job_run", name), attempt.request["job"]
        limits = job.get("jobNodeConfigurationDetails") or job["jobConfigurationDetails"]
        return dataclasses.replace(
            _describe(run),
            link=f"https://cloud.oracle.com/data-science/job-runs/{name}?region={self.api.identity.region}",
            details=_details(attempt, run),
            time_limit=60 * limits["maximumRuntimeInMinutes"],
        )

    def cancel(self, name: str) -> None:
        try:
            self.api.try_call("cancel_job_run", name)
        except ApiError as error:
            if error.status != 409:
                raise
            run = _describe(self.api.call("get_job_run", name))
            if not (run.state.finished or run.stopping):
                raise

    def delete(self, attempt: AttemptContext, names: Sequence[str]) -> None:
        """Deletes the definition with all its runs, after stopping any that a lost reply has left."""
        known = attempt.notes.get("job")
        for job in [known] if known else [each["id"] for each in self._definitions(attempt)]:
            with contextlib.suppress(ApiError):  # if a run is left active, the delete below fails too
                for run in self._runs(attempt, job):
                    if not run.state.finished:
                        self.cancel(run.name)
            self.api.try_call("delete_job", job, delete_related_job_runs=True)

    def list_jobs(self, attempt_id: str | None) -> Sequence[PlatformJob]:
        with refusing(errors.refusal):
            newest_first = {"sort_by": "timeCreated", "sort_order": "DESC"}
            listed = self.api.listed("list_job_runs", self.compartment, **newest_first)
            ours = filter(_attempt_id, itertools.islice(listed, _MOST_SEARCHED))
            recent = list(itertools.islice(ours, _RECENT))
            exact = (run for run in itertools.chain(recent, ours) if _attempt_id(run) == attempt_id)
            return list(map(_describe, (attempt_id and list(itertools.islice(exact, 1))) or recent))

    def explain_failure(self, attempt: AttemptContext, job: PlatformJob, may_wait: bool) -> str:
        message = _message(job.raw)
        if known := errors.without_log(message):
            return known
        if not (job.raw.get("logDetails") or {}).get("logId"):
            return errors.failure(message, None)
        try:
            log = self.api.last_log_lines(job.raw)
        except ApiError as error:
            return f"{errors.failure(message, [])}\nIts log can't be read: {error}"
        return fault_in(log) or ("" if may_wait else errors.failure(message, log))

    def connection_keys(self) -> Request:
        return {"_login": self._options.login()}

    def _definitions(self, attempt: AttemptContext) -> list[Resource]:
        if not (compartment := attempt.notes.get("compartment")):
            return []
        alike = self.api.listed("list_jobs", compartment, display_name=attempt.notes.get("name"))
        return [job for job in alike if _attempt_id(job) == attempt.id]

    def _runs(self, attempt: AttemptContext, job: str) -> list[PlatformJob]:
        runs = self.api.listed("list_job_runs", attempt.notes.get("compartment"), job_id=job)
        return list(map(_describe, runs))

    @contextlib.contextmanager
    def _creating(self) -> Iterator[None]:
        """Turns errors into refusals, but waits out a conflict: a new definition may not take a run yet."""
        try:
            yield
        except ApiError as error:
            if error.status == 409:
                self._conflict_since = self._conflict_since or time.monotonic()
                if time.monotonic() - self._conflict_since < _POLLS_FOR_CONFLICT * self._options.poll:
                    raise ApiError(f"OCI is not ready for the job: {error}", 409) from None
            with refusing(errors.refusal):
                raise

    def _check_shapes(self, names: list[str]) -> None:
        offered = []
        with contextlib.suppress(ApiError):  # creating the job will report an unknown shape
            offered = [each["name"] for each in self.api.listed("list_job_shapes", self.compartment)]
        for name in names:
            if offered and name not in offered:
                close = machines.nearest(name, offered).strip()
                others = close or f"It has {', '.join(dict.fromkeys(offered))}."
                raise Refused(f"OCI has no shape {name} in {self.api.identity.region}.\n{others}")


def _describe(run: Resource) -> PlatformJob:
    reported = run.get("lifecycleState", "")
    state, stopping = _STATES.get(reported, State.PENDING), reported in ("CANCELING", "CANCELED")
    activity = "" if stopping or state.finished else _ACTIVITIES.get(reported, "provisioning")
    staging = (run.get("freeformTags") or {}).get(STAGING_TAG) or ""
    return PlatformJob(
        run["id"],
        state,
        activity=f"{activity}: {_message(run)}" if activity and _message(run) else activity,
        needs_attention=reported == "NEEDS_ATTENTION",
        stopping=stopping,
        deleted=reported == "DELETED",
        no_capacity=errors.is_out_of_capacity(_message(run)),
        created_at=timestamp(run, "timeAccepted"),
        started_at=timestamp(run, "timeStarted"),
        ended_at=timestamp(run, "timeFinished"),
        raw=run,
        attempt_id=_attempt_id(run),
        staging=staging if URI.fullmatch(staging) else "",
        display_name=run.get("displayName") or "",
        notes={"compartment": run.get("compartmentId"), "job": run.get("jobId")},
    )


def _details(attempt: AttemptContext, run: Resource) -> dict[str, str]:
    """Describes a job's machines for the verb `status`. The agents add their addresses."""
    request, job = attempt.request, attempt.request["job"]
    network = job.get("jobNodeConfigurationDetails", {}).get("jobNetworkConfiguration")
    subnet = (network or job["jobInfrastructureConfigurationDetails"]).get("subnetId")
    found = {
        "job run": run["id"],
        "project": job["projectId"],
        "subnet": subnet or "managed by OCI",
        **dict(map(_describe_group, groups(job))),
        "log": (run.get("logDetails") or {}).get("logId"),
        "files": request["_sync_to"] or f"{request['_staging']}/dtrain/jobs/{attempt.id}/out/artifacts",
    }
    return present(found)


def _describe_group(group: Resource) -> tuple[str, str]:
    """Returns a node group's label, and a line on its machines."""
    machine = group["jobInfrastructureConfigurationDetails"]
    variables = group["jobConfigurationDetails"].get("environmentVariables", {})
    size = machine.get("jobShapeConfigDetails")
    parts = [
        f"{group.get('replicas', 1)} × {machine['shapeName']}",
        size and f"{size['ocpus']} OCPUs, {size['memoryInGBs']} GB of memory",
        f"{machine['blockStorageSizeInGBs']} GB of disk",
        group.get("jobEnvironmentConfigurationDetails", {}).get("image", "").partition("@<")[0],
        variables.get("CONDA_ENV_SLUG") or variables.get("CONDA_ENV_OBJECT_NAME"),
    ]
    return f"group {group['name']}" if "name" in group else "machine", ", ".join(filter(None, parts))


def _message(run: Resource) -> str:
    return " ".join((run.get("lifecycleDetails") or "").split())[:500]


def _attempt_id(resource: Resource) -> str:
    """Returns our id of a definition or a run, or "" if it is deleted or not ours."""
    is_deleted = resource.get("lifecycleState") == "DELETED"
    return "" if is_deleted else (resource.get("freeformTags") or {}).get(ID_TAG, "")


def _zipped(start_script: bytes) -> bytes:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(f"{ARTIFACT}/start.py", start_script)
    return content.getvalue()
