"""Finds or creates a job's cluster, and then hands the job to the Ray backend's code."""

from __future__ import annotations

import functools
import json
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from ...errors import DTrainError, Refused
from ...runtime.system.files import write_atomically
from ..base import AttemptPaths, ProgressFn, Request, Status
from ..cluster import ClusterAttempt, fetch_staged_job, is_staged
from ..ray import jobs
from ..ray.dashboard import DashboardError
from . import diagnosis, job_cluster, preflight
from .api import Api, Denied, Object, Unreachable, dig
from .dashboard import await_dashboard, find_dashboard
from .diagnosis import NotReadyReason, await_ready
from .job_cluster import RayJobCluster
from .manifests import MADE_BY
from .options import CodeFlareOptions

_FILE = "kubernetes.json"


@dataclass(frozen=True)
class JobLocation:
    """Records where a job is. It is saved before each step that creates something, in case of a crash."""

    server: str
    namespace: str
    cluster: str = ""  # the cluster's name, set once the job may have been sent there
    uid: str = ""  # the cluster's uid, since a name can be reused
    adopted: bool = False  # another machine sends the job and releases its cluster
    released: bool = False

    @classmethod
    def load(cls, paths: AttemptPaths) -> JobLocation | None:
        """Returns the saved location, or None if nothing has been created or sent."""
        path = paths.private / _FILE
        return cls(**json.loads(path.read_bytes())) if path.exists() else None

    def at(self, cluster: Object) -> JobLocation:
        return replace(self, cluster=cluster["metadata"]["name"], uid=cluster["metadata"]["uid"])

    def save(self, paths: AttemptPaths, **changes: Any) -> None:
        paths.private.mkdir(parents=True, exist_ok=True)
        write_atomically(paths.private / _FILE, json.dumps(vars(self) | changes))


class CodeFlareAttempt(ClusterAttempt):
    def __init__(self, paths: AttemptPaths, request: Request, options: CodeFlareOptions) -> None:
        super().__init__(paths, request)
        self._options = options
        self._has_own_cluster = "own_cluster" in request
        self._connected: jobs.RayAttempt | None = None

    def submit(self, secrets: Mapping[str, str], progress: ProgressFn) -> None:
        try:
            api = self._api
            here = JobLocation(api.login.server, api.namespace)
            if self._has_own_cluster:
                cluster = self._start_own_cluster(here, progress)
            else:
                cluster, referenced = self._use_named_cluster(progress)
                secrets = {**secrets, **referenced}
            dashboard = await_dashboard(api, self._options, cluster, progress, self.paths.attempt > 0)
        except (Unreachable, Denied) as error:
            # A token can expire in a queue. If something may have been created, the submit is tried again.
            if (isinstance(error, Unreachable) or error.code == 401) and JobLocation.load(self.paths):
                raise Unreachable(str(error)) from None
            raise Refused(str(error)) from None
        here.at(cluster).save(self.paths)
        self._connected = jobs.RayAttempt(self.paths, self.request, dashboard)
        self._connected.submit(secrets, progress)

    def status(self) -> Status | None:
        if not (location := JobLocation.load(self.paths)):
            return None
        if not location.cluster:
            return self._status_before_sent(location) if location.adopted else None
        if not (cluster := self._cluster(location)):
            return self._status_without_cluster(location)
        try:
            return self._on_ray(cluster).status()
        except DashboardError:
            self._connected = None  # the dashboard's address or token may have changed
            raise

    def cancel(self, force: bool) -> None:
        if not (location := JobLocation.load(self.paths)):
            return
        if cluster := self._cluster(location):
            self._on_ray(cluster).cancel(force)
        elif self._has_own_cluster and not location.cluster:
            self._job_cluster.remove()

    def ask_for_stacks(self, name: str) -> None:
        if (location := JobLocation.load(self.paths)) and (cluster := self._cluster(location)):
            self._on_ray(cluster).ask_for_stacks(name)

    def release(self) -> None:
        location = JobLocation.load(self.paths)
        if self._has_own_cluster and location and not (location.adopted or location.released):
            if location.cluster:  # so that another machine that is attached also sees the end
                time.sleep(2 * self._options.poll)
            self._job_cluster.remove()
            location.save(self.paths, released=True)

    def delete(self) -> None:
        if not (location := JobLocation.load(self.paths)):
            return
        if not self._has_own_cluster and (cluster := self._cluster(location)):
            self._on_ray(cluster).delete()
            return
        if self._has_own_cluster and not location.released:
            self._job_cluster.remove()
        super().delete()

    def adopt(self) -> None:
        api, paths, request = self._api, self.paths, self.request
        here = JobLocation(api.login.server, api.namespace, adopted=True)
        ray_job = self._job_cluster.ray_job() if self._has_own_cluster else None
        name = dig(ray_job, "status.rayClusterName") or request.get("cluster")
        if (cluster := name and api.get("rayclusters", name)) and self._has_job(cluster):
            self._on_ray(cluster).adopt()
            here = here.at(cluster)
        elif not (stored := job_cluster.stored_job(ray_job)):
            raise DTrainError(f"Job {paths.id} is no longer in the namespace {api.namespace}.")
        elif ray_job and job_cluster.has_ended(ray_job) and self.staging and is_staged(self.staging):
            fetch_staged_job(self.staging, paths)
        else:
            paths.bundle.mkdir(parents=True, exist_ok=True)
            paths.launch.write_text(stored["launch"])
        here.save(paths)

    @functools.cached_property
    def _api(self) -> Api:
        location = JobLocation.load(self.paths)
        api = Api(self._options, location.namespace if location else None)
        if location and location.server != api.login.server:  # the job would wrongly seem to be gone
            raise DTrainError(
                f"The job is on {location.server}, but {api.login.source} is for {api.login.server}. "
                "Switch back to that server."
            )
        return api

    @property
    def _job_cluster(self) -> RayJobCluster:
        return RayJobCluster(self._api, self.paths.id)

    def _start_own_cluster(self, here: JobLocation, progress: ProgressFn) -> Object:
        if not (JobLocation.load(self.paths) and self._job_cluster.ray_job()):
            preflight.check_new(self._api, "rayjobs", self.request["own_cluster"])
            progress("describing its cluster")
            manifest = self._job_cluster.manifest(self.paths, self.request)
            progress("")
            here.save(self.paths)
            self._job_cluster.create(self.paths, manifest, self.request)
        return await_ready(self._api, self._options, self._job_cluster.fetch, progress)

    def _use_named_cluster(self, progress: ProgressFn) -> tuple[Object, dict[str, str]]:
        """Returns the cluster, and the values of the job's Secrets, which its running pods can't mount."""
        api, request = self._api, self.request
        fetch = functools.partial(preflight.require_cluster, api, request["cluster"])
        preflight.check_as_asked(fetch(), request["_images"], self._options)
        secrets = {variable: api.secret(**at) for variable, at in request["secrets"].items()}
        return await_ready(api, self._options, fetch, progress), secrets

    def _cluster(self, location: JobLocation) -> Object | None:
        """Returns the RayCluster that the job was sent to, or None if that is gone or suspended."""
        found = self._api.get("rayclusters", location.cluster) if location.cluster else None
        is_there = found and found["metadata"]["uid"] == location.uid and not dig(found, "spec.suspend")
        return found if is_there else None

    def _on_ray(self, cluster: Object) -> jobs.RayAttempt:
        if not self._connected:
            dashboard = find_dashboard(self._api, self._options, cluster)
            self._connected = jobs.RayAttempt(self.paths, self.request, dashboard)
        return self._connected

    def _has_job(self, cluster: Object) -> bool:
        name = self.request["submission_id"]
        return diagnosis.is_ready(cluster) and bool(self._on_ray(cluster).dashboard.job(name))

    def _status_before_sent(self, location: JobLocation) -> Status:
        """Returns the status of another machine's job, which was adopted before it had a cluster."""
        if not (ray_job := self._job_cluster.ray_job()):
            return Status(finished=True, cancelled=True)
        if job_cluster.has_ended(ray_job):
            return self._status_without_cluster(location)
        if isinstance(found := self._job_cluster.fetch(), NotReadyReason):
            return Status(activity=found.text)
        if self._has_job(found):
            self._on_ray(found).adopt()
            location.at(found).save(self.paths)
        return Status(activity="waiting for the machine that submitted it", awaits_submitter=True)

    def _status_without_cluster(self, location: JobLocation) -> Status:
        if saved := self.output.status_from_staging():
            return saved
        if self._has_own_cluster:
            return self._job_cluster.final_status(self.request)
        return Status(
            finished=True,
            error=f"the cluster {location.cluster} went down before the job's output had been fetched\n"
            "With --staging, the output outlives the cluster.",
        )


def discover(api: Api, options: CodeFlareOptions, job_id: str | None) -> list[dict[str, Any]]:
    """Lists the namespace's jobs: those on its clusters, and those whose RayJob has no cluster now."""
    failures: list[DTrainError] = []

    def ask(cluster: Object) -> list[dict[str, Any]]:
        name = cluster["metadata"]["name"]
        found = jobs.discover(find_dashboard(api, options, cluster), job_id, "codeflare", {"cluster": name})
        is_job_cluster = (dig(cluster, "metadata.labels") or {}).get(MADE_BY) == "job"
        for each in () if is_job_cluster else found:  # the backend `ray` may have sent the job
            each["record"]["request"] = {**each["record"].get("request", {}), "cluster": name}
        return [each for each in found if not (is_job_cluster and _is_entrypoint(each["record"], cluster))]

    def ask_if_allowed(cluster: Object) -> list[dict[str, Any]]:
        try:
            return ask(cluster)
        except DTrainError as error:  # the user may not have access to every cluster
            failures.append(error)
            return []

    if options.cluster:
        return ask(preflight.require_cluster(api, options.cluster))
    if options.dashboard:
        raise Refused("--dashboard is for one cluster. Add --cluster NAME.")
    ready = [each for each in preflight.all_clusters(api) if diagnosis.is_ready(each)]
    with ThreadPoolExecutor(8) as pool:
        running = [each for found in pool.map(ask_if_allowed, ready) for each in found]
    others = [
        job_cluster.listing_of(job) for job in api.visible("rayjobs", MADE_BY) if job_cluster.stored_job(job)
    ]
    by_id = {each["record"]["id"]: each for each in others if job_id in (None, each["record"]["id"])}
    if failures and len(failures) == len(ready) and not by_id:  # an empty list would mean "no jobs"
        raise failures[0]
    return list((by_id | {each["record"]["id"]: each for each in running}).values())


def _is_entrypoint(record: dict[str, Any], cluster: Object) -> bool:
    """Tells whether the Ray job is a RayJob's own entrypoint, which KubeRay names after the RayJob."""
    owners = dig(cluster, "metadata.ownerReferences") or ()
    return any(record["request"].get("submission_id", "").startswith(f"{each['name']}-") for each in owners)
