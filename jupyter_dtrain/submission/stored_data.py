"""Detects whether a job's --data has changed in its object store since the job was submitted.

Other processes list the store, because its driver stays out of the kernel and a submit must not wait for it.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import signal
from collections.abc import Iterable
from pathlib import Path

from ..boot import command_for, start_detached
from ..client.helper_process import HelperProcess, serve
from ..errors import DTrainError
from ..runtime.system.files import write_atomically
from ..spec import JobSpec

_LISTING = "data-listing"  # in the folder of a job or a sweep
_SECONDS_TO_LIST = 30


def record_listing(spec: JobSpec, folder: Path) -> None:
    """Starts a detached process that saves a digest of the data's listing into the folder."""
    if uris := _uris(spec):
        command = command_for(__name__, folder / _LISTING, *uris, detached=True)
        with contextlib.suppress(OSError):
            start_detached(command, Path(os.devnull)).wait()


def has_changed(spec: JobSpec, folder: Path) -> bool | None:
    """Returns whether the data's listing differs from the saved one, or None if either is unavailable."""
    if not (uris := _uris(spec)):
        return False
    with contextlib.suppress(DTrainError, FileNotFoundError), HelperProcess(__name__) as helper:
        return bool(helper.call(uris, on_crash="") != (folder / _LISTING).read_text())
    return None


def _uris(spec: JobSpec) -> list[str]:
    """Returns the URIs of --data. Mounts are left out: a running job sees their changes, and makes some."""
    return sorted(origin for origin in spec.data.values() if "://" in origin)


def _digest(uris: Iterable[str]) -> str:
    from ..storage import Location

    digest = hashlib.sha256()
    for location in map(Location, uris):
        digest.update(ascii((location.entry(), sorted(location.entries().items()))).encode())
    return digest.hexdigest()


def main(target: str = "", *uris: str) -> None:
    """Writes the digest of `uris` to `target`. With no arguments, serves the digest as a helper process."""
    signal.alarm(_SECONDS_TO_LIST)
    if target:
        write_atomically(Path(target), _digest(uris))
    else:
        serve(lambda uris, progress: _digest(uris))
