"""Sweeps as the API describes them."""

from __future__ import annotations

import functools
from typing import Any

from ..card import mime_bundle
from ..client.lookup import NotFound
from ..client.sweep_handle import SweepHandle
from ..store.store import JobStore, is_id
from ..store.sweep_folder import SweepFolder, SweepRecord
from ..views.output.listing import sweep_as_json
from .job_index import JobIndex
from .jobs import Query

_SWEEPS_KEPT = 16


class Sweeps:
    def __init__(self, store: JobStore, catalog: JobIndex) -> None:
        self._store, self._catalog = store, catalog
        # A handle reads an ended trial only once. The count tells one made while trials were being recorded.
        self._kept = functools.lru_cache(_SWEEPS_KEPT)(
            lambda sweep_id, count: SweepHandle(SweepFolder(store, sweep_id))
        )

    def find(self, sweep_id: str) -> SweepHandle:
        folder = SweepFolder(self._store, sweep_id)
        if folder.exists and (count := len(list(folder.trials()))):
            return self._kept(sweep_id, count)
        # Trials that were submitted from another machine come without their sweep's record.
        if is_id(sweep_id) and (trials := Query(sweep=sweep_id).narrow(self._catalog.newest_first())):
            folder.record = SweepRecord(
                trials[0].sweep_name, trials[0].submitted_at, [each.id for each in trials], 0
            )
            return SweepHandle(folder)
        raise NotFound(f"There is no sweep {sweep_id} on this server. It may have been deleted.")

    def detail(self, sweep_id: str) -> dict[str, Any]:
        return sweep_as_json(self.find(sweep_id).snapshot())

    def card(self, sweep_id: str) -> dict[str, Any]:
        return mime_bundle(self.find(sweep_id).snapshot(), for_lab=True)
