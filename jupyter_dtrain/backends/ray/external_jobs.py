"""Shows each Ray job that was submitted without jupyter-dtrain as a job of one rank."""

from __future__ import annotations

import hashlib
import time
from typing import Any

from ...runtime.protocol.events import EventReader, EventWriter
from ...runtime.protocol.launch import Launch, Node
from ..base import AttemptPaths, Request, Status, bare_record
from .dashboard import Dashboard, Job

ENDED = {"SUCCEEDED": "succeeded", "FAILED": "failed", "STOPPED": "cancelled"}
STATES = {"PENDING": "pending", "RUNNING": "running", **ENDED}


def record_of(job: Job, backend: str, base: Request) -> dict[str, Any]:
    """Builds a record for an external job. The id includes the start time, since names can be reused."""
    name = job["submission_id"]
    request = {"submission_id": name, "foreign": True, "staging": None, "_started": job["start_time"]}
    job_id = "r" + hashlib.sha256(f"{name} {job['start_time']}".encode()).hexdigest()[:7]
    record = bare_record(job_id, name, (job["start_time"] or 0) / 1000, backend, {**base, **request})
    return record | {"framework": "ray", "shape": "a Ray job"}


def adopt(paths: AttemptPaths) -> None:
    paths.bundle.mkdir(parents=True, exist_ok=True)
    paths.launch.write_text(Launch(paths.id, "ray", (Node(),), attached=True).to_json())


def why_failed(job: Job) -> str:
    """Returns Ray's account of a failure. After a failed setup, the cause is its last ERROR line."""
    lines = [
        line.strip() for line in (job.get("message") or "no reason").strip().splitlines() if line.strip()
    ]
    if (code := job.get("driver_exit_code")) is not None:
        return f"Ray's job ended with code {code}\n" + "\n".join(lines[1:][-10:])
    errors = [line for line in lines if line.startswith("ERROR: ")]
    return f"Ray's job failed: {(errors or lines[:1])[-1]}\n" + "\n".join(lines[1:][-10:])


class LogConverter:
    """Turns a job's log and state into the events that an agent would have written."""

    def __init__(self, paths: AttemptPaths) -> None:
        events = list(EventReader(paths.out).read())
        self._shown = sum(len(each["text"]) for each in events if each["kind"] == "log")
        self._states = {each["state"] for each in events if "state" in each}
        self._events = EventWriter(paths.out, 0)
        self._events.close()

    def catch_up(self, dashboard: Dashboard, job: Job) -> Status:
        if job["status"] == "PENDING":
            return Status(activity="waiting for Ray to start it")
        now = (job.get("end_time") or 1000 * time.time()) / 1000
        self._note("node", "up", time=job["start_time"] / 1000)
        self._note("rank", "running", time=job["start_time"] / 1000, rank=0)
        log = dashboard.job_log(job["submission_id"])  # the API takes no offset
        if new_text := log[self._shown :]:
            self._events.write("log", time=now, rank=0, text=new_text)
            self._shown = len(log)
        if job["status"] not in ENDED:
            return Status()
        state = job["status"].lower()
        self._note("rank", state, time=now, rank=0)
        if state == "failed" and "ended" not in self._states:
            summary, _, details = why_failed(job).partition("\n")
            self._events.write("failure", time=now, rank=0, summary=summary, traceback=details)
        self._note("node", "ended", time=now, succeeded=state == "succeeded")
        return Status(finished=True, cancelled=state == "stopped")

    def _note(self, kind: str, state: str, **fields: Any) -> None:
        if state not in self._states:
            self._events.write(kind, state=state, **fields)
            self._states.add(state)
