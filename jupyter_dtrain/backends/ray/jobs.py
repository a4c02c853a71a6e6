"""Submits, follows and deletes jobs through a Ray dashboard."""

from __future__ import annotations

import contextlib
import json
import math
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ...errors import DTrainError, Refused
from ...runtime.cluster.ray.controller import NO_CHECKPOINT, UNSAVED
from ...runtime.output.store import PathStore
from ...storage import StorageError
from ...wording import last_line
from .. import cluster, commands
from ..base import AttemptPaths, ProgressFn, Request, Status
from ..downloader import add_warning
from ..staging import checkpoint_references
from . import external_jobs, upload
from .dashboard import Dashboard, DashboardError, Job
from .external_jobs import ENDED, STATES
from .head_store import RayHeadStore
from .request import PREFIX

_SECONDS_TO_END = 120
_SECONDS_TO_START = 60  # how long a new cluster's dashboard, or a job's controller, may take to start
_NOT_READY = (429, 502, 503, 504)
# Ray's job monitor takes up to three one-second polls to notice an end. If the job was deleted meanwhile,
# the monitor records it again, as failed and with this entrypoint.
_SECONDS_TO_NOTICE_END = 5
_PLACEHOLDER_ENTRYPOINT = "Entrypoint not found."


class RayAttempt(cluster.ClusterAttempt):
    """Runs an attempt as a Ray job. `status` also downloads, so it never reports more than has arrived."""

    def __init__(self, paths: AttemptPaths, request: Request, dashboard: Dashboard) -> None:
        super().__init__(paths, request)
        self.dashboard = dashboard
        self._first_tried = math.inf
        self._head_lost_files = PathStore(paths.out / "head-lost-files")  # later attempts then send theirs
        self._converter: external_jobs.LogConverter | None = None

    def submit(self, secrets: Mapping[str, str], progress: ProgressFn) -> None:
        if not self._offered.exists():
            self._check_cluster()
        try:
            references = self._references()
            self._send(secrets, progress, references)
            if references and not self.staging and self._withdraw_if_checkpoint_is_gone():
                self._send(secrets, progress, {})
        except (DashboardError, StorageError) as error:
            if error.permanent:
                raise Refused(str(error)) from None
            raise

    def status(self) -> Status | None:
        if not self._offered.exists():
            return None
        if not (job := self._job()):
            return self._status_of_unknown()
        if self.request.get("foreign"):
            self._converter = self._converter or external_jobs.LogConverter(self.paths)
            status = self._converter.catch_up(self.dashboard, job)
        else:
            status = self._follow(job)
        return replace(status, link=self.dashboard.link(self.request["submission_id"]))

    def cancel(self, force: bool) -> None:
        """Asks the job to stop. Ignores `force`: the controller or Ray kills it after the grace period."""
        if not self.request.get("foreign"):
            commands.request_stop(RayHeadStore(self.dashboard, self.paths.id))
        elif self._job():
            self.dashboard.stop(self.request["submission_id"])

    def ask_for_stacks(self, name: str) -> None:
        if self.request.get("foreign"):
            raise Refused("This Ray job was not submitted by jupyter-dtrain, so it has no agent to ask.")
        commands.request_stacks(RayHeadStore(self.dashboard, self.paths.id), self.paths, name)

    def delete(self) -> None:
        super().delete()
        name = self.request["submission_id"]
        if not (self._offered.exists() and self._job()):
            return
        job = self._await_end(name)
        if not self.request.get("foreign"):
            self.dashboard.submit(cleanup := upload.cleanup_job(self.dashboard, self.paths.id))
            cleaned = self._await_end(cleanup["submission_id"])
            self._delete_ended(cleanup["submission_id"], cleaned)
            if cleaned["status"] != "SUCCEEDED":
                raise DTrainError(
                    f"Its files could not be removed from the head. {external_jobs.why_failed(cleaned)}"
                )
        self._delete_ended(name, job)

    def adopt(self) -> None:
        self.paths.private.mkdir(parents=True, exist_ok=True)
        self._offered.touch()
        if self.request.get("foreign"):
            external_jobs.adopt(self.paths)
            return
        job = self._await_controller(math.inf)
        if not (job and (store := self._store(job))):
            raise DTrainError(
                f"Job {self.paths.id} never started on {self.dashboard.url}, so nothing of it is there."
            )
        cluster.fetch_job(store, self.paths)

    def _references(self) -> dict[str, str]:
        """Returns the checkpoint files that the controller can take from --staging, or else from the head."""
        is_private = "folder" in self.request  # a private cluster runs on this machine
        if is_private or self._head_lost_files.exists() or not (wanted := checkpoint_references(self.paths)):
            return {}
        if self.staging:
            return self.staging.reference_checkpoint(self.paths)
        owners = {key.split("/")[1] for key in wanted.values()}
        return wanted if all(self.dashboard.job(PREFIX + owner) for owner in owners) else {}

    def _send(self, secrets: Mapping[str, str], progress: ProgressFn, references: Mapping[str, str]) -> None:
        archive, staging = cluster.pack_archive(self.paths, references), self.staging
        try:
            if staging:  # for a machine that adopts the job once the cluster is gone
                staging.put(self.paths, [], progress)
            job = upload.Upload(self.dashboard, self.paths, progress).job(
                cluster.controller_request(self.paths, self.request, staging, references),
                archive,
                cluster.agents_variables(self.paths, secrets, self.request["staging"]),
            )
            progress("")  # the last chance to cancel before the job is submitted
            self._offered.touch()
            self.dashboard.submit(job)
        finally:
            archive.unlink()

    def _withdraw_if_checkpoint_is_gone(self) -> bool:
        """Deletes the Ray job if its controller found no checkpoint, as when the earlier job is deleted."""
        job = self._await_controller(_SECONDS_TO_START)
        if not job or job.get("driver_exit_code") != NO_CHECKPOINT:
            return False
        self._delete_ended(self.request["submission_id"], job)
        return True

    def _await_controller(self, seconds: float) -> Job | None:
        """Returns the job once its controller has written a status, or it has ended, or time is up."""
        deadline = time.monotonic() + seconds
        while (job := self._job()) and job["status"] not in ENDED and time.monotonic() < deadline:
            if (store := self._store(job)) and cluster.has_begun(store):
                break
            time.sleep(0.2)
        return job

    def _check_cluster(self) -> None:
        """Refuses a wrong address or an old Ray. A head that is starting or restarting is tried again."""
        try:
            self.dashboard.supported_version()
        except DashboardError as error:
            self._first_tried = min(self._first_tried, time.monotonic())
            waited = time.monotonic() - self._first_tried
            if self.paths.attempt:  # the address is known to be right
                is_transient = not error.permanent and waited < self.request["_patience"]
            else:
                is_transient = error.status in _NOT_READY and waited < _SECONDS_TO_START
            if is_transient:
                raise
            raise Refused(str(error)) from None

    def _job(self) -> Job | None:
        """Returns the Ray job, but never a later one that someone has given the same name."""
        job = self.dashboard.job(self.request["submission_id"])
        return job if job and self.request.get("_started") in (None, job["start_time"]) else None

    def _follow(self, job: Job) -> Status:
        output, ended = self.output, job["status"] in ENDED
        store = self._store(job)
        try:
            complete = not store or output.update(store, controller_is_gone=ended)
        except DashboardError:
            if not ended or any(node["node_id"] == job["driver_node_id"] for node in self.dashboard.nodes()):
                raise
            complete = not output.status_from_staging()
        status = output.status
        if status.finished and self.request["staging"] and not ended:
            return replace(status, finished=False, activity=f"saving to {self.request['staging']}")
        warn_if_unsaved(self.paths, job)
        if status.finished or not (ended and complete):
            return status if output.begun else Status(activity="waiting for Ray to start it")
        if job["status"] == "STOPPED":
            return Status(finished=True, cancelled=True)
        if job.get("driver_exit_code") == NO_CHECKPOINT:  # later than `submit` waited
            self._head_lost_files.write(b"")
            return Status(finished=True, error=external_jobs.why_failed(job), interrupted=True)
        # The controller was lost, or else its node or supervisor was before it could begin.
        was_lost = output.begun or "SUPERVISOR_ACTOR_DIED" in (job.get("error_type") or "")
        return Status(finished=True, error=external_jobs.why_failed(job), interrupted=was_lost)

    def _status_of_unknown(self) -> Status | None:
        """Returns the status of a job that the cluster has forgotten, or None if the job never got there."""
        if (staged := self.output.status_from_staging()) or not self.output.begun:
            return staged
        error = f"the cluster at {self.dashboard.url} no longer knows the job\nIts head may have restarted."
        return Status(finished=True, error=error, interrupted=True)

    def _store(self, job: Job) -> RayHeadStore | None:
        """Returns the job's store, or None until Ray has chosen the controller's node."""
        node = job.get("driver_node_id")
        return RayHeadStore(self.dashboard, self.paths.id, node) if node else None

    def _await_end(self, name: str) -> Job:
        limit = time.monotonic() + _SECONDS_TO_END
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


def discover(
    dashboard: Dashboard, job_id: str | None, backend: str = "ray", base: Request | None = None
) -> list[dict[str, Any]]:
    """Lists the cluster's jobs. An external job gets a record for `backend`, with `base` in its request."""
    found = []
    for job in dashboard.jobs():
        metadata = job.get("metadata") or {}
        if not job.get("submission_id") or upload.CLEANUP_KEY in metadata:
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


def _record_in(metadata: Mapping[str, str]) -> dict[str, Any] | None:
    with contextlib.suppress(KeyError, ValueError, TypeError):
        record = dict(json.loads(metadata[upload.RECORD_KEY]))
        return record if {"id", "name"} <= record.keys() else None
    return None


def warn_if_unsaved(paths: AttemptPaths, job: Job) -> None:
    """Warns if the copy to --staging failed. The store was complete by then, so only Ray's log says why."""
    if job.get("driver_exit_code") == UNSAVED and not (paths.private / "unsaved").exists():
        add_warning(paths, last_line(job["message"]))
        (paths.private / "unsaved").touch()
