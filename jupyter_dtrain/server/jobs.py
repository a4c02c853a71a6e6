"""Jobs as the API describes them."""

from __future__ import annotations

import os
import time
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ..card import mime_bundle
from ..errors import DTrainError
from ..jobs.catalog import DAMAGED, Catalog, Entry
from ..jobs.handle import Handle
from ..jobs.lookup import NotFound
from ..jobs.store import Store, is_id
from ..snapshot import Snapshot, State
from ..views.listing import as_json


class Jobs:
    def __init__(self, store: Store, root: str) -> None:
        self._catalog, self._root = Catalog(store), root

    def find(self, job_id: str) -> Handle:
        handle = self._catalog.handle(job_id) if is_id(job_id) else None
        if not handle or not handle.folder.path.is_dir():
            raise NotFound(f"There is no job {job_id} on this server. It may have been deleted.")
        return handle

    def page(
        self, search: str, states: Collection[str], backend: str, offset: int, limit: int
    ) -> dict[str, Any]:
        every = matching = self._catalog.newest_first()
        if states or backend:
            matching = [each for each in every if (not states or each.state in states)]
            matching = [each for each in matching if backend in ("", each.backend)]
        for word in search.casefold().split():
            matching = [each for each in matching if word in _searched(each)]
        return {
            "jobs": [self._summary(each) for each in matching[offset : offset + limit]],
            "total": len(matching),
            "now": time.time(),
            "counts": Counter([each.state for each in every]),
            "backends": sorted({each.backend for each in every} - {""}),
        }

    def detail(self, job_id: str) -> dict[str, Any]:
        folder, job = self.find(job_id).folder, self._catalog.snapshot(job_id)
        nodes = enumerate(folder.launch.nodes)
        return {
            **as_json(job, detailed=True),
            **self._origin(job_id),
            "nodes": [{"node": number, "role": node.role, "procs": node.procs} for number, node in nodes],
            "receipt": job.receipt,
            "failure": job.failure and vars(job.failure),
        }

    def card(self, job_id: str) -> dict[str, Any]:
        return mime_bundle(self._catalog.snapshot(self.find(job_id).id, figures=True), for_lab=True)

    def _summary(self, entry: Entry) -> dict[str, Any]:
        try:
            return as_json(self._catalog.snapshot(entry.id)) | self._origin(entry.id)
        except DTrainError as error:
            blank = Snapshot(entry.id, entry.name, State.FAILED, entry.backend, "", "", entry.submitted_at, 0)
            return as_json(blank) | {"state": DAMAGED, "error": str(error), "notebook": None, "cell_id": ""}

    def _origin(self, job_id: str) -> dict[str, Any]:
        origin = self._catalog.handle(job_id).folder.record.origin
        notebook = Path(os.path.normpath(os.path.join(origin.folder, origin.notebook)))
        is_served = origin.notebook and notebook.is_relative_to(self._root) and os.path.isfile(notebook)
        return {
            "notebook": str(notebook.relative_to(self._root)) if is_served else None,
            "cell_id": origin.cell_id,
        }


def _searched(entry: Entry) -> str:
    return f"{entry.id} {entry.name} {entry.backend} {entry.notebook.rpartition('/')[2]}".casefold()
