"""Implements `--resume`: finds the checkpoint of an earlier job, and puts it into a new job's bundle."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from pathlib import Path

from ..client import lookup, remote_jobs
from ..client.job_handle import JobHandle
from ..errors import DTrainError, Refused
from ..runtime.checkpoints.records import INDEX, entries_in
from ..runtime.checkpoints.restoring import restore
from ..runtime.checkpoints.store import CheckpointStore
from ..runtime.protocol.launch import CHECKPOINTS
from ..store.attempts import describe_checkpoint
from ..store.job_folder import JobFolder
from ..store.store import JobStore
from .config import JobConfig


@dataclass(frozen=True)
class Resumed:
    job: JobFolder
    contents: str  # such as "2 files, 14 MiB"

    def write(self, bundle: Path) -> str:
        """Packs the checkpoint into the bundle, and returns its digest."""
        paths = self.job.paths
        if not restore(paths.out, bundle / CHECKPOINTS, paths.bundle / CHECKPOINTS, self.job.id):
            raise Refused(
                f"--resume {self.job.id}: its checkpoint, in {self.job.path}, is damaged or gone. "
                "Resume another job, or leave --resume out."
            )
        return hashlib.sha256((bundle / CHECKPOINTS / INDEX).read_bytes()).hexdigest()


def find(store: JobStore, config: JobConfig, reference: str) -> Resumed:
    try:
        handle = _earlier_job(store, config, reference)
        ended = handle.snapshot(figures=False).state.finished
    except DTrainError as error:
        raise Refused(f"--resume {reference}: {error}") from None
    job = handle.folder
    if not ended:
        raise Refused(
            f"--resume {reference}: job {job.id} has not ended, so its checkpoints may still change. "
            f"Wait for it, or stop it: dtrain cancel {job.id}"
        )
    newest = next(CheckpointStore.at(job.paths.out / CHECKPOINTS).checkpoints(), None)
    entries = newest.entries if newest else entries_in(job.paths.bundle / CHECKPOINTS)
    if not entries:
        raise Refused(
            f"--resume {reference}: job {job.id} left no complete checkpoint. "
            "Have the code save inside `with dtrain.checkpoint() as folder:`, or leave --resume out. "
            f"Any files that it wrote but never committed are kept: dtrain download {job.id}"
        )
    return Resumed(job, describe_checkpoint(entries))


def _earlier_job(store: JobStore, config: JobConfig, reference: str) -> JobHandle:
    try:
        return lookup.find(store, reference)
    except lookup.NotFound as error:
        if reference == lookup.LAST:
            raise
        if config.backend.remote and (adopted := remote_jobs.adopt(store, config, reference)):
            return adopted
        raise DTrainError(
            f"{error} If another machine sent it to another backend, fetch it first: "
            f"dtrain status {reference} --backend NAME"
        ) from None
