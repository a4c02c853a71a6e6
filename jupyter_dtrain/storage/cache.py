"""This machine's copies of what is in a store, which its jobs and their nodes share."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
from collections.abc import Collection, Iterator
from pathlib import Path

from .downloads import Download, places_for
from .location import Location
from .parallel import Progress
from .store import ObjectInfo


@contextlib.contextmanager
def cached(location: Location, cache: Path, progress: Progress | None = None) -> Iterator[Path]:
    """An exact copy, which is brought up to date first, and which nobody changes during the block."""
    home = cache / hashlib.sha256(location.uri.encode()).hexdigest()[:24]
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    copy, ledger = home / "files" / "copy", home / "ledger.json"
    with open(home / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        wanted = places_for(location, copy)
        _remove_all_but(wanted, copy.parent)
        known = _read(ledger)  # spares reading every file for its checksum
        stale = {
            place: each for place, each in wanted.items() if known.get(str(place)) != _stamp(place, each)
        }
        if stale:
            Download(location, stale, progress, overwrite=True).run()
            ledger.write_text(json.dumps({str(place): _stamp(place, each) for place, each in wanted.items()}))
        yield copy


def _stamp(place: Path, entry: ObjectInfo) -> str:
    """Changes if either the object or the file does."""
    file = (place.stat().st_size, place.stat().st_mtime_ns) if place.exists() else None
    return f"{entry.version} {entry.checksum} {file}"


def _read(ledger: Path) -> dict[str, str]:
    try:
        return dict(json.loads(ledger.read_bytes()))
    except (OSError, ValueError):
        return {}


def _remove_all_but(kept: Collection[Path], folder: Path) -> None:
    for parent, _, names in os.walk(folder, topdown=False):
        for name in names:
            if Path(parent, name) not in kept:
                Path(parent, name).unlink()
        if not os.listdir(parent):
            os.rmdir(parent)
