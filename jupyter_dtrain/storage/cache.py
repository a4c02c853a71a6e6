"""Keeps local copies of a store's objects, which all jobs and nodes on this machine share."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
from collections.abc import Collection, Iterator
from pathlib import Path

from .downloads import Download, targets_for
from .location import Location
from .parallel import Progress
from .store import ObjectInfo


@contextlib.contextmanager
def cached(location: Location, cache: Path, progress: Progress | None = None) -> Iterator[Path]:
    """Updates the local copy of a location and yields its path. It is locked during the block."""
    home = cache / hashlib.sha256(location.uri.encode()).hexdigest()[:24]
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    copy, index = home / "files" / "copy", home / "ledger.json"
    with open(home / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        wanted = targets_for(location, copy)
        _remove_all_but(wanted, copy.parent)
        known = _read(index)  # avoids reading every file for its checksum
        stale = {path: each for path, each in wanted.items() if known.get(str(path)) != _stamp(path, each)}
        if stale:
            Download(location, stale, progress, overwrite=True).run()
            index.write_text(json.dumps({str(path): _stamp(path, each) for path, each in wanted.items()}))
        yield copy


def _stamp(path: Path, entry: ObjectInfo) -> str:
    """Returns a string that changes when either the object or its local file does."""
    file = (path.stat().st_size, path.stat().st_mtime_ns) if path.exists() else None
    return f"{entry.version} {entry.checksum} {file}"


def _read(index: Path) -> dict[str, str]:
    try:
        return dict(json.loads(index.read_bytes()))
    except (OSError, ValueError):
        return {}


def _remove_all_but(kept: Collection[Path], folder: Path) -> None:
    for parent, _, names in os.walk(folder, topdown=False):
        for name in names:
            if Path(parent, name) not in kept:
                Path(parent, name).unlink()
        if not os.listdir(parent):
            os.rmdir(parent)
