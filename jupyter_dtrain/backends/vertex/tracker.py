"""One job on Vertex, as its follower sees it: created at most once, then watched."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from ...errors import DTrainError, Refused
from ...snapshot import State
from ..base import AttemptPaths, Status
from ..batch.attempt_notes import AttemptNotes
from . import errors
from .api import Api, ApiError, Resource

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
# In polls, so 2 minutes and 90 s by default.
_POLLS_TO_CONFIRM = 24  # a new job may not be listed at once
_POLLS_FOR_ERROR = 18  # the reason for a failure comes about a minute after it
_LOG_SECONDS = 60  # so that 60 waiting jobs fit in a project's quota


def state_of(job: Resource) -> State:
    return _STATES.get(job.get("state", ""), State.PENDING)


def moment(job: Resource, field: str) -> float | None:
    return datetime.fromisoformat(job[field]).timestamp() if field in job else None


def console_link(job: Resource, project: str) -> str:
    *_, region, _, number = job["name"].split("/")
    return f"https://console.cloud.google.com/agent-platform/locations/{region}/training/{number}?project={project}"


class Tracker:
    def __init__(self, api: Api, paths: AttemptPaths, poll: float) -> None:
        self._api, self._paths, self._poll = api, paths, poll
        # Its "name" once that is known, and the times of the "creates" that may have taken effect.
        self.memo = AttemptNotes(paths.private / "vertex.json")
        self._failed_at: float | None = None
        self._asked_at = time.monotonic()
        self._log_read_at, self._news = time.monotonic(), ""

    @property
    def name(self) -> str | None:
        name: str | None = self.memo.get("name")
        return name

    def create(self, job: Mapping[str, Any]) -> None:
        earlier = self.memo.get("creates", [])
        self.memo.remember(creates=[*earlier, time.time()])
        try:
            self.memo.remember(name=self._api.create_job(job)["name"])
        except ApiError as error:
            declined = error.code and error.code < 499 and error.code != 408  # those two mean "cut off"
            # The wait starts anew, since the call itself may have used it up.
            self.memo.remember(creates=earlier if declined else [*earlier, time.time()])
            if advice := errors.refusal(error.code, str(error), self._api.project, self._api.region):
                raise Refused(advice) from None
            raise

    def find(self) -> Resource | None:
        creates = self.memo.get("creates", [])
        is_new = bool(creates) and time.time() - creates[-1] < _POLLS_TO_CONFIRM * self._poll
        if creates and (not self.name or len(creates) > 1):
            self._settle_on_one(self._api.find_jobs(self._paths.id))
        if not self.name:
            if is_new:
                raise DTrainError("Vertex's reply was lost. Looking for the job before it is sent again")
            return None
        self._asked_at = time.monotonic()
        try:
            return self._api.get_job(self.name)
        except ApiError as error:
            # A proxy's 404 would fail a job that runs on, so the list has to agree.
            if error.code != 404 or is_new or self.name in self._listed():
                raise
            return {"name": self.name, "state": "JOB_STATE_FAILED", "deleted": True}

    def delete(self) -> None:
        """With any twin that a lost reply has left."""
        in_doubt = len(self.memo.get("creates", [])) > bool(self.name)
        for name in {*filter(None, [self.name]), *(self._listed() if in_doubt else ())}:
            self._api.delete_job(name)

    def status(self, job: Resource, agents_spoke: bool, agents_explained: bool) -> Status:
        state, link = state_of(job), console_link(job, self._api.project)
        if state == State.FAILED and not agents_explained:
            error = self._explain(job)
            return Status(
                finished=bool(error),
                error=error,
                link=link,
                activity="" if error else "asking Vertex why it failed",
            )
        if state == State.CANCELLED and self._timed_out(job):
            return Status(
                finished=True,
                link=link,
                error="Vertex stopped the job at its timeout\nGive it longer with --timeout.",
            )
        activity = "" if agents_spoke else _ACTIVITIES.get(job.get("state", ""), "")
        if activity and (news := self._latest_news(job)):
            activity += f": {news}"
        stopped = state == State.CANCELLED or job.get("state") == "JOB_STATE_CANCELLING"
        cancelled = stopped and not self._timed_out(job)
        return Status(finished=state.finished, activity=activity, cancelled=cancelled, link=link)

    def _listed(self) -> list[str]:
        return [job["name"] for job in self._api.find_jobs(self._paths.id)]

    def _settle_on_one(self, found: list[Resource]) -> None:
        """Should a create that seemed lost turn up after all, the job still runs only once."""
        if found and not self.name:
            self.memo.remember(name=min(found, key=lambda job: job["createTime"])["name"])
        for job in found:
            if job["name"] != self.name and not state_of(job).finished:
                self._api.cancel_job(job["name"])

    def _explain(self, job: Resource) -> str:
        if job.get("deleted"):
            return "the job was deleted on Vertex"
        self._failed_at = self._failed_at or time.monotonic()
        # By the time of asking, since the job's events may have taken long to fetch after that.
        patient = self._asked_at - self._failed_at < _POLLS_FOR_ERROR * self._poll
        message, log = job.get("error", {}).get("message", ""), []
        if patient and not message:
            return ""
        with contextlib.suppress(ApiError):  # such as the quota; the error is still told
            log = self._api.last_log_lines(job) if errors.needs_log(message) else []
        return errors.failure(message, log, self._api.project, self._api.region)

    def _timed_out(self, job: Resource) -> bool:
        limit = float(job.get("jobSpec", {}).get("scheduling", {}).get("timeout", "inf").removesuffix("s"))
        return (moment(job, "endTime") or time.time()) - (moment(job, "startTime") or math.inf) >= limit

    def _latest_news(self, job: Resource) -> str:
        if time.monotonic() - self._log_read_at >= _LOG_SECONDS:
            self._log_read_at = time.monotonic()
            with contextlib.suppress(ApiError, IndexError):
                self._news = self._api.last_log_lines(job, service_only=True)[-1][1].partition("\n")[0][:200]
        return self._news
