"""Creates, finds, cancels and deletes command jobs on Azure ML."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Mapping, Sequence
from typing import Any

from ... import storage
from ...errors import DTrainError, Refused
from ...snapshot import State
from ...storage.azure_access import Container, SasProvider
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
from ..batch.options import ID_TAG, STAGING_TAG
from ..batch.planning import present
from . import errors
from .api import Api
from .bootstrap import AzureBootstrap
from .clusters import ComputeClusters
from .datastores import Datastores
from .options import AzureOptions, Scope
from .request import DEFAULT_STORE, is_azure_uri, job_name

_STATES = {
    **dict.fromkeys(["Running", "Finalizing", "CancelRequested", "NotResponding"], State.RUNNING),
    "Completed": State.SUCCEEDED,
    "Failed": State.FAILED,
    "Canceled": State.CANCELLED,
}
_ACTIVITIES = {
    **dict.fromkeys(["NotStarted", "Queued"], "queued"),
    **dict.fromkeys(["Starting", "Provisioning"], "provisioning"),
    "Preparing": "preparing the image",
    "Paused": "paused",
}
_MOST_JOBS, _LOG_TAIL_BYTES = 200, 16 << 10


class AzureClient(BatchClient):
    platform = "Azure"
    # Azure takes the job for PyTorch with one process a node, and keeps MASTER_PORT free on node 0.
    bootstrap = AzureBootstrap(index="{NODE_RANK}", leader="{MASTER_ADDR}:{MASTER_PORT}")
    ignores_repeats = True  # we choose the job's name
    has_startup_log = True

    def __init__(self, options: AzureOptions, request: Request | None) -> None:
        scope = Scope.at(request["workspace"]) if request else options.scope()
        self.api = Api(scope, options.endpoint, (request or {}).get("_token_file") or options.token_file)
        self.datastores, self.clusters = Datastores(self.api), ComputeClusters(self.api, options.poll)
        SasProvider.borrow = self.datastores.borrow

    def check_access(self, attempt: AttemptContext) -> None:
        job = attempt.request["job"]
        with refusing(_if_permanent):
            self.api.workspace()
            if "compute" in job:
                nodes = job["resources"]["instance_count"]
                self.clusters.check(job["compute"], nodes, **attempt.request["_expects"])
            stores = [Container.of(mount["path"]) for mount in _mounts(job) if is_azure_uri(mount["path"])]
            Refused.raise_for(filter(None, map(self.datastores.problem_with, stores)))
            self._identity_for(job, self.staging_root(attempt))

    def create(self, attempt: AttemptContext, submission: Submission) -> str:
        job, staging = copy.deepcopy(attempt.request["job"]), self.staging_root(attempt)
        job["tags"][STAGING_TAG] = staging
        job["environment"]["image"] = submission.images.get(image := job["environment"]["image"], image)
        job["environment_variables"] |= submission.variables
        with refusing(_if_permanent):
            job |= present({"identity": self._identity_for(job, staging)})
            for mount in _mounts(job):
                mount["path"] = self.datastores.path_of(_uri_of(mount, staging))
            attempt.notes.remember(staging=staging)
            try:
                self.api.create_job(job)
            except ApiError as error:
                # The SDK sends again when a reply is lost, and Azure may then object that it has the job.
                if not (error.permanent and self._was_created(attempt)):
                    raise
        return job_name(attempt.id)

    def find(self, attempt: AttemptContext) -> Sequence[PlatformJob]:
        return [_describe(job)] if (job := self.api.find("jobs", job_name(attempt.id))) else []

    def cancel(self, name: str) -> None:
        job = (found := self.api.find("jobs", name)) and _describe(found)
        if job and not (job.stopping or job.state.finished):
            with self.api.sdk() as client:
                client.jobs.begin_cancel(name, polling=False)

    def delete(self, attempt: AttemptContext, names: Sequence[str]) -> None:
        for name in names:
            if self.api.find("jobs", name):
                with self.api.sdk() as client:
                    client.jobs.begin_delete(name, polling=False)

    def list_jobs(self, attempt_id: str | None) -> Sequence[PlatformJob]:
        named = attempt_id and self.api.find("jobs", job_name(attempt_id))
        return list(map(_describe, [named] if named else self.api.all("jobs", _MOST_JOBS, tag=ID_TAG)))

    def explain_failure(self, attempt: AttemptContext, job: PlatformJob, may_wait: bool) -> str:
        message, log = "", []
        with contextlib.suppress(DTrainError):  # if the error or the log is unavailable, show the other
            error = (self.api.run_details(job.name).get("error") or {}).get("error") or {}
            message = error.get("message") or ""
        with contextlib.suppress(DTrainError):
            log = self._log_tails(job.raw)
        return errors.failure(message, log, self.api.scope)

    def waiting_reason(self, job: PlatformJob) -> str:
        """Returns the run's latest warning, such as that its cluster can't grow for lack of quota."""
        warnings = self.api.run_details(job.name).get("warnings") or [{}]
        return " ".join((warnings[-1].get("message") or "").split())

    def staging_root(self, attempt: AttemptContext) -> str:
        """Returns --staging, or the workspace's default store as it was when the job was created."""
        return attempt.request["_staging"] or attempt.notes.get("staging") or self.datastores.default()

    def connection_keys(self) -> Request:
        return {"workspace": self.api.scope.path, "_token_file": self.api.token_file}

    def _identity_for(self, job: Mapping[str, Any], staging: str) -> dict[str, str] | None:
        """Returns the identity that the job opens its stores as. Raises `Refused` if it is unusable."""
        uris = (_uri_of(mount, staging) for mount in _mounts(job))
        keyless = next(filter(self.datastores.needs_identity, uris), None)
        identity: dict[str, str] | None = job.get("identity")
        # A token from a file is for the management API alone, so a job can't act as that user.
        if keyless and not identity and not self.api.token_file:
            return {"type": "user_identity"}
        if "compute" in job or not (identity["type"] == "managed" if identity else keyless):
            return identity
        return serverless_identity(self.api.workspace(), identity, keyless)

    def _was_created(self, attempt: AttemptContext) -> bool:
        """Tells whether Azure has the job. A failed lookup is no refusal, since the job may be running."""
        try:
            return bool(self.find(attempt))
        except ApiError as error:
            raise DTrainError(f"it is not known whether Azure has taken the job. {error}") from None

    def _log_tails(self, job: Resource) -> list[str]:
        """Returns the last lines of every node's log, since any node may be the one that did not start."""
        path = (job["properties"].get("outputs") or {}).get("default", {}).get("uri") or ""
        if not (uri := self.datastores.uri_of(path)):
            return []
        logs = storage.Location(uri) / "user_logs"
        files = [file for _, file in sorted(logs.entries().items())[:32] if file.size]
        with logs.connected() as store:
            ends = [store.read_part(file, max(0, file.size - _LOG_TAIL_BYTES), file.size) for file in files]
        return list(dict.fromkeys(line for end in ends for line in end.decode(errors="replace").splitlines()))


def serverless_identity(
    workspace: Resource, asked: Mapping[str, str] | None, keyless: str | None
) -> dict[str, str] | None:
    """Returns one of the workspace's user-assigned identities, since a serverless job can have no other.

    `asked` is from --identity, and `keyless` is a store whose datastore has no secret. Raises `Refused`.
    """
    if "identity" not in workspace:  # leave the check to Azure
        return dict(asked) if asked else None
    assigned = workspace["identity"].get("userAssignedIdentities") or {}
    primary = (workspace["properties"].get("primaryUserAssignedIdentity") or "").lower()
    in_order = sorted(assigned, key=lambda name: name.lower() != primary)
    clients = [assigned[name]["clientId"].lower() for name in in_order]
    if not clients:
        cause = "--identity asks for one" if asked else f"the job needs one to open {keyless}"
        raise Refused(
            f"The workspace has no user-assigned identity, and {cause}. Serverless compute can't use a "
            "system-assigned one.\nAdd --identity user, or run on a --cluster that has an identity."
        )
    client = (asked or {}).get("client_id", clients[0]).lower()
    if client not in clients:
        raise Refused(
            f"--identity {client} is not assigned to the workspace, so a serverless job can't use it.\n"
            f"Give one of {', '.join(clients)}, or --identity user."
        )
    return {"type": "managed", "client_id": client}


def _describe(job: Resource) -> PlatformJob:
    facts = job["properties"]
    reported, tags, run = facts.get("status"), facts.get("tags") or {}, facts.get("properties") or {}
    attempt_id, staging = tags.get(ID_TAG, ""), tags.get(STAGING_TAG, "")
    return PlatformJob(
        job["name"],
        _STATES.get(reported, State.PENDING),
        activity=_ACTIVITIES.get(reported, ""),
        stopping=reported in ("CancelRequested", "Canceled"),
        link=(facts.get("services") or {}).get("Studio", {}).get("endpoint") or "",
        created_at=timestamp(job.get("systemData") or {}, "createdAt"),
        started_at=timestamp(run, "StartTimeUtc"),
        ended_at=timestamp(run, "EndTimeUtc"),
        raw=job,
        attempt_id=attempt_id if job["name"] == job_name(attempt_id) else "",
        staging=staging if is_azure_uri(staging) else "",
        display_name=facts.get("displayName") or "",
    )


def _mounts(job: Mapping[str, Any]) -> list[dict[str, str]]:
    return [*job.get("inputs", {}).values(), *job["outputs"].values()]


def _uri_of(mount: Mapping[str, str], staging: str) -> str:
    return mount["path"].replace(DEFAULT_STORE, staging)


def _if_permanent(error: ApiError) -> str | None:
    return str(error) if error.permanent else None  # `Api` has added the advice
