"""Follows and controls jobs of format 1, which run the runtime of release 3b5259a from their own bundles.

On every backend, their agents look for stack requests under other names. On Ray and Dask, their output is a
series of files `NNNNNN.parcel`, each with a line of JSON and then byte ranges of files in `out`. Parcels are
in the job's folder on a Ray head, and otherwise in its `depot/`. The job's archive is `luggage`. An attempt
that has yet to be sent is run by its bundle's controller too: on Dask, `controller_host` starts it.
"""

from __future__ import annotations

import json
import os
import re
import time
from collections.abc import Mapping
from pathlib import Path

from ..runtime.cluster.status import ControllerStatus
from ..runtime.output.store import OutputStore, PathStore, is_safe_name
from .base import AttemptPaths, Request

ARCHIVE = "luggage"

_OLD_RUNTIME = "lib/jupyter_dtrain/runtime/guest"
_CURSOR = "depot.json"
_FOLDERS = ("", "depot/")
_OUTPUT = re.compile(r"(events/\d+-\d+-\d+|results|artifacts/\d+|checkpoints/\d+-\d+)/.+", re.DOTALL)


def is_format_1(paths: AttemptPaths) -> bool:
    return (paths.bundle / _OLD_RUNTIME).is_dir()


def ray_working_folder(
    paths: AttemptPaths, files: Mapping[str, bytes], request: Request, archive: Path
) -> dict[str, bytes]:
    """Returns the files as the bundle's own controller expects them, for a retry or a queued job."""
    import tarfile  # slow to import, and every follower imports this module

    with tarfile.open(archive) as members:
        data = [each.offset for each in members if each.name.startswith("data/")]
    order = {**request, "kept": min(data, default=archive.stat().st_size)}
    order["courier"] = request["bucket"] and f"{request['bucket']}/jobs/{paths.id}/depot"
    order["depot"] = request.get("folder") and f"{request['folder']}/depot"
    return {
        **{ARCHIVE if name == archive.name else name: content for name, content in files.items()},
        "entrypoint.py": (paths.bundle / _OLD_RUNTIME / "ray_start.py").read_bytes(),
        "order.json": json.dumps(order).encode(),
    }


def stack_requests(name: str) -> list[str]:
    """Returns the objects to write: an agent looks for the first, and a controller for the second."""
    return [f"asks/{name}", "ask"]


def has_output(job: OutputStore) -> bool:
    return any(_parcel(job, folder, 0) for folder in _FOLDERS)


def saved_status(paths: AttemptPaths) -> ControllerStatus | None:
    """Returns the status as of the last fetched parcel, or None if no parcel has been fetched."""
    if not (saved := PathStore(paths.private / _CURSOR).read_if_present()):
        return None
    state = json.loads(saved)["state"]
    return ControllerStatus(*(state[key] for key in ("activity", "gone", "error", "cancelled", "over")))


def fetch_output(job: OutputStore, paths: AttemptPaths, seconds: float) -> bool:
    """Applies the new parcels to `out`. Returns False if `seconds` ran out before the last."""
    cursor, deadline = PathStore(paths.private / _CURSOR), time.monotonic() + seconds
    number = json.loads(cursor.read_if_present() or "{}").get("next", 0)
    for folder in _FOLDERS:
        while parcel := _parcel(job, folder, number):
            state, number = _apply(parcel, paths), number + 1  # a parcel may safely be applied twice
            cursor.write(json.dumps({"next": number, "state": state}).encode())
            if time.monotonic() > deadline:
                return False
    return True


def _parcel(job: OutputStore, folder: str, number: int) -> bytes | None:
    return (job / f"{folder}{number:06d}.parcel").read_if_present()


def _apply(parcel: bytes, paths: AttemptPaths) -> object:
    """Writes the parcel's byte ranges, and returns the job's state in it."""
    start = parcel.index(b"\n") + 1
    header = json.loads(parcel[:start])
    if (sent := start + sum(size for *_, size in header["slices"])) != len(parcel):
        raise ValueError(f"a part of the job's output has {len(parcel)} bytes, where {sent} were sent")
    for name, offset, mode, size in header["slices"]:
        if _OUTPUT.fullmatch(name) and is_safe_name(name):
            (paths.out / name).parent.mkdir(parents=True, exist_ok=True)
            with open(
                os.open(paths.out / name, os.O_WRONLY | os.O_CREAT, mode & 0o777 | 0o600), "wb"
            ) as file:
                if not offset and not name.startswith("events/"):  # an old attempt's file may be longer
                    file.truncate()
                file.seek(offset)
                file.write(parcel[start : start + size])
        start += size
    return header["state"]
