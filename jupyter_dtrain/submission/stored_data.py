"""Tells whether a job's --data has changed in its object store since the submit.

A helper process does the listing, since a store's driver stays out of the kernel and a submit does not wait.
"""

from __future__ import annotations

import contextlib
import hashlib
import signal
import subprocess
from pathlib import Path

from ..boot import command_for
from ..errors import DTrainError
from ..runtime.system.files import write_atomically
from ..spec import JobSpec

_LISTING = "data-listing"  # in the folder of a job or a sweep
_SECONDS_TO_LIST = 30


def record_listing(spec: JobSpec, folder: Path) -> None:
    """Starts a process that saves a digest of the data's listing into the folder."""
    if uris := _uris(spec):
        command, null = command_for(__name__, folder / _LISTING, *uris, detached=True), subprocess.DEVNULL
        with contextlib.suppress(OSError):
            subprocess.run(command, stdin=null, stdout=null, stderr=null, start_new_session=True)


def has_changed(spec: JobSpec, folder: Path) -> bool | None:
    """Returns None if that is unknown, as when only the job's account may list the data."""
    if not (uris := _uris(spec)):
        return False
    listing = subprocess.run(command_for(__name__, "", *uris), stdin=subprocess.DEVNULL, capture_output=True)
    now = listing.stdout.decode(errors="replace").rpartition("\n")[2]  # a driver may print too
    if listing.returncode or not now or not (folder / _LISTING).exists():
        return None
    return now != (folder / _LISTING).read_text()


def _uris(spec: JobSpec) -> list[str]:
    """Returns those of --data. A mounted store shows the running job its changes, and takes its writes."""
    return sorted(origin for origin in spec.data.values() if "://" in origin)


def main(target: str, *uris: str) -> None:
    """Writes the digest to `target`, or prints it if that is empty."""
    from ..storage import Location

    signal.alarm(_SECONDS_TO_LIST)
    digest = hashlib.sha256()
    with contextlib.suppress(DTrainError, OSError):
        for place in map(Location, uris):
            digest.update(ascii((place.entry(), sorted(place.entries().items()))).encode())
        if target:
            write_atomically(Path(target), digest.hexdigest())
        else:
            print(f"\n{digest.hexdigest()}", end="")
