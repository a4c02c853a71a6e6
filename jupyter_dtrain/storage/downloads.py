"""Downloads an object, or a tree of objects, to this machine."""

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

_PARENT = "_parent"  # stands for ".." in an object's name
_PARTIAL = ".dtrain-{}.part"  # `runtime.output.store.remove_drafts` finds leftovers by this name


def download(
    location: Location, path: str | Path, progress: Progress | None = None, *, overwrite: bool = True
) -> Transferred:
    """Copies an object to the file `path`, or the objects under `location` into the folder `path`.

    Without `overwrite`, an object that would replace a different file is saved beside it, as `name.new.ext`.
    """
    return Download(location, targets_for(location, Path(path)), progress, overwrite).run()


def targets_for(location: Location, path: Path) -> dict[Path, ObjectInfo]:
    """Maps each local path to the object that belongs there. No path is outside `path`."""
    single = location.entry()
    tree = {} if single and single.size else location.entries()  # an empty object may mark a folder
    if single and not tree:
        return {path: single}
    if not tree:
        raise StorageError(f"There is nothing at {location}. Check the name.")
    targets: dict[Path, ObjectInfo] = {}
    for name, entry in tree.items():
        target = path.joinpath(*(_PARENT if part == ".." else part for part in name.split("/")))
        _refuse_clash(entry, targets.get(target))
        targets[target] = entry
    for target, entry in targets.items():
        for folder in target.parents:
            _refuse_clash(entry, targets.get(folder))
    return targets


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
        self._pool = TransferPool(sum(entry.size for entry in wanted.values()), progress)
        self._beside: dict[str, str] = {}

    def run(self) -> Transferred:
        try:
            sizes = self._pool.map(self._receive, list(self._wanted))
        except OSError as error:
            target = error.filename2 or error.filename or "this disk"
            problem = f"{self._location} can't be copied to {target}: {error.strerror or error}"
            raise StorageError(f"{problem}. Make room there, or choose another folder.") from error
        return dataclasses.replace(summed(sizes), beside=dict(sorted(self._beside.items())))

    def _receive(self, target: Path) -> int | None:
        """Downloads one object and returns its size. Returns None if an identical file is there already."""
        entry = self._wanted[target]
        taken, free = ([target], target) if self._overwrite else self._taken_and_free(target)
        files = [each for each in taken if each.is_file()]
        if same := next((each for each in files if self._location.has_content_of(each, entry)), None):
            self._pool.advance(entry.size)
        else:
            with self._fetched(entry, target.parent) as whole:  # some objects have no checksum to compare
                same = next((each for each in files if filecmp.cmp(each, whole, shallow=False)), None)
                if not same:
                    whole.replace(free)
        if (same or free) != target:
            self._beside[str(target)] = str(same or free)
        return None if same else entry.size

    def _taken_and_free(self, target: Path) -> tuple[list[Path], Path]:
        """Returns the names for this file that exist (`a.txt`, `a.new.txt`, …), and the first free one."""
        tags = itertools.chain(["new"], (f"new-{number}" for number in itertools.count(2)))
        others = (target.with_name(f"{target.stem}.{tag}{target.suffix}") for tag in tags)
        taken, candidate = [], target
        while os.path.lexists(candidate):
            taken.append(candidate)
            candidate = next(each for each in others if each not in self._wanted)
        return taken, candidate

    @contextlib.contextmanager
    def _fetched(self, entry: ObjectInfo, folder: Path) -> Iterator[Path]:
        """Downloads the whole object to a temporary file, and yields its path."""
        folder.mkdir(parents=True, exist_ok=True)
        partial = folder / _PARTIAL.format(uuid.uuid4().hex)

        def fetch_part(start: int) -> None:
            with self._location.connected() as store:
                part = store.read_part(entry, start, min(start + CHUNK, entry.size))
            with partial.open("r+b") as file:
                file.seek(start)
                self._pool.advance(file.write(part))

        try:
            if entry.size > CHUNK and entry.seekable:
                partial.touch()
                self._pool.map(fetch_part, range(0, entry.size, CHUNK), width=4)
            else:
                with self._location.connected() as store:
                    partial.write_bytes(store.read(entry.bucket, entry.key))
                self._pool.advance(entry.size)
            yield partial
        finally:
            partial.unlink(missing_ok=True)
