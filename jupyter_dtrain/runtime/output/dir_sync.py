"""Keeps a folder in a mounted store equal to a changing set of files."""

from __future__ import annotations

import contextlib
import shutil
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path

Attempt = Callable[[Callable[[], object]], None]  # runs an action, and decides what its failure means


class DirSync:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._sent: dict[Path, tuple[int, int] | None] = {}  # size and time; None if it may be cut off
        self._replaced: dict[Path, Path] = {}  # the originals of those that were sent more than once

    def update(self, files: Mapping[Path, Path], attempt: Attempt) -> None:
        """`files` are by their names in the folder. Only what was sent from here is ever removed."""
        from concurrent.futures import ThreadPoolExecutor  # slow to import, and a local job has no use for it

        # A store has no links, so a link to a file becomes that file.
        present = {name: path for name, path in files.items() if path.is_file()}
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda name: attempt(lambda: self._remove(name)), self._sent.keys() - present))
            list(pool.map(lambda name: attempt(lambda: self._send(name, present[name])), present))

    def sent(self) -> dict[Path, list[int]]:
        """Returns each copy's size. One that was replaced also has its checksum, as sizes may be equal."""
        found = {name: [stamp[0]] for name, stamp in dict(self._sent).items() if stamp}
        for name in found.keys() & self._replaced.keys():
            with contextlib.suppress(OSError):
                found[name].append(checksum_of(self._replaced[name]))
        return {self._folder / name: facts for name, facts in found.items()}

    def _send(self, name: Path, path: Path) -> None:
        facts = path.stat()  # first, so that a file that grows meanwhile is sent again
        if name in self._replaced:  # it may have been moved since
            self._replaced[name] = path
        if self._sent.get(name) != (stamp := (facts.st_size, facts.st_mtime_ns)):
            if name in self._sent:
                self._replaced[name] = path
            self._sent[name] = None
            (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, self._folder / name)
            self._sent[name] = stamp

    def _remove(self, name: Path) -> None:
        (self._folder / name).unlink(missing_ok=True)
        del self._sent[name]
        with contextlib.suppress(OSError):  # up to the first folder that is not empty
            for parent in list(name.parents)[:-1]:
                (self._folder / parent).rmdir()


def checksum_of(file: Path) -> int:
    checksum = 0
    with file.open("rb") as stream:
        while chunk := stream.read(1 << 20):
            checksum = zlib.crc32(chunk, checksum)
    return checksum
