"""How anyone gets a job's stacks from its follower: a request file, which goes once the answer is written."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import DTrainError, Refused
from ..runtime.system.files import write_atomically
from ..snapshot import Snapshot, Stacks, State
from ..typed_json import read_as
from .job_folder import JobFolder

if TYPE_CHECKING:
    from ..client.job_handle import JobHandle

_REQUESTS, _ANSWER = "stacks-wanted", "stacks.json"
_PATIENCE = 60  # seconds; a follower gives up on a node sooner
_PATIENCE_IF_PENDING = 2  # its follower may be busy with an upload


def take_stacks(handle: JobHandle, tick: Callable[[float], object] | None = None) -> Stacks:
    """Those of now or, if the job has ended, the last. `tick` hears how long it has waited."""
    snapshot = handle.snapshot(figures=False)
    patience = _PATIENCE_IF_PENDING if snapshot.state == State.PENDING else _PATIENCE
    answer = None if snapshot.state.finished else _ask(handle, patience, tick)
    later = handle.snapshot(figures=False)
    if later.state == State.PENDING:
        raise _still_pending(later, answer)
    if answer:
        return answer
    if not later.state.finished:
        activity = later.activity or "it is running"
        raise DTrainError(f"Job {handle.id} gave no stacks within {patience} s ({activity}). Try again.")
    if kept := later.stacks or _last_answer(handle.folder):
        return kept
    raise Refused(f"Job {handle.id} has ended ({later.state}), and no stacks were taken while it ran.")


def _ask(handle: JobHandle, patience: float, tick: Callable[[float], object] | None) -> Stacks | None:
    request, start = handle.folder.path / _REQUESTS / os.urandom(8).hex(), time.monotonic()
    try:
        request.parent.mkdir(mode=0o700, exist_ok=True)
        request.touch()
    except OSError as error:
        raise DTrainError(f"Job {handle.id} can't be asked for its stacks: {error}.") from None
    try:
        while request.exists():
            if handle.finished or (waited := time.monotonic() - start) > patience:
                return None
            if tick:
                tick(waited)
            time.sleep(0.05)
    finally:
        request.unlink(missing_ok=True)
    return _last_answer(handle.folder)


def _still_pending(job: Snapshot, answer: Stacks | None) -> Refused:
    activity = f" ({job.activity})" if job.activity else ""
    ranks = [f"  {group.who}: {group.where}" for group in answer.groups] if answer else []
    return Refused("\n".join([f"Job {job.id} is pending{activity}, so no rank has a stack yet.", *ranks]))


def _last_answer(folder: JobFolder) -> Stacks | None:
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        return read_as(Stacks, json.loads((folder.path / _ANSWER).read_bytes()))
    return None


# The follower's side


def waiting(folder: JobFolder) -> list[Path]:
    try:
        return list((folder.path / _REQUESTS).iterdir())
    except FileNotFoundError:
        return []


def answer(folder: JobFolder, requests: Iterable[Path], stacks: Stacks) -> None:
    write_atomically(folder.path / _ANSWER, json.dumps(dataclasses.asdict(stacks)))
    for request in requests:
        request.unlink(missing_ok=True)
