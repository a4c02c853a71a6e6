"""Manages one node's folder in the checkpoint store, and the node's private copies of candidates."""

from __future__ import annotations

import os
import shutil
import stat
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from ..system.files import copy_open_file, link_or_copy, write_atomically
from .records import FILES, CheckpointPart, Entries, FileEntry, digest_of, entries_in
from .scan import Stamp, State, state_of


class Changed(Exception):
    """Raised when the folder has changed from the state that was to be copied."""


class NodeCheckpointStore:
    def __init__(self, path: Path, node: int, folder: Path, packed: Path, copies: Path) -> None:
        """`folder` has just been unpacked from `packed`. `copies` holds contents until they are committed."""
        self.path, self.node, self.folder = path, node, folder
        self._packed, self._copies = packed, copies
        self.inherited, self.first = entries_in(packed), state_of(folder)
        self._known = {
            (name, stamp): self.inherited[name]
            for name, stamp in self.first.items()
            if name in self.inherited and self.inherited[name].describes(folder / name)
        }
        self._parts: dict[str, CheckpointPart] = {}

    @property
    def in_use(self) -> bool:
        return bool(self._parts)

    def written(self, state: State) -> list[str]:
        """Returns the names of the files that have changed since the start."""
        return [name for name, stamp in state.items() if self.first.get(name) != stamp]

    def take(
        self, state: State, check: Callable[[], None] | None = None, *, is_final: bool = False
    ) -> CheckpointPart:
        """Copies the files of `state` that have no copy yet, and returns the part that lists them.

        `check` is called after the copying, and raises `Changed` if the copies are useless. If `is_final`,
        nothing will write to the folder again, so hard links are enough.
        """
        written = set(self.written(state))
        wanted = {name: stamp for name, stamp in state.items() if name in written or not self.node}
        # Copy everything before computing any digest, since the job may soon save again.
        new = {
            name: stamp
            for name, stamp in wanted.items()
            if not (stamp.is_link or (name, stamp) in self._known)
        }
        one_name = {stamp: name for name, stamp in new.items()}  # hard links to one file share a copy
        drafts = {
            stamp: self._copy(name, stamp, self._copies / f"{number}.draft", is_final)
            for number, (stamp, name) in enumerate(one_name.items())
        }
        entries = {name: self._link(name, stamp) for name, stamp in wanted.items() if stamp.is_link}
        if check:
            check()
        copied = {}
        for stamp, draft in drafts.items():
            entry = copied[stamp] = FileEntry(
                digest_of(draft), *stamp[:2], stat.S_IMODE(stamp.mode), "", self.node
            )
            if not (self._copies / entry.digest).exists():
                draft.replace(self._copies / entry.digest)
        self._known.update({(name, stamp): copied[stamp] for name, stamp in new.items()})
        entries.update(
            {name: self._known[name, stamp] for name, stamp in wanted.items() if not stamp.is_link}
        )
        changed = {name: entries[name] for name in written}
        kept = {name: entries[name] for name in entries.keys() - written}
        deleted = sorted({*self.inherited, *self.first} - state.keys())
        return CheckpointPart(time.time(), changed, kept, deleted, [], bool(self.inherited or self.first))

    def note(self, names: Iterable[str], ending: str = "") -> CheckpointPart:
        """Returns a part without contents, which only names the files that the node has written."""
        return CheckpointPart(time.time(), {}, {}, [], [], bool(self.inherited), ending, tuple(names))

    def put(self, name: str, part: CheckpointPart) -> None:
        """Writes a part to the store, after the contents that it lists."""
        (self.path / FILES).mkdir(parents=True, exist_ok=True)
        for digest in _digests_of(part.entries):
            if not (self.path / FILES / digest).exists():
                folder = self._copies if (self._copies / digest).exists() else self._packed / FILES
                (self.path / "file.draft").unlink(missing_ok=True)
                link_or_copy(folder / digest, self.path / "file.draft")
                (self.path / "file.draft").replace(self.path / FILES / digest)
        write_atomically(self.path / name, part.to_json(), mode=0o666)
        self._parts[name] = part

    def clear_all_but(self, generation: str) -> None:
        """Removes all generations but the given one from the store."""
        for name in [name for name in self._parts if name[0].isdigit() and name != generation]:
            (self.path / name).unlink(missing_ok=True)
            del self._parts[name]
        _keep_only(self._parts.values(), self.path / FILES)

    def keep_copies_of(self, parts: Iterable[CheckpointPart]) -> None:
        """Removes the private copies that none of these parts needs."""
        needed = _keep_only(parts, self._copies) | _digests_of(self.inherited)
        self._known = {
            key: entry for key, entry in self._known.items() if entry.link or entry.digest in needed
        }

    def remove_copies(self) -> None:
        shutil.rmtree(self._copies, ignore_errors=True)

    def _copy(self, name: str, stamp: Stamp, draft: Path, is_final: bool) -> Path:
        self._copies.mkdir(exist_ok=True)
        draft.unlink(missing_ok=True)
        if is_final and os.lstat(self.folder / name).st_nlink == 1:
            link_or_copy(self.folder / name, draft)
            return draft
        try:
            with open(self.folder / name, "rb") as file:
                if Stamp.of(os.fstat(file.fileno())) != stamp:
                    raise Changed
                copy_open_file(file, draft)
                if Stamp.of(os.fstat(file.fileno()))[:2] != stamp[:2]:  # a rename over the file is harmless
                    raise Changed
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            raise Changed from None
        return draft

    def _link(self, name: str, stamp: Stamp) -> FileEntry:
        if (name, stamp) in self._known:
            return self._known[name, stamp]
        try:
            target = (self.folder / name).readlink()
        except OSError:
            raise Changed from None
        if target.is_relative_to(self.folder):  # the next attempt's folder has another path
            target = Path(os.path.relpath(target, (self.folder / name).parent))
        return FileEntry("", 0, stamp.mtime_ns, 0, str(target), self.node)


def _digests_of(entries: Entries) -> set[str]:
    return {entry.digest for entry in entries.values()} - {""}


def _keep_only(parts: Iterable[CheckpointPart], folder: Path) -> set[str]:
    """Removes from `folder` the contents that no part lists, and returns the digests that the parts list."""
    needed = {digest for part in parts for digest in _digests_of(part.entries)}
    for path in list(folder.glob("*")):
        if path.name not in needed:
            path.unlink()
    return needed
