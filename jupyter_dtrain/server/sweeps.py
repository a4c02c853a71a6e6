"""Finds and describes sweeps for the REST API."""

from __future__ import annotations

import functools
from typing import Any

from ..card import mime_bundle
from ..card.public_json import sweep_as_json
from ..client.lookup import NotFound
from ..client.sweep_handle import SweepHandle
from ..store.store import JobStore, is_id
from ..store.sweep_folder import SweepFolder, SweepRecord
from .job_index import JobIndex
from .jobs import Query

_SWEEPS_KEPT = 16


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
