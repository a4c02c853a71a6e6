"""Lists jobs that other machines submitted, and adopts one into this store when the user names it."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ..context import Origin
from ..errors import WaitTimeout
from ..snapshot import Attempt, Blocker, Snapshot, State
from ..spec.job import MOST_RETRIES
from ..store.attempts import AttemptFolder, link_bundle, split_id
from ..store.job_folder import JobFolder
from ..store.record import Record
from ..store.store import JobStore, is_id
from . import backend_calls
from .backend_config import BackendConfig
from .job_handle import JobHandle

_UNSEEN = "it was not seen from this machine"


class _Listed(NamedTuple):
    """Describes one attempt of a job, as the backend lists it."""

    record: Record  # the job's record, but with the attempt's request
    attempt: int
    state: State
    started_at: float | None
    ended_at: float | None

    def earlier(self) -> tuple[Attempt, ...]:
        return (Attempt(self.started_at or self.record.submitted_at, _UNSEEN),) * self.attempt


def snapshots(store: JobStore, config: BackendConfig) -> list[Snapshot]:
    """Returns a snapshot of each job that the store lacks, with only what the backend's list tells."""
    return [
        dataclasses.replace(
            first.record.first_snapshot(),
            state=State.RUNNING if last.attempt and last.state == State.PENDING else last.state,
            as_of=time.time(),
            started_at=first.started_at,
            ended_at=last.ended_at,
            attempts=last.earlier(),
        )
        for first, last in _discover(store, config, None)
    ]


def adopt(store: JobStore, config: BackendConfig, reference: str | None) -> JobHandle | None:
    """Adopts the newest job that matches `reference`, or the newest of all, and waits for its state."""
    matching = [
        (first, last)
        for first, last in _discover(store, config, reference if is_id(reference or "") else None)
        if reference in (None, first.record.name) or (reference and first.record.id.startswith(reference))
    ]
    if not matching:
        return None
    first, last = max(matching, key=lambda pair: pair[0].record.submitted_at)
    with store.draft(first.record.id) as draft:
        _fetch(config, first, draft)
        handle = JobHandle(store, store.publish(draft))
    while not _has_caught_up(handle, last):
        with contextlib.suppress(WaitTimeout):
            handle.await_end(timeout=0.3)
    return handle


def _fetch(config: BackendConfig, first: _Listed, draft: JobFolder) -> None:
    """Fetches the earliest attempt that the backend still has. The follower finds the later ones."""
    attempt, request = AttemptFolder(draft, first.attempt), first.record.request
    attempt.path.mkdir(parents=True, exist_ok=True)
    backend_calls.call(config.backend_class, config.options, "adopt", attempt.paths, request)
    draft.create(first.record, attempt.launch)
    if attempt.number:
        attempt.create(request, attempt.launch, first.earlier())
        link_bundle(attempt.paths.bundle, draft.paths.bundle)
    attempt.sent.touch()


def _has_caught_up(handle: JobHandle, last: _Listed) -> bool:
    """Returns whether the follower has caught up with the job, or has reported why it can't."""
    if handle.finished:
        return True
    snapshot = handle.folder.snapshot(figures=False)
    if handle.folder.has_state and len(snapshot.attempts) >= last.attempt and not last.state.finished:
        return True
    return snapshot.blocker in (Blocker.LOST_CONTACT, Blocker.AWAITING_SUBMITTER)


def _discover(store: JobStore, config: BackendConfig, job_id: str | None) -> list[tuple[_Listed, _Listed]]:
    """Returns the first and the last attempt of each job that the store lacks."""
    found = list(_attempts(config, job_id))
    if job_id and (not found or found[0].record.retries):  # later attempts have ids of their own
        found += _attempts(config, None)
    known, by_job = set(store.ids()), defaultdict[str, list[_Listed]](list)
    for each in sorted(found, key=lambda each: each.attempt):
        by_job[each.record.id].append(each)
    return [(attempts[0], attempts[-1]) for name, attempts in by_job.items() if name not in known]


def _attempts(config: BackendConfig, job_id: str | None) -> Iterator[_Listed]:
    for found in backend_calls.call(config.backend_class, config.options, "discover", job_id) or ():
        with contextlib.suppress(TypeError, KeyError, ValueError):  # skips a record in a newer format
            record = Record.from_json(found["record"])
            name, attempt = split_id(record.id)
            if is_id(name) and attempt <= MOST_RETRIES:
                # Nothing that another machine wrote may choose what is run here.
                record = dataclasses.replace(
                    record,
                    id=name,
                    python=sys.executable,
                    backend_class=config.backend_class,
                    options=config.options,
                    origin=Origin(""),
                    owned=False,
                    round_trip=False,
                    adopted=True,
                )
                yield _Listed(record, attempt, State(found["state"]), found["started_at"], found["ended_at"])
