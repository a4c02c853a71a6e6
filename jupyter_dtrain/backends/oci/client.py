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
from datetime import datetime

from ... import storage
from ...errors import Refused
from ...snapshot import State
from ..base import Request
from ..batch.bootstrap import fault_in
from ..batch.client import ApiError, AttemptContext, BatchClient, PlatformJob, Submission
from ..batch.options import ID_TAG, STAGING_TAG
from . import errors, machines
from .api import Api, Resource
from .bootstrap import OciBootstrap
from .details import details_of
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
_RECENT, _MOST_SEARCHED = 100, 2000  # runs


class OciClient(BatchClient):
    """Notes a definition's "compartment" and "name" before it is created, and its id as "job" afterwards."""

    platform = "OCI"
    bootstrap = OciBootstrap()
    ignores_repeats = True  # by retry tokens
    name_note = "run"

    def __init__(self, options: OciOptions, request: Request | None) -> None:
        self._options = options
        # Use what was in force at the submit, whatever this process's environment says.
        self.api = Api(request["_login"] if request else options.login(), options.endpoint)
        self._project = request["job"]["projectId"] if request else options.known_project()
        self._conflict_since: float | None = None

    @functools.cached_property
    def compartment(self) -> str:
        if not (self._options.compartment or self._project):
            raise Refused("OCI lists jobs by compartment. Add --project OCID or --compartment OCID.")
        return self._options.compartment or str(self.api.call("get_project", self._project)["compartmentId"])

    def check_access(self, attempt: AttemptContext) -> None:
        with _refusing(f"The project {self._project} can't be used. "):
            self.api.call("get_project", self._project)
        wanted = [each["jobInfrastructureConfigurationDetails"] for each in groups(attempt.request["job"])]
        if unknown := [each["shapeName"] for each in wanted if each["shapeName"] not in machines.SHAPES]:
            self._check_shapes(unknown)
        if sync_to := attempt.request["_sync_to"]:
            try:
                storage.Location(sync_to).exists()
            except storage.StorageError as error:  # the job's run may be allowed what we are not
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
        run = attempt.request["jobRun"] | {
            "compartmentId": self.compartment,
            "jobId": attempt.notes.get("job"),
        }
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
            details=details_of(attempt.request, attempt.id, run),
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
            with contextlib.suppress(ApiError):  # if that matters, the delete fails too
                for run in self._runs(attempt, job):
                    if not run.state.finished:
                        self.cancel(run.name)
            self.api.try_call("delete_job", job, delete_related_job_runs=True)

    def list_jobs(self, attempt_id: str | None) -> Sequence[PlatformJob]:
        with _refusing():
            listed = self.api.listed(
                "list_job_runs", self.compartment, sort_by="timeCreated", sort_order="DESC"
            )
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
        return list(
            map(_describe, self.api.listed("list_job_runs", attempt.notes.get("compartment"), job_id=job))
        )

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
            with _refusing():
                raise

    def _check_shapes(self, names: list[str]) -> None:
        offered = []
        with contextlib.suppress(ApiError):  # creating the job will tell
            offered = [each["name"] for each in self.api.listed("list_job_shapes", self.compartment)]
        for name in names:
            if offered and name not in offered:
                others = (
                    machines.nearest(name, offered).strip() or f"It has {', '.join(dict.fromkeys(offered))}."
                )
                raise Refused(f"OCI has no shape {name} in {self.api.identity.region}.\n{others}")


def _describe(run: Resource) -> PlatformJob:
    def timestamp(field: str) -> float | None:
        return datetime.fromisoformat(run[field]).timestamp() if run.get(field) else None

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
        created_at=timestamp("timeAccepted"),
        started_at=timestamp("timeStarted"),
        ended_at=timestamp("timeFinished"),
        raw=run,
        attempt_id=_attempt_id(run),
        staging=staging if URI.fullmatch(staging) else "",
        display_name=run.get("displayName") or "",
        notes={"compartment": run.get("compartmentId"), "job": run.get("jobId")},
    )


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


@contextlib.contextmanager
def _refusing(subject: str = "") -> Iterator[None]:
    """Turns the errors that trying again can't mend into `Refused`, with advice."""
    try:
        yield
    except ApiError as error:
        if advice := errors.refusal(error):
            raise Refused(advice if error.status == 401 else subject + advice) from None
        raise
