"""`--resume`: finds the checkpoint of an earlier job, and puts it into a new job's bundle."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import DTrainError, Refused
from ..runtime import checkpoints
from ..runtime.launch import CHECKPOINTS
from ..runtime.workspace import files_under
from ..spec.values import format_size
from .attempts import link_tree
from .folder import JobFolder

if TYPE_CHECKING:
    from .handle import Handle
    from .order import Order
    from .store import Store


@dataclass(frozen=True)
class Resumed:
    job: JobFolder
    contents: str  # such as "2 files, 14 MB"

    def write(self, bundle: Path) -> None:
        if not checkpoints.restore(self.job.site.out, bundle / CHECKPOINTS):
            link_tree(self.job.site.bundle / CHECKPOINTS, bundle / CHECKPOINTS)


def describe(checkpoint: checkpoints.Restored) -> str:
    return f"{checkpoint.files} file{'s' * (checkpoint.files != 1)}, {format_size(checkpoint.size)}"


def find(store: Store, order: Order, reference: str) -> Resumed:
    try:
        handle = _earlier_job(store, order, reference)
        ended = handle.snapshot(figures=False).state.finished
    except DTrainError as error:
        raise Refused(f"--resume {reference}: {error}") from None
    job = handle.folder
    if not ended:
        raise Refused(
            f"--resume {reference}: job {job.id} has not ended, so its checkpoints may still change. "
            f"Wait for it, or stop it: dtrain cancel {job.id}"
        )
    checkpoint = checkpoints.newest(job.site.out) or _given_to(job)
    if not checkpoint:
        raise Refused(
            f"--resume {reference}: job {job.id} left no complete checkpoint. "
            "Have the code save into dtrain.checkpoint_dir(), or leave --resume out."
        )
    return Resumed(job, describe(checkpoint))


def _earlier_job(store: Store, order: Order, reference: str) -> Handle:
    from . import elsewhere, lookup

    try:
        return lookup.find(store, reference)
    except lookup.NotFound as error:
        if reference == lookup.LAST:
            raise
        if order.backend.remote and (adopted := elsewhere.adopt(store, order, reference)):
            return adopted
        raise DTrainError(
            f"{error} If another machine submitted it, fetch it first: dtrain status {reference} --backend NAME"
        ) from None


def _given_to(job: JobFolder) -> checkpoints.Restored | None:
    """By its own --resume, which is still the latest if it saved nothing."""
    sizes = [path.lstat().st_size for path in files_under(job.site.bundle / CHECKPOINTS)]
    return checkpoints.Restored(len(sizes), sum(sizes), job.record.submitted_at) if sizes else None
