"""Caches the fields that job lists sort and filter by, so that a page is quick in a store of any size."""

from __future__ import annotations

import contextlib
import json
import threading
import time
from typing import NamedTuple

from ..client.job_handle import JobHandle
from ..errors import DTrainError
from ..runtime.system.files import write_atomically
from ..snapshot import Snapshot, State
from ..store.job_folder import JobFolder, Unreadable
from ..store.store import JobStore

DAMAGED = "damaged"
_FINISHED = frozenset(state.value for state in State if state.finished)
_SAVE_AFTER = 50  # save after this many jobs finish, so that a new server need not read them again
_COARSEST_CLOCK = 2  # seconds; two changes to a folder within this may get the same mtime


class IndexEntry(NamedTuple):
    submitted_at: float
    id: str
    name: str
    backend: str
    notebook: str
    state: str
    sweep: str = ""  # this field and those below are set only for a trial
    sweep_name: str = ""
    number: int = 0
    values: str = ""  # such as "lr=0.01 width=64"


def _entry(folder: JobFolder, state: str) -> IndexEntry:
    record, trial = folder.record, folder.record.trial
    texts = record.name, record.backend, record.origin.notebook, record.origin.folder
    if not isinstance(record.submitted_at, int | float) or not all(isinstance(text, str) for text in texts):
        raise Unreadable(f"Job {folder.id} is damaged: its record is not as it was written.")
    entry = IndexEntry(
        record.submitted_at, folder.id, record.name, record.backend, record.origin.notebook, str(state)
    )
    if not trial:
        return entry
    values = " ".join(map("=".join, trial.values))
    return entry._replace(sweep=trial.sweep, sweep_name=trial.name, number=trial.number, values=values)


class _EndedFolder(JobFolder):
    """Always reports its job as finished. A half-deleted job would otherwise look new and get a follower."""

    @property
    def finished(self) -> bool:
        return True


class JobIndex:
    """Indexes the store, for use from any thread. The index is only a cache of the job folders."""

    def __init__(self, store: JobStore) -> None:
        self._store, self._file = store, store.home / "catalog.json"
        self._lock = threading.RLock()
        self._entries: dict[str, IndexEntry] | None = None
        self._sorted: list[IndexEntry] | None = None
        self._unfinished: dict[str, JobHandle] = {}  # kept, since a handle counts its follower's failures
        self._listed_as_of: float | None = None
        self._unsaved = 0

    def newest_first(self) -> list[IndexEntry]:
        with self._lock:
            for job_id in {*self._unfinished, *self._new_ids()}:
                with contextlib.suppress(DTrainError):
                    self.snapshot(job_id)
            if self._unsaved >= _SAVE_AFTER:
                self._save()
            if self._sorted is None:
                self._sorted = sorted(self._known.values(), reverse=True)
            return self._sorted

    def handle(self, job_id: str) -> JobHandle:
        """Returns a job's handle, reusing a cached one only if the record is unchanged, so damage is seen."""
        entry = (self._entries or {}).get(job_id)  # no lock, or a log request would wait for a list
        folder, kept = self._store.folder(job_id), self._unfinished.get(job_id)
        if (entry and entry.state in _FINISHED) or (kept and isinstance(kept.folder, _EndedFolder)):
            return JobHandle(self._store, _EndedFolder(folder.path))
        with contextlib.suppress(DTrainError):
            if kept and (kept.folder.record, kept.folder.launch) == (folder.record, folder.launch):
                return kept
        return JobHandle(self._store, folder)

    def snapshot(self, job_id: str, *, figures: bool = False) -> Snapshot:
        """Reads a job's snapshot from its folder, and updates the index with it."""
        handle = self.handle(job_id)
        try:
            job = handle.snapshot(figures=figures)
            entry = _entry(handle.folder, job.state)
        except DTrainError:
            self._note_damage(handle)
            raise
        self._note(entry, handle)
        return job

    @property
    def _known(self) -> dict[str, IndexEntry]:
        if self._entries is None:
            self._entries = {}
            with contextlib.suppress(OSError, ValueError, TypeError, RecursionError):
                rows = [IndexEntry(*row) for row in json.loads(self._file.read_bytes())]
                self._entries = {row.id: row for row in sorted(rows) if row.state in _FINISHED}
        return self._entries

    def _new_ids(self) -> set[str]:
        changed_at = self._store.changed_at()
        if changed_at == self._listed_as_of:
            return set()
        is_old = abs(time.time() - changed_at) > _COARSEST_CLOCK
        ids = set(self._store.ids())
        self._listed_as_of = changed_at if is_old else None
        for job_id in self._known.keys() - ids:
            self._forget(job_id)
        return ids - self._known.keys()

    def _note(self, entry: IndexEntry, handle: JobHandle) -> None:
        with self._lock:
            if entry != self._known.get(entry.id):
                self._known[entry.id], self._sorted = entry, None
                self._unsaved += entry.state in _FINISHED
            if entry.state in _FINISHED:
                self._unfinished.pop(entry.id, None)
            else:
                self._unfinished[entry.id] = handle

    def _note_damage(self, handle: JobHandle) -> None:
        with self._lock:
            try:
                made_at = handle.folder.path.stat().st_mtime
            except OSError:
                self._forget(handle.id)
                return
            entry = self._known.get(handle.id) or IndexEntry(made_at, handle.id, handle.id, "", "", DAMAGED)
            with contextlib.suppress(DTrainError):  # a trial stays in its sweep while its record can be read
                entry = _entry(handle.folder, DAMAGED)
            self._note(entry._replace(state=DAMAGED), handle)

    def _forget(self, job_id: str) -> None:
        self._unfinished.pop(job_id, None)
        if self._known.pop(job_id, None):
            self._sorted = None

    def _save(self) -> None:
        self._unsaved = 0
        with contextlib.suppress(OSError):
            settled = sorted(each for each in self._known.values() if each.state in _FINISHED)
            write_atomically(self._file, json.dumps(settled))
