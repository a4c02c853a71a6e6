"""Copies an object or a tree of them to this disk."""

from __future__ import annotations

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

from .errors import StorageError
from .location import Location
from .parallel import Crew, Progress, Transferred, summed
from .store import CHUNK, Entry

_ABOVE = "_parent"  # stands for ".." in an object's name


def download(location: Location, path: str | Path, progress: Progress | None = None) -> Transferred:
    """An object becomes the file `path`, and the objects under `location` go into the folder `path`."""
    wanted = places_for(location, Path(path))
    crew = Crew(sum(entry.size for entry in wanted.values()), progress)
    try:
        return summed(crew.map(lambda place: _receive(location, wanted[place], place, crew), list(wanted)))
    except OSError as error:
        problem = f"{location} can't be copied to {error.filename2 or error.filename or path}"
        raise StorageError(f"{problem}: {error.strerror or error}. Check that place.") from error


def places_for(location: Location, path: Path) -> dict[Path, Entry]:
    """Where each object goes, which is never outside `path`."""
    single = location.entry()
    tree = {} if single and single.size else location.entries()  # an empty object may mark a folder
    if single and not tree:
        return {path: single}
    if not tree:
        raise StorageError(f"There is nothing at {location}. Check the name.")
    places: dict[Path, Entry] = {}
    for name, entry in tree.items():
        place = path.joinpath(*(_ABOVE if part == ".." else part for part in name.split("/")))
        _refuse_clash(entry, places.get(place))
        places[place] = entry
    for place, entry in places.items():
        for folder in place.parents:
            _refuse_clash(entry, places.get(folder))
    return places


def _refuse_clash(entry: Entry, other: Entry | None) -> None:
    if other:
        raise StorageError(
            f"The objects {other.key} and {entry.key} need the same path on a disk. Rename one."
        )


def _receive(location: Location, entry: Entry, place: Path, crew: Crew) -> int | None:
    if place.is_file() and location.has_content_of(place, entry):
        crew.advance(entry.size)
        return None
    with _fetched(location, entry, place.parent, crew) as whole:
        whole.replace(place)
    return entry.size


@contextlib.contextmanager
def _fetched(location: Location, entry: Entry, folder: Path, crew: Crew) -> Iterator[Path]:
    """The whole object, under a passing name."""
    folder.mkdir(parents=True, exist_ok=True)
    partial = folder / f".dtrain-{uuid.uuid4().hex}.partial"
    try:
        with location.connected() as store, partial.open("wb") as file:

            def fetch_part(start: int) -> None:
                part = store.read_part(entry, start, min(start + CHUNK, entry.size))
                crew.advance(len(part))
                written = 0
                while written < len(part):  # a filling disk takes only some, and says why the next time
                    written += os.pwrite(file.fileno(), part[written:], start + written)

            if entry.size > CHUNK and entry.seekable:
                crew.map(fetch_part, range(0, entry.size, CHUNK), width=4)
            else:
                file.write(store.read(entry.bucket, entry.key))
                crew.advance(entry.size)
        yield partial
    finally:
        partial.unlink(missing_ok=True)
