"""Finds, filters and describes jobs and sweeps for the REST API."""

from __future__ import annotations

import functools
import os
import time
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

from ..card import mime_bundle
from ..card.public_json import as_json, iso_time, sweep_as_json
from ..client.job_handle import JobHandle
from ..client.lookup import NotFound
from ..client.sweep_handle import SweepHandle
from ..errors import DTrainError
from ..snapshot import Snapshot, State, overall_state
from ..store.store import JobStore, is_id
from ..store.sweep_folder import SweepFolder, SweepRecord
from .job_index import DAMAGED, IndexEntry, JobIndex

_SWEEPS_KEPT = 16


@dataclass(frozen=True)
class Query:
    search: str = ""
    states: Collection[str] = ()
    backend: str = ""
    sweep: str = ""  # if set, list only this sweep's trials, in the grid's order
    grouped: bool = False  # whether to list all of a sweep's trials as one row
    offset: int = 0
    limit: int = 50

    def apply(self, entries: list[IndexEntry]) -> list[IndexEntry]:
        if self.sweep:
            entries = sorted((each for each in entries if each.sweep == self.sweep), key=attrgetter("number"))
        if self.states:
            entries = [each for each in entries if each.state in self.states]
        if self.backend:
            entries = [each for each in entries if each.backend == self.backend]
        for word in self.search.casefold().split():
            entries = [each for each in entries if word in _search_text(each)]
        return entries


class JobService:
    def __init__(self, index: JobIndex, root: str) -> None:
        self._index, self._root = index, root

    def find(self, job_id: str) -> JobHandle:
        handle = self._index.handle(job_id) if is_id(job_id) else None
        if not handle or not handle.folder.path.is_dir():
            raise NotFound(f"There is no job {job_id} on this server. It may have been deleted.")
        return handle

    def page(self, query: Query) -> dict[str, Any]:
        every = self._index.newest_first()
        matching = query.apply(every)
        rows = _one_for_each_sweep(matching) if query.grouped else matching
        trials, matching_trials = _by_sweep(every), _by_sweep(matching)
        return {
            "jobs": [
                _sweep_row(trials[each.sweep], len(matching_trials[each.sweep]))
                if query.grouped and each.sweep
                else self._summary(each)
                for each in rows[query.offset : query.offset + query.limit]
            ],
            "total": len(rows),
            "now": time.time(),
            "counts": Counter([each.state for each in every]),
            "backends": sorted({each.backend for each in every} - {""}),
        }

    def detail(self, job_id: str) -> dict[str, Any]:
        folder, job = self.find(job_id).folder, self._index.snapshot(job_id)
        nodes = enumerate(folder.launch.nodes)
        return {
            **as_json(job, detailed=True),
            **self._origin(job_id),
            "nodes": [{"node": number, "role": node.role, "procs": node.procs} for number, node in nodes],
            "receipt": job.receipt,
            "failure": job.failure and vars(job.failure),
        }

    def card(self, job_id: str) -> dict[str, Any]:
        return mime_bundle(self._index.snapshot(self.find(job_id).id, figures=True), for_lab=True)

    def _summary(self, entry: IndexEntry) -> dict[str, Any]:
        try:
            return as_json(self._index.snapshot(entry.id)) | self._origin(entry.id)
        except DTrainError as error:
            blank = Snapshot(entry.id, entry.name, State.FAILED, entry.backend, "", "", entry.submitted_at, 0)
            return as_json(blank) | {"state": DAMAGED, "error": str(error), "notebook": None, "cell_id": ""}

    def _origin(self, job_id: str) -> dict[str, Any]:
        origin = self._index.handle(job_id).folder.record.origin
        notebook = Path(os.path.normpath(os.path.join(origin.folder, origin.notebook)))
        is_served = origin.notebook and notebook.is_relative_to(self._root) and os.path.isfile(notebook)
        return {
            "notebook": str(notebook.relative_to(self._root)) if is_served else None,
            "cell_id": origin.cell_id,
        }


class SweepService:
    def __init__(self, store: JobStore, index: JobIndex) -> None:
        self._store, self._index = store, index
        # A cached handle reads each ended trial once. A new trial changes `count`, and so gets a new handle.
        self._cached_handle = functools.lru_cache(_SWEEPS_KEPT)(
            lambda sweep_id, count: SweepHandle(SweepFolder(store, sweep_id))
        )

    def find(self, sweep_id: str) -> SweepHandle:
        folder = SweepFolder(self._store, sweep_id)
        if folder.exists and (count := len(list(folder.trials()))):
            return self._cached_handle(sweep_id, count)
        # Trials that were submitted from another machine come without their sweep's record.
        if is_id(sweep_id) and (trials := Query(sweep=sweep_id).apply(self._index.newest_first())):
            folder.record = SweepRecord(
                trials[0].sweep_name, trials[0].submitted_at, [each.id for each in trials], 0
            )
            return SweepHandle(folder)
        raise NotFound(f"There is no sweep {sweep_id} on this server. It may have been deleted.")

    def detail(self, sweep_id: str) -> dict[str, Any]:
        return sweep_as_json(self.find(sweep_id).snapshot())

    def card(self, sweep_id: str) -> dict[str, Any]:
        return mime_bundle(self.find(sweep_id).snapshot(), for_lab=True)


def _search_text(entry: IndexEntry) -> str:
    notebook = entry.notebook.rpartition("/")[2]
    return f"{entry.id} {entry.name} {entry.backend} {notebook} {entry.sweep} {entry.values}".casefold()


def _one_for_each_sweep(entries: list[IndexEntry]) -> list[IndexEntry]:
    return list({each.sweep or each.id: each for each in entries}.values())


def _by_sweep(entries: list[IndexEntry]) -> dict[str, list[IndexEntry]]:
    trials = defaultdict(list)
    for each in filter(attrgetter("sweep"), entries):
        trials[each.sweep].append(each)
    return trials


def _sweep_row(trials: list[IndexEntry], matching: int) -> dict[str, Any]:
    """Describes a sweep from the index alone, so that a collapsed sweep reads no job folder."""
    counts = Counter(each.state for each in trials)
    return {
        "id": trials[0].sweep,
        "name": trials[0].sweep_name,
        "state": overall_state(counts),
        "backend": trials[0].backend,
        "submitted_at": iso_time(trials[0].submitted_at),
        "counts": counts,
        "matching": matching,
    }
