"""Asks a job's follower for the stacks of its ranks, and waits for the answer."""

from __future__ import annotations

import time
from collections.abc import Callable

from ..errors import DTrainError, Refused
from ..snapshot import Snapshot, Stacks, State
from ..store import stack_requests
from .job_handle import JobHandle

_TIMEOUT = 60  # seconds; a follower gives up on a node sooner
_TIMEOUT_IF_PENDING = 2  # seconds; a pending job's follower may be busy with an upload


def take_stacks(handle: JobHandle, tick: Callable[[float], object] | None = None) -> Stacks:
    """Returns the current stacks, or the last ones of an ended job. `tick` gets the seconds waited."""
    snapshot = handle.snapshot(figures=False)
    timeout = _TIMEOUT_IF_PENDING if snapshot.state == State.PENDING else _TIMEOUT
    answer = None if snapshot.state.finished else _ask(handle, timeout, tick)
    later = handle.snapshot(figures=False)
    if later.state == State.PENDING:
        raise _still_pending(later, answer)
    if answer:
        return answer
    if not later.state.finished:
        activity = later.activity or "it is running"
        raise DTrainError(f"Job {handle.id} gave no stacks within {timeout} s ({activity}). Try again.")
    if kept := later.stacks or stack_requests.last_answer(handle.folder):
        return kept
    raise Refused(f"Job {handle.id} has ended ({later.state}), and no stacks were taken while it ran.")


def _ask(handle: JobHandle, timeout: float, tick: Callable[[float], object] | None) -> Stacks | None:
    start = time.monotonic()
    try:
        request = stack_requests.create(handle.folder)
    except OSError as error:
        raise DTrainError(f"Job {handle.id} can't be asked for its stacks: {error}.") from None
    try:
        while request.exists():
            if handle.finished or (waited := time.monotonic() - start) > timeout:
                return None
            if tick:
                tick(waited)
            time.sleep(0.05)
    finally:
        request.unlink(missing_ok=True)
    return stack_requests.last_answer(handle.folder)


def _still_pending(job: Snapshot, answer: Stacks | None) -> Refused:
    activity = f" ({job.activity})" if job.activity else ""
    ranks = [f"  {group.who}: {group.where}" for group in answer.groups] if answer else []
    return Refused("\n".join([f"Job {job.id} is pending{activity}, so no rank has a stack yet.", *ranks]))
