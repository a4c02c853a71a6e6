"""Copies an object or a tree of them to this disk."""

from __future__ import annotations

import contextlib
import dataclasses
import filecmp
import itertools
import os
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path

from .errors import StorageError
from .location import Location
from .parallel import Progress, TransferPool, Transferred, summed
from .store import CHUNK, ObjectInfo

_ABOVE = "_parent"  # stands for ".." in an object's name
_DRAFT = ".dtrain-{}.part"


def download(
    location: Location, path: str | Path, progress: Progress | None = None, *, overwrite: bool = True
) -> Transferred:
    """An object becomes the file `path`, and the objects under `location` go into the folder `path`.

    Without `overwrite`, one that would replace a different file is put beside it, as `name.new.ext`.
    """
    return Download(location, places_for(location, Path(path)), progress, overwrite).run()


def remove_drafts(folder: Path) -> None:
    """Those that a killed download has left. No other may be under way there."""
    for draft in list(folder.rglob(_DRAFT.format("?" * 32))):
        draft.unlink()


def places_for(location: Location, path: Path) -> dict[Path, ObjectInfo]:
    """Where each object goes, which is never outside `path`."""
    single = location.entry()
    tree = {} if single and single.size else location.entries()  # an empty object may mark a folder
    if single and not tree:
        return {path: single}
    if not tree:
        raise StorageError(f"There is nothing at {location}. Check the name.")
    places: dict[Path, ObjectInfo] = {}
    for name, entry in tree.items():
        place = path.joinpath(*(_ABOVE if part == ".." else part for part in name.split("/")))
        _refuse_clash(entry, places.get(place))
        places[place] = entry
    for place, entry in places.items():
        for folder in place.parents:
            _refuse_clash(entry, places.get(folder))
    return places


def _refuse_clash(entry: ObjectInfo, other: ObjectInfo | None) -> None:
    if other:
        raise StorageError(f"The objects {other.key} and {entry.key} need the same path. Rename one.")


class Download:
    def __init__(
        self,
        location: Location,
        wanted: Mapping[Path, ObjectInfo],
        progress: Progress | None,
        overwrite: bool,
    ) -> None:
        self._location, self._wanted, self._overwrite = location, wanted, overwrite
        self._crew = TransferPool(sum(entry.size for entry in wanted.values()), progress)
        self._beside: dict[str, str] = {}

    def run(self) -> Transferred:
        try:
            sizes = self._crew.map(self._receive, list(self._wanted))
        except OSError as error:
            place = error.filename2 or error.filename or "this disk"
            problem = f"{self._location} can't be copied to {place}: {error.strerror or error}"
            raise StorageError(f"{problem}. Make room there, or choose another folder.") from error
        return dataclasses.replace(summed(sizes), beside=dict(sorted(self._beside.items())))

    def _receive(self, place: Path) -> int | None:
        entry = self._wanted[place]
        taken, free = ([place], place) if self._overwrite else self._taken_and_free(place)
        files = [each for each in taken if each.is_file()]
        if same := next((each for each in files if self._location.has_content_of(each, entry)), None):
            self._crew.advance(entry.size)
        else:
            with self._fetched(entry, place.parent) as whole:  # some objects have no checksum to go by
                same = next((each for each in files if filecmp.cmp(each, whole, shallow=False)), None)
                if not same:
                    whole.replace(free)
        if (same or free) != place:
            self._beside[str(place)] = str(same or free)
        return None if same else entry.size

    def _taken_and_free(self, place: Path) -> tuple[list[Path], Path]:
        tags = itertools.chain(["new"], (f"new-{number}" for number in itertools.count(2)))
        others = (place.with_name(f"{place.stem}.{tag}{place.suffix}") for tag in tags)
        taken, candidate = [], place
        while os.path.lexists(candidate):
            taken.append(candidate)
            candidate = next(each for each in others if each not in self._wanted)
        return taken, candidate

    @contextlib.contextmanager
    def _fetched(self, entry: ObjectInfo, folder: Path) -> Iterator[Path]:
        """The whole object, under a passing name."""
        folder.mkdir(parents=True, exist_ok=True)
        draft = folder / _DRAFT.format(uuid.uuid4().hex)

        def fetch_part(start: int) -> None:
            with self._location.connected() as store:
                part = store.read_part(entry, start, min(start + CHUNK, entry.size))
            with draft.open("r+b") as file:
                file.seek(start)
                self._crew.advance(file.write(part))

        try:
            if entry.size > CHUNK and entry.seekable:
                draft.touch()
                self._crew.map(fetch_part, range(0, entry.size, CHUNK), width=4)
            else:
                with self._location.connected() as store:
                    draft.write_bytes(store.read(entry.bucket, entry.key))
                self._crew.advance(entry.size)
            yield draft
        finally:
            draft.unlink(missing_ok=True)
