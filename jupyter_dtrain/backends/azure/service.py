"""The backend's work with Azure: sending a job, watching it and removing it."""

from __future__ import annotations

import contextlib
import copy
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from typing import Any

from ... import storage
from ...errors import DTrainError, Refused
from ...snapshot import State
from ...storage.azure_access import Container, SasProvider
from ..base import AttemptPaths, ProgressFn, Request, Status
from ..batch.attempt_notes import AttemptNotes
from ..batch.planning import present
from ..batch.service import BatchService, staged_record
from ..staging import Staging
from . import errors, start
from . import request as requests
from .api import Api, ApiError, Resource, refusing
from .clusters import Clusters
from .datastores import Datastores
from .identities import serverless_identity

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
_POLLS_FOR_NEWS = 12  # on why a job waits
_MOST_JOBS, _LOG_END = 200, 16 << 10


class Service(BatchService[Resource]):
    start = start

    def __init__(self, api: Api, poll: float) -> None:
        super().__init__()
        self.api, self.datastores, self.clusters = api, Datastores(api), Clusters(api, poll)
        self._poll, self._news, self._news_at = poll, "", time.monotonic()
        SasProvider.borrow = self.datastores.borrow

    def submit(
        self, paths: AttemptPaths, request: Request, secrets: Mapping[str, str], progress: ProgressFn
    ) -> None:
        """A refused job's uploads would be billed. What can't be removed now is left to `delete`."""
        try:
            super().submit(paths, request, secrets, progress)
        except Refused:
            if paths.private.exists():
                with contextlib.suppress(DTrainError):
                    self.staging(paths, request).remove()
            raise

    def check_access(self, request: Request) -> None:
        job = request["job"]
        with refusing():
            self.api.workspace()
            if "compute" in job:
                self.clusters.check(job["compute"], job["resources"]["instance_count"], **request["_expects"])
            stores = [mount["path"] for mount in _mounts(job) if requests.is_ours(mount["path"])]
            Refused.raise_for(
                filter(None, (self.datastores.problem_with(Container.of(uri)) for uri in stores))
            )
            self._identity_for(job, self._staging_uri(None, request))

    def create(
        self, paths: AttemptPaths, request: Request, variables: Mapping[str, str], pushed: Mapping[str, str]
    ) -> None:
        job, staging = copy.deepcopy(request["job"]), self._staging_uri(paths, request)
        job["tags"][requests.STAGING_TAG] = staging
        job["environment"]["image"] = pushed.get(image := job["environment"]["image"], image)
        job["environment_variables"] |= variables
        with refusing():
            job |= present({"identity": self._identity_for(job, staging)})
            for mount in _mounts(job):
                mount["path"] = self.datastores.path_of(_uri_of(mount, staging))
            _memo(paths).remember(sent=True, staging=staging)
            try:
                self.api.create_job(job)
            except ApiError as error:
                # The SDK sends again when a reply is lost, and Azure may then object that it has the job.
                if not (error.permanent and self._was_taken(paths)):
                    raise

    def find(self, paths: AttemptPaths) -> Resource | None:
        return self.api.find("jobs", requests.job_name(paths.id)) if _memo(paths).get("sent") else None

    def state_of(self, job: Resource) -> State:
        return _STATES.get(job["properties"].get("status"), State.PENDING)

    def describe(
        self, paths: AttemptPaths, job: Resource, agents_spoke: bool, agents_explained: bool
    ) -> Status:
        state, said = self.state_of(job), job["properties"].get("status")
        activity = "" if agents_spoke else _ACTIVITIES.get(said, "")
        if activity and (news := self._latest_news(job)):
            activity += f": {news}"
        return Status(
            finished=state.finished,
            activity=activity,
            error=self._explain(job) if state == State.FAILED and not agents_explained else "",
            cancelled=said in ("CancelRequested", "Canceled"),
            link=(job["properties"].get("services") or {}).get("Studio", {}).get("endpoint") or "",
        )

    def stop(self, paths: AttemptPaths) -> None:
        job = self.find(paths)
        if job and job["properties"].get("status") != "CancelRequested" and not self.state_of(job).finished:
            with self.api.sdk() as client:
                client.jobs.begin_cancel(job["name"], polling=False)

    def remove(self, paths: AttemptPaths) -> None:
        if job := self.find(paths):
            with self.api.sdk() as client:
                client.jobs.begin_delete(job["name"], polling=False)

    def uri_of(self, origin: str) -> str | None:
        return requests.uri_of(origin)

    def staging(self, paths: AttemptPaths, request: Request) -> Staging:
        return Staging(self._staging_uri(paths, request), paths.id)

    def discover(self, job_id: str | None) -> list[dict[str, Any]]:
        def described(job: Resource) -> dict[str, Any] | None:
            tags = job["properties"].get("tags") or {}
            staging, its_id = tags.get(requests.STAGING_TAG, ""), tags.get(requests.ID_TAG, "")
            if job["name"] != requests.job_name(its_id) or not requests.is_ours(staging):
                return None
            name, made = job["properties"].get("displayName") or its_id, job.get("systemData") or {}
            record = staged_record(staging, its_id, "azure", name, _moment(made, "createdAt"))
            record["request"] |= {
                "workspace": self.api.scope.path,
                "_token_file": self.api.token_file,
                "_staging": staging,
            }
            run = job["properties"].get("properties") or {}
            times = {"started_at": _moment(run, "StartTimeUtc"), "ended_at": _moment(run, "EndTimeUtc")}
            return {"record": record, "state": self.state_of(job), **times}

        named = job_id and self.api.find("jobs", requests.job_name(job_id))
        jobs = [named] if named else self.api.all("jobs", _MOST_JOBS, tag=requests.ID_TAG)
        with ThreadPoolExecutor(16) as pool:
            return list(filter(None, pool.map(described, jobs)))

    def adopt(self, paths: AttemptPaths, request: Request) -> None:
        super().adopt(paths, request)
        _memo(paths).remember(sent=True)

    def _identity_for(self, job: Mapping[str, Any], staging: str) -> dict[str, str] | None:
        """Returns who the job opens its stores as. Raises `Refused` if its nodes could not be that."""
        uris = (_uri_of(mount, staging) for mount in _mounts(job))
        keyless = next(filter(self.datastores.needs_identity, uris), None)
        identity: dict[str, str] | None = job.get("identity")
        # A token from a file is for the management API alone, so a job can't be lent it.
        if keyless and not identity and not self.api.token_file:
            return {"type": "user_identity"}
        if "compute" in job or not (identity["type"] == "managed" if identity else keyless):
            return identity
        return serverless_identity(self.api.workspace(), identity, keyless)

    def _was_taken(self, paths: AttemptPaths) -> bool:
        """A lookup that fails is never a refusal: the job may be running, and need its staging."""
        try:
            return bool(self.find(paths))
        except ApiError as error:
            raise DTrainError(f"it is not known whether Azure has taken the job. {error}") from None

    def _staging_uri(self, paths: AttemptPaths | None, request: Request) -> str:
        """The workspace's default may change while a job runs."""
        return request["_staging"] or (paths and _memo(paths).get("staging")) or self.datastores.default()

    def _explain(self, job: Resource) -> str:
        message, log = "", []
        with contextlib.suppress(DTrainError):  # what can be had is still told
            error = (self.api.run_details(job["name"]).get("error") or {}).get("error") or {}
            message = error.get("message") or ""
        with contextlib.suppress(DTrainError):
            log = self._log_end(job)
        return errors.failure(message, log, self.api.scope)

    def _log_end(self, job: Resource) -> list[str]:
        """Of every node, since any may be the one that did not start."""
        path = (job["properties"].get("outputs") or {}).get("default", {}).get("uri") or ""
        if not (uri := self.datastores.uri_of(path)):
            return []
        logs = storage.Location(uri) / "user_logs"
        entries = [entry for _, entry in sorted(logs.entries().items())[:32] if entry.size]
        with logs.connected() as store:
            ends = [store.read_part(entry, max(0, entry.size - _LOG_END), entry.size) for entry in entries]
        return list(dict.fromkeys(line for end in ends for line in end.decode(errors="replace").splitlines()))

    def _latest_news(self, job: Resource) -> str:
        """Such as a cluster that can't grow, for lack of quota."""
        if time.monotonic() - self._news_at >= _POLLS_FOR_NEWS * self._poll:
            with contextlib.suppress(DTrainError):
                warnings = self.api.run_details(job["name"]).get("warnings") or [{}]
                self._news = " ".join((warnings[-1].get("message") or "").split())[:200]
            self._news_at = time.monotonic()
        return self._news


def _memo(paths: AttemptPaths) -> AttemptNotes:
    """Whether the job may have been "sent", and the "staging" that it then had."""
    return AttemptNotes(paths.private / "azure.json")


def _mounts(job: Mapping[str, Any]) -> list[dict[str, str]]:
    return [*job.get("inputs", {}).values(), *job["outputs"].values()]


def _uri_of(mount: Mapping[str, str], staging: str) -> str:
    return mount["path"].replace(requests.DEFAULT_STORE, staging)


def _moment(facts: Resource, name: str) -> float | None:
    with contextlib.suppress(KeyError, TypeError, ValueError):
        return datetime.fromisoformat(facts[name]).replace(tzinfo=UTC).timestamp()
    return None
