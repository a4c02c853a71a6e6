"""A job's life on a Ray cluster, given its dashboard. Each method does what `Backend`'s of that name must."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...errors import DTrainError, Refused
from ...runtime.cluster.ray.entrypoint import UNSAVED
from ...runtime.cluster.ray.stack_requests import mailbox
from ...runtime.protocol.events import EventWriter
from ...storage import StorageError
from .. import cluster
from ..base import AttemptPaths, ProgressFn, Request, Status
from . import external_jobs, upload
from .dashboard import Dashboard, DashboardError, Job
from .external_jobs import ENDED, STATES
from .spools import OnCluster, Staged

_SECONDS_TO_SWEEP = 120
_SECONDS_TO_START = 60  # for the dashboard of a new cluster
_NOT_READY = (429, 502, 503, 504)
# Ray's job monitor notices an end after up to three turns of a second. If the job was deleted meanwhile,
# the monitor records it again, as failed and with this entrypoint.
_SECONDS_TO_NOTICE_END = 5
_PLACEHOLDER_ENTRYPOINT = "Entrypoint not found."


class RayJobs:
    """`status` also reads, so that it never tells of more than has arrived. Keep one for a job's life."""

    def __init__(self, dashboard: Dashboard) -> None:
        self.dashboard = dashboard
        self._first_tried: dict[str, float] = {}
        self._depots: dict[str, OnCluster] = {}
        self._transcripts: dict[str, external_jobs.Transcript] = {}

    def submit(
        self, paths: AttemptPaths, request: Request, secrets: Mapping[str, str], progress: ProgressFn
    ) -> None:
        if not _offered(paths).exists():
            self._check_cluster(paths, request)
        luggage, staging = cluster.pack_luggage(paths), request["staging"]
        variables = cluster.agents_variables(paths, secrets, staging)
        staged = Staged(staging, paths.id) if staging else None
        order = {**request, "id": paths.id, "courier": staged and staged.depot.uri}
        try:
            job = upload.Upload(self.dashboard, paths, progress).job(order, luggage, variables)
            if staged:
                os.truncate(luggage, upload.size_without_data(luggage))
                staged.put(luggage)
            progress("")  # the last chance to cancel for free
            _offered(paths).touch()
            self.dashboard.submit(job)
        except (DashboardError, StorageError) as error:
            if error.permanent:
                raise Refused(str(error)) from None
            raise
        finally:
            luggage.unlink()

    def status(self, paths: AttemptPaths, request: Request) -> Status | None:
        if not _offered(paths).exists():
            return None
        if not (job := self._job(request)):
            return self._forgotten(paths, request) if cluster.OutputDownloader(paths).begun else None
        if request.get("foreign"):
            if paths.id not in self._transcripts:
                self._transcripts[paths.id] = external_jobs.Transcript(paths)
            status = self._transcripts[paths.id].catch_up(self.dashboard, job)
        else:
            status = self._follow(paths, request, job)
        return replace(status, link=self.dashboard.link(request["submission_id"]))

    def cancel(self, paths: AttemptPaths, request: Request, *, force: bool = False) -> None:
        """The steward asks the agents to stop, and it or Ray ends them when their time is up."""
        if not request.get("foreign") or self._job(request):
            self.dashboard.stop(request["submission_id"])

    def ask_for_stacks(self, paths: AttemptPaths, request: Request, name: str) -> None:
        if request.get("foreign"):
            raise Refused("This Ray job was not submitted by jupyter-dtrain, so it has no agent to ask.")
        self.dashboard.upload(mailbox(paths.id), name.encode())

    def delete(self, paths: AttemptPaths, request: Request) -> None:
        StagedJobs().delete(paths, request)
        name = request["submission_id"]
        if not (_offered(paths).exists() and self._job(request)):
            return
        job = self._await_end(name)
        if not request.get("foreign"):
            self.dashboard.submit(sweeper := upload.sweeper(self.dashboard, paths.id))
            swept = self._await_end(sweeper["submission_id"])
            self._delete_ended(sweeper["submission_id"], swept)
            if swept["status"] != "SUCCEEDED":
                raise DTrainError(
                    f"Its files could not be removed from the head. {external_jobs.why_failed(swept)}"
                )
        self._delete_ended(name, job)

    def discover(
        self, job_id: str | None, backend: str = "ray", base: Request | None = None
    ) -> list[dict[str, Any]]:
        """A job that others submitted gets a record of that `backend`, whose request starts from `base`."""
        found = []
        for job in self.dashboard.jobs():
            metadata = job.get("metadata") or {}
            if not job.get("submission_id") or upload.CHORE_KEY in metadata:
                continue  # the API can't read or stop a driver that connected by itself
            if job.get("entrypoint") == _PLACEHOLDER_ENTRYPOINT:
                continue
            record = _record_in(metadata) or external_jobs.record_of(job, backend, base or {})
            if job_id in (None, record["id"], record["name"]):
                state = STATES[job["status"]]
                started, ended = ((job.get(key) or 0) / 1000 or None for key in ("start_time", "end_time"))
                started = None if state == "pending" else started
                found.append({"record": record, "state": state, "started_at": started, "ended_at": ended})
        return found

    def adopt(self, paths: AttemptPaths, request: Request) -> None:
        paths.private.mkdir(parents=True, exist_ok=True)
        _offered(paths).touch()
        if request.get("foreign"):
            external_jobs.adopt(paths)
            return
        while (job := self.dashboard.job(request["submission_id"])) and job["status"] not in ENDED:
            if (depot := self._depot(paths, job)) and depot.fetch("000000.parcel"):
                break
            time.sleep(0.2)  # the steward is about to put the luggage there
        if not (job and (depot := self._depot(paths, job))):
            raise DTrainError(
                f"Job {paths.id} never started on {self.dashboard.url}, so nothing of it is there."
            )
        _unpack(depot, paths)

    def _check_cluster(self, paths: AttemptPaths, request: Request) -> None:
        """Refuses a wrong address or an old Ray. A head that is starting or restarting is tried again."""
        try:
            self.dashboard.supported_version()
        except DashboardError as error:
            waited = time.monotonic() - self._first_tried.setdefault(paths.id, time.monotonic())
            if paths.attempt:  # the address is known to be right
                may_pass = not error.permanent and waited < request["_patience"]
            else:
                may_pass = error.status in _NOT_READY and waited < _SECONDS_TO_START
            if may_pass:
                raise
            raise Refused(str(error)) from None

    def _job(self, request: Request) -> Job | None:
        """Never a later one that someone has given the same name."""
        job = self.dashboard.job(request["submission_id"])
        return job if job and request.get("_started") in (None, job["start_time"]) else None

    def _follow(self, paths: AttemptPaths, request: Request, job: Job) -> Status:
        mirror, ended = cluster.OutputDownloader(paths), job["status"] in ENDED
        try:
            complete = not (depot := self._depot(paths, job)) or mirror.catch_up(depot.fetch)
        except DashboardError:
            if not ended or any(node["node_id"] == job["driver_node_id"] for node in self.dashboard.nodes()):
                raise
            complete = not request["staging"] or mirror.catch_up(Staged(request["staging"], paths.id).fetch)
        status = mirror.status
        if status.finished and request["staging"] and not ended:
            return replace(status, finished=False, activity=f"saving to {request['staging']}")
        warn_if_unsaved(paths, job)
        if status.finished or not (ended and complete):
            return status if mirror.begun else Status(activity="waiting for Ray to start it")
        if job["status"] == "STOPPED":
            return Status(finished=True, cancelled=True)
        return Status(
            finished=True, error=external_jobs.why_failed(job), interrupted=_steward_was_lost(paths, job)
        )

    def _forgotten(self, paths: AttemptPaths, request: Request) -> Status:
        error = f"the cluster at {self.dashboard.url} no longer knows the job\nIts head may have restarted."
        return StagedJobs().status(paths, request) or Status(finished=True, error=error, interrupted=True)

    def _depot(self, paths: AttemptPaths, job: Job) -> OnCluster | None:
        if paths.id not in self._depots and job.get("driver_node_id"):
            self._depots[paths.id] = OnCluster(self.dashboard, job["driver_node_id"], paths.id)
        return self._depots.get(paths.id)

    def _await_end(self, name: str) -> Job:
        limit = time.monotonic() + _SECONDS_TO_SWEEP
        while (job := self.dashboard.job(name) or {"status": "SUCCEEDED"})["status"] not in ENDED:
            if time.monotonic() > limit:
                raise DTrainError(f"The Ray job {name} is still {job['status'].lower()}. Try again later.")
            time.sleep(0.1)
        return job

    def _delete_ended(self, name: str, job: Job) -> None:
        """Deletes a job that has ended, once Ray's monitor has had time to notice the end."""
        since_end = max(0, time.time() - (job.get("end_time") or 0) / 1000)  # the head's clock may be ahead
        time.sleep(max(0, _SECONDS_TO_NOTICE_END - since_end))
        self.dashboard.delete(name)


class StagedJobs:
    """The same for a job whose cluster is gone, from its --staging alone."""

    def status(self, paths: AttemptPaths, request: Request) -> Status | None:
        """None if all that is there has been read, and the job's end is not among it."""
        mirror = cluster.OutputDownloader(paths)
        complete = not request.get("staging") or mirror.catch_up(Staged(request["staging"], paths.id).fetch)
        return None if complete and not mirror.status.finished else mirror.status

    def holds(self, paths: AttemptPaths, request: Request) -> bool:
        """Whether the job got as far as being sent."""
        return bool(request.get("staging")) and Staged(request["staging"], paths.id).has_luggage()

    def adopt(self, paths: AttemptPaths, request: Request) -> None:
        _unpack(Staged(request["staging"], paths.id), paths)

    def delete(self, paths: AttemptPaths, request: Request) -> None:
        if request.get("staging"):
            Staged(request["staging"], paths.id).remove()


def _offered(paths: AttemptPaths) -> Path:
    """Without this file the cluster can't have the job, and need not be asked."""
    return paths.private / "offered"


def _steward_was_lost(paths: AttemptPaths, job: Job) -> bool:
    """It had begun, or else its node or supervisor went before it could."""
    return cluster.OutputDownloader(paths).begun or "SUPERVISOR_ACTOR_DIED" in (job.get("error_type") or "")


def _record_in(metadata: Mapping[str, str]) -> dict[str, Any] | None:
    with contextlib.suppress(KeyError, ValueError, TypeError):
        record = dict(json.loads(metadata[upload.RECORD_KEY]))
        return record if {"id", "name"} <= record.keys() else None
    return None


def _unpack(depot: OnCluster | Staged, paths: AttemptPaths) -> None:
    paths.private.mkdir(parents=True, exist_ok=True)
    depot.fetch_luggage(luggage := paths.private / "luggage")
    cluster.unpack_luggage(luggage, paths)
    luggage.unlink()


def warn_if_unsaved(paths: AttemptPaths, job: Job) -> None:
    """The steward's last line says why. The depot was complete by then, so it is in no parcel."""
    if job.get("driver_exit_code") == UNSAVED and not (paths.private / "unsaved").exists():
        warn(paths, job["message"].strip().splitlines()[-1])
        (paths.private / "unsaved").touch()


def warn(paths: AttemptPaths, text: str) -> None:
    """Puts a warning on the job's card."""
    # As a later incarnation, so that the stream is never one that a parcel has yet to bring.
    events = EventWriter(paths.out, 0, paths.attempt, first_incarnation=1)
    events.write("warning", text=text)
    events.close()
