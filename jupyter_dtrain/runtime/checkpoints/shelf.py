"""One node's folder in the store: it fills it, has it sent on, and clears what is superseded."""

from __future__ import annotations

import os
import stat
import time
from pathlib import Path

from ..files import copy_open_file, link_or_copy
from .looking import Stamp, State, state_of
from .packing import entries_in
from .records import FILES, Entries, Entry, Part, digest_of


class Changed(Exception):
    """The folder is no longer as it was to be sealed."""


class Shelf:
    def __init__(self, path: Path, node: int, folder: Path, packed: Path) -> None:
        """`folder` has just been unpacked from `packed`."""
        self.path, self.node, self.folder, self._packed = path, node, folder, packed
        self.inherited = entries_in(packed)
        self._known = {
            name: (stamp, self.inherited[name])
            for name, stamp in state_of(folder).items()
            if name in self.inherited and self.inherited[name].describes(folder / name)
        }
        self._parts: dict[str, Part] = {}

    @property
    def in_use(self) -> bool:
        return bool(self._parts)

    def take(self, state: State, *, for_good: bool = False) -> Part:
        """Copies what it lacks. `for_good`, nothing will write there again, so a link will do."""
        (self.path / FILES).mkdir(parents=True, exist_ok=True)
        # All copies come before all digests, since the job may soon save again.
        drafts = {
            name: self._copy(name, stamp, self.path / f"{number}.draft", for_good)
            for number, (name, stamp) in enumerate(state.items())
            if not stamp.is_link and not self._has(name, stamp)
        }
        for name, draft in drafts.items():
            stamp = state[name]
            entry = Entry(digest_of(draft), *stamp[:2], stat.S_IMODE(stamp.mode), "", self.node)
            if not (self.path / FILES / entry.digest).exists():
                draft.replace(self.path / FILES / entry.digest)
            draft.unlink(missing_ok=True)
            self._known[name] = stamp, entry
        self._known = {name: known for name, known in self._known.items() if name in state}
        return self._part_of({name: self._entry(name, stamp) for name, stamp in state.items()})

    def note(self, names: list[str], ending: str = "") -> Part:
        """A part that only says which names the node has written."""
        return Part(time.time(), {}, {}, [], [], bool(self.inherited), ending, tuple(names))

    def put(self, name: str, part: Part) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        (self.path / "part.draft").write_bytes(part.to_json())
        (self.path / "part.draft").replace(self.path / name)
        self._parts[name] = part

    def clear_all_but(self, generation: str) -> None:
        for name in [name for name in self._parts if name[0].isdigit() and name != generation]:
            (self.path / name).unlink(missing_ok=True)
            del self._parts[name]
        needed = {entry.digest for part in self._parts.values() for entry in part.entries.values()}
        for path in [*self.path.glob("*.draft"), *self.path.glob(f"{FILES}/*")]:
            if path.name not in needed:
                path.unlink()

    def _has(self, name: str, stamp: Stamp) -> bool:
        known, entry = self._known.get(name, (None, None))
        if not entry or known != stamp:
            return False
        return entry == self.inherited.get(name) or (self.path / FILES / entry.digest).exists()

    def _copy(self, name: str, stamp: Stamp, draft: Path, for_good: bool) -> Path:
        draft.unlink(missing_ok=True)
        if for_good and os.lstat(self.folder / name).st_nlink == 1:
            link_or_copy(self.folder / name, draft)
            return draft
        try:
            with open(self.folder / name, "rb") as file:
                if Stamp.of(os.fstat(file.fileno())) != stamp:
                    raise Changed
                copy_open_file(file, draft)
                if Stamp.of(os.fstat(file.fileno()))[:2] != stamp[:2]:  # it may have been replaced, though
                    raise Changed
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            raise Changed from None
        return draft

    def _entry(self, name: str, stamp: Stamp) -> Entry:
        if not stamp.is_link:
            return self._known[name][1]
        try:
            target = (self.folder / name).readlink()
        except OSError:
            raise Changed from None
        if target.is_relative_to(self.folder):  # the next node's folder is elsewhere
            target = Path(os.path.relpath(target, (self.folder / name).parent))
        inherited = self.inherited.get(name)
        if inherited and inherited.link == str(target):
            return inherited
        return Entry("", 0, stamp.mtime_ns, 0, str(target), self.node)

    def _part_of(self, entries: Entries) -> Part:
        changed = {name: entry for name, entry in entries.items() if entry != self.inherited.get(name)}
        kept = {} if self.node else {name: entries[name] for name in entries.keys() - changed.keys()}
        for entry in kept.values():
            if not entry.link and not (self.path / FILES / entry.digest).exists():
                link_or_copy(self._packed / FILES / entry.digest, self.path / "kept.draft")
                (self.path / "kept.draft").replace(self.path / FILES / entry.digest)
        deleted = sorted(self.inherited.keys() - entries.keys())
        return Part(time.time(), changed, kept, deleted, [], bool(self.inherited))
