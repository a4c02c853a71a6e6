"""Keeps a folder in a store equal to a changing set of local files."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path

from .store import OutputStore, PathStore

Runner = Callable[[Callable[[], object]], None]  # runs an action, and decides what to do if it fails


class DirSync:
    def __init__(self, folder: OutputStore, threads: int = 8) -> None:
        self._folder, self._threads = folder, threads
        self._sent: dict[Path, tuple[int, int] | None] = {}  # size and mtime; None if the copy may be partial
        self._replaced: dict[Path, Path] = {}  # the local path of each name that was sent more than once

    def update(self, files: Mapping[Path, Path], run: Runner) -> None:
        """Sends new and changed `files`, keyed by name in the folder, and removes obsolete copies."""
        from concurrent.futures import ThreadPoolExecutor  # slow to import, and a local job has no use for it

        # A store has no links, so a link to a file becomes that file.
        present = {name: path for name, path in files.items() if path.is_file()}
        with ThreadPoolExecutor(self._threads) as pool:
            list(pool.map(lambda name: run(lambda: self._remove(name)), self._sent.keys() - present))
            list(pool.map(lambda name: run(lambda: self._send(name, present[name])), present))

    def sent(self) -> dict[Path, list[int]]:
        """Returns each copy's size, plus a checksum if the copy was replaced, as the size may not change."""
        found = {name: [stamp[0]] for name, stamp in dict(self._sent).items() if stamp}
        for name in found.keys() & self._replaced.keys():
            with contextlib.suppress(OSError):
                found[name].append(checksum_of(self._replaced[name]))
        return found

    def _send(self, name: Path, path: Path) -> None:
        facts = path.stat()  # first, so that a file that grows meanwhile is sent again
        if name in self._replaced:  # the local file may have been moved since it was sent
            self._replaced[name] = path
        if self._sent.get(name) != (stamp := (facts.st_size, facts.st_mtime_ns)):
            if name in self._sent:
                self._replaced[name] = path
            self._sent[name] = None
            (self._folder / str(name)).upload(path)
            self._sent[name] = stamp

    def _remove(self, name: Path) -> None:
        (self._folder / str(name)).remove()
        del self._sent[name]
        if isinstance(self._folder, PathStore):  # a file may take the name of a folder that is now empty
            with contextlib.suppress(OSError):
                for parent in list(name.parents)[:-1]:
                    (self._folder.path / parent).rmdir()


def checksum_of(file: Path) -> int:
    checksum = 0
    with file.open("rb") as stream:
        while chunk := stream.read(1 << 20):
            checksum = zlib.crc32(chunk, checksum)
    return checksum
