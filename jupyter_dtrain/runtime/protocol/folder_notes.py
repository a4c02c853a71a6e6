"""Describes what a job's code did to its working folder, beyond what the copies of its files show."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable, Set
from pathlib import Path
from typing import Any, NamedTuple

NOTES = "notes/folder.json"  # within a node's artifacts
_TEXT = (".json", ".jsonl", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".csv", ".tsv", ".txt", ".py")
_LARGEST_TEXT = 16 << 20


class FileFacts(NamedTuple):
    time: int
    mode: int
    in_place: bool  # the code wrote into the file that was there, and did not replace it
    home: str = ""  # the job's working folder, if this is a text file that has paths into it


class FolderNotes:
    def __init__(self, folder: Path, cwd: Path) -> None:
        """Lists the folder as it is before the code runs."""
        self._folder, self._cwd = folder, os.path.realpath(cwd)
        self._before = _entries(folder)

    def describe(self, written: Set[Path], name_of: Callable[[Path], str]) -> dict[str, Any]:
        """Returns the notes. `written` are the files that differ from the bundle's, even by --setup."""
        before, now = self._before, _entries(self._folder)
        holding = {path.parent for path in now}
        made = (path for path in now.keys() - before.keys() if stat.S_ISDIR(now[path].st_mode))
        by_setup = {path for path in written if _stamp(before.get(path)) == _stamp(now.get(path))}
        return {
            "folders": sorted(name_of(path) for path in made if path not in holding),
            "removed": [name_of(path) for path in sorted(before.keys() - now.keys(), reverse=True)],
            "by_setup": sorted(map(name_of, by_setup)),
            "facts": {
                name_of(path): self._facts(path, now[path]) for path in (now.keys() & written) - by_setup
            },
        }

    def _facts(self, path: Path, now: os.stat_result) -> FileFacts:
        in_place = path in self._before and self._before[path].st_ino == now.st_ino
        is_text = stat.S_ISREG(now.st_mode) and path.suffix in _TEXT and now.st_size <= _LARGEST_TEXT
        has_paths = is_text and os.access(path, os.R_OK) and os.fsencode(self._cwd) in path.read_bytes()
        return FileFacts(now.st_mtime_ns, stat.S_IMODE(now.st_mode), in_place, self._cwd * has_paths)


def _entries(folder: Path) -> dict[Path, os.stat_result]:
    found = {}
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name != "__pycache__"]
        found.update({path: path.lstat() for path in (Path(parent, name) for name in (*folders, *names))})
    return found


def _stamp(facts: os.stat_result | None) -> object:
    return facts and (facts.st_ino, facts.st_size, facts.st_mtime_ns)
