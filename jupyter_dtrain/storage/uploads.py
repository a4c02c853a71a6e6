"""Uploads a file or a folder to an object store."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from .errors import StorageError
from .location import Location
from .parallel import Progress, TransferPool, Transferred, summed
from .store import ObjectInfo


def upload(path: str | Path, location: Location, progress: Progress | None = None) -> Transferred:
    """Copies a file to the object at `location`, or a folder's files to objects under it."""
    try:
        files = _pair(Path(path), location)
        pool = TransferPool(sum(file.stat().st_size for file, _, _ in files), progress)
        return summed(pool.map(lambda each: _send(*each, pool), files))
    except OSError as error:
        problem = f"{error.filename or path} can't be read: {error.strerror or error}"
        raise StorageError(f"{problem}. Check the path.") from error


def _pair(path: Path, location: Location) -> list[tuple[Path, Location, ObjectInfo | None]]:
    """Returns each file with its destination, and the object that is there now, if any."""
    if not path.is_dir():
        if not location.key:
            raise StorageError(f"{location} is a bucket. Name the object, as in {location / path.name}.")
        return [(path, location, location.entry())]
    files = {_name_of(file, path): file for file in walk_following_links(path)}
    present = location.entries()
    return [(file, location / name, present.get(name)) for name, file in files.items()]


def _send(file: Path, target: Location, present: ObjectInfo | None, pool: TransferPool) -> int | None:
    size = file.stat().st_size
    if present and target.has_content_of(file, present):
        pool.advance(size)
        return None
    with target.connected() as store:
        store.put(target.bucket, target.key, file, pool.advance)
    return size


def walk_following_links(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yields the files in a folder at any depth, following links."""
    real = folder.resolve()
    if real in above:  # a link back to a folder that is being walked
        return
    for path in sorted(folder.iterdir()):
        if path.is_dir():
            yield from walk_following_links(path, above | {real})
        elif path.is_file() or not path.exists():  # a broken link fails later; a socket is skipped
            yield path


def _name_of(file: Path, folder: Path) -> str:
    name = file.relative_to(folder).as_posix()
    try:
        name.encode()
    except UnicodeEncodeError:
        raise StorageError(f"An object's name must be UTF-8. Rename {os.fsencode(file)!r}.") from None
    return name
