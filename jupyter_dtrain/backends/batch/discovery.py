"""Lists the jobs that any machine has submitted, by joining the platform's list with records in staging."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ... import storage
from ..base import RECORD, bare_record
from ..staging import Staging
from .client import BatchClient, PlatformJob

UNREADABLE = "_unreadable"  # in a discovered job's request: why its record can't be read


def discover(client: BatchClient, backend: str, attempt_id: str | None) -> list[dict[str, Any]]:
    def describe(job: PlatformJob) -> dict[str, Any]:
        record, notes = _staged_record(job, backend), {**job.notes, client.name_note: job.name}
        # What another machine wrote must not choose which server, credentials or store are used here.
        record["request"] |= {**client.connection_keys(), "_staging": job.staging, "_notes": notes}
        return {"record": record, "state": job.state, "started_at": job.started_at, "ended_at": job.ended_at}

    jobs = [job for job in client.list_jobs(attempt_id) if job.attempt_id and job.staging]
    _remove_leftover_secrets(jobs)
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(describe, jobs))


def _staged_record(job: PlatformJob, backend: str) -> dict[str, Any]:
    """Returns the job's record. An unreadable record gets a stub, since the job may be costing money."""
    file = Staging(job.staging, job.attempt_id).job / RECORD
    try:
        record: dict[str, Any] = json.loads(file.read())
        if record["id"] == job.attempt_id and isinstance(record["request"], dict):
            return record
        why = "It is another job's."
    except storage.StorageError as error:
        why = str(error)
    except (FileNotFoundError, KeyError, TypeError, ValueError):
        why = "It is missing or damaged."
    why = f"Its record, {file}, can't be read. {why}"
    name = job.display_name or job.attempt_id
    record = bare_record(job.attempt_id, name, job.created_at or 0, backend, {UNREADABLE: why})
    return record | {"shape": "staging unreadable", "warnings": [why]}


def _remove_leftover_secrets(jobs: Sequence[PlatformJob]) -> None:
    """Removes finished jobs' secrets where permitted, since no node or follower may be left to do so."""
    running = {job.attempt_id for job in jobs if not job.state.finished}
    for root in {job.staging for job in jobs}:
        ended = {job.attempt_id for job in jobs if job.staging == root} - running
        with contextlib.suppress(storage.StorageError):
            for attempt_id in Staging.jobs_with_secrets(root) & ended:
                Staging(root, attempt_id).secrets.remove()
