"""The backend's work with Oracle: sending a job, watching it and removing it."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ... import storage
from ...errors import DTrainError, Refused
from ...snapshot import State
from ..base import AttemptPaths, Request, Status
from ..batch.service import BatchService, nodes_heard, staged_record
from ..batch.starting import fault_in
from . import errors, shapes, start
from . import request as requests
from .api import Api, ApiError, Resource
from .details import details_of
from .options import STAGING_TAG, URI, OciOptions
from .tracker import Tracker, id_of, moment, state_of

_POLLS_FOR_LOG = 18  # 90 s by default, which is how late its records may be
_POLLS_FOR_CONFLICT = 24
_RECENT, _MOST_SEARCHED = 100, 2000  # runs


class Service(BatchService[Resource]):
    start = start

    def __init__(self, options: OciOptions, request: Request | None) -> None:
        super().__init__()
        self._options, self._request = options, request or {}
        # As they were at the submit, whatever this process's environment says.
        self.api = Api(request["_login"] if request else options.login(), options.endpoint)
        self._project = request["job"]["projectId"] if request else options.known_project()
        self._tracker: Tracker | None = None
        self._failed_at: float | None = None
        self._conflict_at: float | None = None

    @functools.cached_property
    def compartment(self) -> str:
        if not (self._options.compartment or self._project):
            raise Refused("OCI lists jobs by compartment. Add --project OCID or --compartment OCID.")
        return self._options.compartment or str(self.api.call("get_project", self._project)["compartmentId"])

    def check_access(self, request: Request) -> None:
        with _refusing(f"The project {self._project} can't be used. "):
            self.api.call("get_project", self._project)
        machines = [each["jobInfrastructureConfigurationDetails"] for each in requests.groups(request["job"])]
        if unknown := [each["shapeName"] for each in machines if each["shapeName"] not in shapes.SHAPES]:
            self._check_shapes(unknown)
        if request["_sync_to"]:
            try:
                storage.Location(request["_sync_to"]).exists()
            except storage.StorageError as error:  # the job's run may be allowed what we are not
                if isinstance(error, storage.NoBucket):
                    raise Refused(f"--sync-to: {error}") from None

    def create(
        self, paths: AttemptPaths, request: Request, variables: Mapping[str, str], pushed: Mapping[str, str]
    ) -> None:
        with _refusing(), self._outwaiting_conflicts():
            job = requests.completed(request, self.compartment, variables, pushed)
            self._track(paths).create(job, request["jobRun"])

    def find(self, paths: AttemptPaths) -> Resource | None:
        return self._track(paths).find()

    def state_of(self, job: Resource) -> State:
        return state_of(job)

    def describe(
        self, paths: AttemptPaths, job: Resource, agents_spoke: bool, agents_explained: bool
    ) -> Status:
        state, said = state_of(job), " ".join((job.get("lifecycleDetails") or "").split())[:500]
        link = f"https://cloud.oracle.com/data-science/job-runs/{job['id']}?region={self.api.identity.region}"
        status = functools.partial(Status, link=link, details=details_of(self._request, paths.id, job))
        if fault := self._fault_of_a_node(paths, job):
            return status(finished=state.finished, error=fault)
        if state == State.FAILED and not agents_explained:
            error = self._explain(job, said)
            return status(
                finished=bool(error), error=error, activity="" if error else "asking OCI why it failed"
            )
        stopped = job["lifecycleState"] in ("CANCELING", "CANCELED")
        if stopped and self._timed_out(job):
            error = "OCI stopped the job at its timeout\nGive it longer with --timeout."
            return status(finished=state.finished, error=error)
        activity = "needs attention" if job["lifecycleState"] == "NEEDS_ATTENTION" else ""
        if not (activity or agents_spoke or stopped or state.finished):
            activity = "provisioning" if state == State.PENDING else "starting"
        activity += f": {said}" if activity and said else ""
        return status(finished=state.finished, activity=activity, cancelled=stopped)

    def stop(self, paths: AttemptPaths) -> None:
        if run := self._track(paths).memo.get("run"):
            self._track(paths).cancel(run)

    def remove(self, paths: AttemptPaths) -> None:
        self._track(paths).delete()

    def release(self, paths: AttemptPaths, request: Request) -> None:
        """A job that never got a run leaves nothing. What can't be removed now is left to `delete`."""
        super().release(paths, request)
        if self._track(paths).memo.get("run"):
            return
        try:
            self.delete(paths, request)
        except ApiError as error:
            if self._track(paths).memo.get("in_doubt") or not errors.refusal(error):
                raise
        except storage.StorageError as error:
            if not error.permanent:
                raise

    def was_deleted(self, job: Resource) -> bool:
        return bool(job["lifecycleState"] == "DELETED")

    def uri_of(self, origin: str) -> str | None:
        return f"oci://{origin.removeprefix(start.STORES)}" if start.IN_STORE.match(origin) else None

    def discover(self, job_id: str | None) -> list[dict[str, Any]]:
        def described(run: Resource) -> dict[str, Any] | None:
            staging, its_id = run["freeformTags"].get(STAGING_TAG) or "", id_of(run) or ""
            if not URI.fullmatch(staging):  # a tag must not make us sign in to another cloud
                return None
            name, made_at = run.get("displayName") or its_id, moment(run, "timeAccepted")
            record = staged_record(staging, its_id, "oci", name, made_at)
            known = {"compartment": run["compartmentId"], "job": run["jobId"], "run": run["id"]}
            record["request"] |= {"_login": self._options.login(), "_staging": staging, "_known": known}
            times = {"started_at": moment(run, "timeStarted"), "ended_at": moment(run, "timeFinished")}
            return {"record": record, "state": state_of(run), **times}

        with _refusing():
            order = {"sort_by": "timeCreated", "sort_order": "DESC"}
            listed = self.api.listed("list_job_runs", self.compartment, **order)
            searched = filter(id_of, itertools.islice(listed, _MOST_SEARCHED))
            runs = list(itertools.islice(searched, _RECENT))
            if job_id:
                exact = next((run for run in itertools.chain(runs, searched) if id_of(run) == job_id), None)
                runs = [exact] if exact else runs
        with ThreadPoolExecutor(8) as pool:
            return list(filter(None, pool.map(described, runs)))

    def adopt(self, paths: AttemptPaths, request: Request) -> None:
        super().adopt(paths, request)
        self._track(paths).memo.remember(**request["_known"])

    def _track(self, paths: AttemptPaths) -> Tracker:
        self._tracker = self._tracker or Tracker(self.api, paths)
        return self._tracker

    @contextlib.contextmanager
    def _outwaiting_conflicts(self) -> Iterator[None]:
        """A new job may not take a run at once. A conflict that lasts is a refusal."""
        try:
            yield
        except ApiError as error:
            if error.status == 409:
                self._conflict_at = self._conflict_at or time.monotonic()
                if time.monotonic() - self._conflict_at < _POLLS_FOR_CONFLICT * self._options.poll:
                    raise DTrainError(f"OCI is not ready for the job: {error}") from None
            raise

    def _check_shapes(self, names: list[str]) -> None:
        offered = []
        with contextlib.suppress(ApiError):  # creating the job will tell
            offered = [each["name"] for each in self.api.listed("list_job_shapes", self.compartment)]
        for name in names:
            if offered and name not in offered:
                others = (
                    shapes.nearest(name, offered).strip() or f"It has {', '.join(dict.fromkeys(offered))}."
                )
                raise Refused(f"OCI has no shape {name} in {self.api.identity.region}.\n{others}")

    def _fault_of_a_node(self, paths: AttemptPaths, run: Resource) -> str | None:
        """Why one started no agent. The run is then stopped, since the others would wait, and be billed."""
        memo, state = self._track(paths).memo, state_of(run)
        nodes = sum(each.get("replicas", 1) for each in requests.groups(self._request["job"]))
        heard = nodes_heard(paths)
        if not memo.get("fault") and state in (State.RUNNING, State.FAILED) and len(heard) < nodes:
            with contextlib.suppress(FileNotFoundError, storage.StorageError):
                last_words = (self.staging(paths, self._request).job / start.LAST_WORDS).read()
                memo.remember(fault=fault_in([last_words.decode(errors="replace")]))
        fault: str | None = memo.get("fault")
        if fault and state == State.RUNNING:
            self.stop(paths)
        return fault

    def _explain(self, run: Resource, said: str) -> str:
        """Nothing, for as long as the log may yet tell more."""
        if run["lifecycleState"] == "DELETED":
            return "the job was deleted on OCI"
        if known := errors.without_log(said):
            return known
        if not (run.get("logDetails") or {}).get("logId"):
            return errors.failure(said, None)
        self._failed_at = self._failed_at or time.monotonic()
        # Before the search, so that a slow reply is not taken for the log's last word.
        patient = time.monotonic() - self._failed_at < _POLLS_FOR_LOG * self._options.poll
        try:
            log = self.api.last_log_lines(run)
        except ApiError as error:
            return f"{errors.failure(said, [])}\nIts log can't be read: {error}"
        return fault_in(log) or ("" if patient else errors.failure(said, log))

    def _timed_out(self, run: Resource) -> bool:
        job = self._request["job"]
        limits = job.get("jobNodeConfigurationDetails") or job["jobConfigurationDetails"]
        took = (moment(run, "timeFinished") or time.time()) - (moment(run, "timeStarted") or math.inf)
        return bool(took >= 60 * limits["maximumRuntimeInMinutes"])


@contextlib.contextmanager
def _refusing(subject: str = "") -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if advice := errors.refusal(error):
            raise Refused(advice if error.status == 401 else subject + advice) from None
        raise
