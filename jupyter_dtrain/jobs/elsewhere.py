"""Jobs from other machines. One that is named is adopted into this store, and is then like any other."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import time
from collections.abc import Iterator
from typing import Any

from ..errors import WaitTimeout
from ..snapshot import Snapshot, State
from . import errands
from .handle import Handle
from .order import Place
from .record import Origin, Record
from .store import Store, is_id


def snapshots(store: Store, place: Place) -> list[Snapshot]:
    """Only as much as the backend's own list tells."""
    return [
        dataclasses.replace(
            record.first_snapshot(),
            state=State(found["state"]),
            as_of=time.time(),
            started_at=found["started_at"],
            ended_at=found["ended_at"],
        )
        for record, found in _discover(store, place, None)
    ]


def adopt(store: Store, place: Place, reference: str | None) -> Handle | None:
    """The newest such job that the reference fits, once the store has caught up with it. None fits any."""
    fitting = [
        (record, found)
        for record, found in _discover(store, place, reference if is_id(reference or "") else None)
        if reference in (None, record.name) or (reference and record.id.startswith(reference))
    ]
    if not fitting:
        return None
    record, found = max(fitting, key=lambda pair: pair[0].submitted_at)
    with store.draft(record.id) as draft:
        errands.call(place.backend_class, place.options, "adopt", draft.site, record.request)
        draft.create(record, draft.launch)
        draft.sent.touch()
        handle = Handle(store, store.publish(draft))
    while not _has_caught_up(handle, State(found["state"])):
        with contextlib.suppress(WaitTimeout):
            handle.await_end(timeout=0.3)
    return handle


def _has_caught_up(handle: Handle, state: State) -> bool:
    """Or has found that it can't for now, which the job's state then explains."""
    if handle.finished or (handle.folder.mirrored and not state.finished):
        return True
    return handle.folder.snapshot(figures=False).activity.startswith("lost contact")


def _discover(store: Store, place: Place, job_id: str | None) -> Iterator[tuple[Record, dict[str, Any]]]:
    known = set(store.ids())
    for found in errands.call(place.backend_class, place.options, "discover", job_id):
        with contextlib.suppress(TypeError, KeyError, ValueError):  # of a newer format
            record = Record.from_json(found["record"])
            if is_id(record.id) and record.id not in known:
                # Nothing that another machine wrote may choose what is run here.
                ours = {
                    "python": sys.executable,
                    "backend_class": place.backend_class,
                    "options": place.options,
                }
                yield dataclasses.replace(record, **ours, origin=Origin(""), owned=False), found  # type: ignore[arg-type]
