"""Copies one source of a job's data to a node.

The agent runs this in a separate process, with the job's packages, and logs what it prints.
"""

from __future__ import annotations

import os
import stat
import time
from pathlib import Path

from ... import storage
from ...errors import DTrainError
from ...storage.cache import cached
from ...storage.parallel import TransferPool
from ...storage.uploads import walk_following_links
from ..protocol.launch import Launch, Source
from ..system.files import copy_file
from .packages import writable_cache

_REPORT_SECONDS = 10


def main(launch: Path, path: str, target: Path, error_file: Path) -> int:
    """Copies the data for `path` to `target`. On failure, writes the reason to `error_file`."""
    source, report = Launch.read(launch).data[path], _ProgressPrinter(path)
    try:
        _transfer(source, target, report)
    except (DTrainError, OSError) as error:
        error_file.write_text(str(error), encoding="utf-8")
        return 1
    report.finish()
    return 0


def _transfer(source: Source, target: Path, progress: storage.Progress) -> None:
    if not storage.is_uri(source.origin):
        _copy(Path(source.origin), target, progress)
    elif source.cached and (cache := writable_cache("data")):
        # The job gets a copy and no link, so that its writes can't reach the cache.
        with cached(storage.Location(source.origin), cache, progress) as original:
            _copy(original, target, progress)
    else:
        storage.download(storage.Location(source.origin), target, progress)


def _copy(original: Path, target: Path, progress: storage.Progress) -> None:
    """Copies a file or folder, in parallel, since each file of a mounted bucket takes a request."""

    def copy(file: Path) -> None:
        place = target / file.relative_to(original)
        place.parent.mkdir(parents=True, exist_ok=True)
        copy_file(file, place)
        place.chmod(place.stat().st_mode | stat.S_IWUSR)
        pool.advance(place.stat().st_size)

    files = [original]
    if original.is_dir():
        target.mkdir(parents=True)
        files = list(walk_following_links(original))
    pool = TransferPool(sum(TransferPool().map(os.path.getsize, files, width=16)), progress)
    pool.map(copy, files, width=16)


class _ProgressPrinter:
    """Prints a line of progress every few seconds, and so none for a quick copy."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._started = self._printed_at = time.monotonic()

    def __call__(self, done: int, total: int) -> None:
        if time.monotonic() - self._printed_at >= _REPORT_SECONDS:
            print(f"Copying {self._path}: {done >> 20:,} of {total >> 20:,} MiB")
            self._printed_at = time.monotonic()

    def finish(self) -> None:
        if self._printed_at > self._started:
            print(f"Copied {self._path} in {time.monotonic() - self._started:.0f} s.")
