"""A job's life: this finds or makes its cluster, and the backend `ray`'s code does the rest."""

from __future__ import annotations

import functools
import time
from collections.abc import Mapping

from ...errors import DTrainError, Refused
from ..base import AttemptPaths, ClusterState, ProgressFn, Request, Status
from ..ray.dashboard import DashboardError
from ..ray.jobs import RayJobs, StagedJobs
from . import diagnosis, job_cluster, preflight
from .api import Api, Denied, Object, Unreachable, dig
from .dashboard_access import reach
from .diagnosis import NotReadyReason
from .job_cluster import JobCluster
from .job_location import JobLocation
from .options import CodeFlareOptions
from .waiting import await_dashboard, await_ready


class Service:
    """For one job."""

    def __init__(self, options: CodeFlareOptions, paths: AttemptPaths, request: Request) -> None:
        self._options, self._paths, self._request = options, paths, request
        self._has_own_cluster = "own_cluster" in request
        self._connected: RayJobs | None = None

    def submit(self, secrets: Mapping[str, str], progress: ProgressFn) -> None:
        try:
            api = self._api
            here = JobLocation(api.login.server, api.namespace)
            cluster, more = (
                self._own_cluster(here, progress) if self._has_own_cluster else self._named_cluster(progress)
            )
            is_retry = bool(self._paths.attempt)
            self._connected = RayJobs(
                await_dashboard(api, self._options, cluster, progress, is_retry=is_retry)
            )
        except (Unreachable, Denied) as error:
            may_pass = isinstance(error, Unreachable) or error.code == 401  # a token can expire in a queue
            if may_pass and JobLocation.of(self._paths):  # something may have been made, so it is tried again
                raise Unreachable(str(error)) from None
            raise Refused(str(error)) from None
        here.at(cluster).note(self._paths)
        self._connected.submit(self._paths, self._request, {**secrets, **more}, progress)

    def status(self) -> Status | None:
        if not (where := JobLocation.of(self._paths)):
            return None
        if not where.cluster:
            return self._status_before_sent(where) if where.adopted else None
        if not (cluster := self._cluster(where)):
            return self._status_without_cluster(where)
        try:
            return self._jobs(cluster).status(self._paths, self._request)
        except DashboardError:
            self._connected = None  # its address or its token may have changed
            raise

    def cancel(self, force: bool) -> None:
        if not (where := JobLocation.of(self._paths)):
            return
        if cluster := self._cluster(where):
            self._jobs(cluster).cancel(self._paths, self._request, force=force)
        elif self._has_own_cluster and not where.cluster:
            self._own.remove()

    def ask_for_stacks(self, name: str) -> None:
        if (where := JobLocation.of(self._paths)) and (cluster := self._cluster(where)):
            self._jobs(cluster).ask_for_stacks(self._paths, self._request, name)

    def release(self) -> None:
        where = JobLocation.of(self._paths)
        if self._has_own_cluster and where and not (where.adopted or where.released):
            if where.cluster:  # so that another machine that is attached also sees the end
                time.sleep(2 * self._options.poll)
            self._own.remove()
            where.note(self._paths, released=True)

    def delete(self) -> None:
        if not (where := JobLocation.of(self._paths)):
            return
        if not self._has_own_cluster and (cluster := self._cluster(where)):
            self._jobs(cluster).delete(self._paths, self._request)
            return
        if self._has_own_cluster and not where.released:
            self._own.remove()
        StagedJobs().delete(self._paths, self._request)

    def adopt(self) -> None:
        api, paths, request = self._api, self._paths, self._request
        here = JobLocation(api.login.server, api.namespace, adopted=True)
        ray_job = self._own.ray_job() if self._has_own_cluster else None
        name = dig(ray_job, "status.rayClusterName") or request.get("cluster")
        if (cluster := name and api.get("rayclusters", name)) and self._holds_the_job(cluster):
            self._jobs(cluster).adopt(paths, request)
            here = here.at(cluster)
        elif not (papers := job_cluster.papers_of(ray_job)):
            raise DTrainError(f"Job {paths.id} is no longer in the namespace {api.namespace}.")
        elif ray_job and job_cluster.has_ended(ray_job) and StagedJobs().holds(paths, request):
            StagedJobs().adopt(paths, request)
        else:
            paths.bundle.mkdir(parents=True, exist_ok=True)
            paths.launch.write_text(papers["launch"])
        here.note(paths)

    @functools.cached_property
    def _api(self) -> Api:
        where = JobLocation.of(self._paths)
        api = Api(self._options, where.namespace if where else None)
        if where and where.server != api.login.server:  # where the job's absence would mean nothing
            raise DTrainError(
                f"The job is on {where.server}, but {api.login.source} is for {api.login.server}. "
                "Switch back to that server."
            )
        return api

    @property
    def _own(self) -> JobCluster:
        return JobCluster(self._api, self._paths.id)

    def _own_cluster(self, here: JobLocation, progress: ProgressFn) -> tuple[Object, dict[str, str]]:
        if not (JobLocation.of(self._paths) and self._own.ray_job()):
            preflight.check_new(self._api, "rayjobs", self._request["own_cluster"])
            progress("describing its cluster")
            manifest = self._own.describe(self._paths, self._request)
            progress("")
            here.note(self._paths)
            self._own.create(self._paths, manifest, self._request)
        return await_ready(self._api, self._options, self._own.look, progress), {}

    def _named_cluster(self, progress: ProgressFn) -> tuple[Object, dict[str, str]]:
        """With the values of the Secrets, since its pods can't be given them without altering it."""
        api, request = self._api, self._request
        look = functools.partial(preflight.require_cluster, api, request["cluster"])
        preflight.check_as_asked(look(), request["_images"], self._options)
        secrets = {variable: api.secret(**at) for variable, at in request["secrets"].items()}
        return await_ready(api, self._options, look, progress), secrets

    def _cluster(self, where: JobLocation) -> Object | None:
        found = self._api.get("rayclusters", where.cluster) if where.cluster else None
        is_there = found and found["metadata"]["uid"] == where.uid and not dig(found, "spec.suspend")
        return found if is_there else None

    def _jobs(self, cluster: Object) -> RayJobs:
        self._connected = self._connected or RayJobs(reach(self._api, self._options, cluster))
        return self._connected

    def _holds_the_job(self, cluster: Object) -> bool:
        name = self._request["submission_id"]
        return diagnosis.state_of(cluster) == ClusterState.READY and bool(
            self._jobs(cluster).dashboard.job(name)
        )

    def _status_before_sent(self, where: JobLocation) -> Status:
        """Of another machine's job, which was adopted while it had no cluster."""
        if not (ray_job := self._own.ray_job()):
            return Status(finished=True, cancelled=True)
        if job_cluster.has_ended(ray_job):
            return self._status_without_cluster(where)
        if isinstance(found := self._own.look(), NotReadyReason):
            return Status(activity=found.text)
        if self._holds_the_job(found):
            self._jobs(found).adopt(self._paths, self._request)
            where.at(found).note(self._paths)
        return Status(activity="waiting for the machine that submitted it", awaits_submitter=True)

    def _status_without_cluster(self, where: JobLocation) -> Status:
        if saved := StagedJobs().status(self._paths, self._request):
            return saved
        if self._has_own_cluster:
            return self._own.fate(self._request)
        return Status(
            finished=True,
            error=f"the cluster {where.cluster} went down before the job's output had been fetched\n"
            "With --staging, the output outlives the cluster.",
        )
