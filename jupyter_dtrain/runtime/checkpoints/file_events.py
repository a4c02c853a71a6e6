"""Reports the writes, renames and closes in a folder, in order. Uses inotify, and so needs Linux."""

from __future__ import annotations

import contextlib
import os
import struct
import threading
from pathlib import Path
from typing import NamedTuple

from .scan import MOST_FILES, state_of

_MODIFY, _CLOSE_WRITE, _OPEN, _MOVED_FROM, _MOVED_TO, _CREATE, _DELETE = 2, 8, 0x20, 0x40, 0x80, 0x100, 0x200
_OVERFLOW, _UNWATCHED, _IS_FOLDER = 0x4000, 0x8000, 0x40000000
_ARRIVALS = _MOVED_TO | _CREATE
_ALL = _MODIFY | _CLOSE_WRITE | _OPEN | _MOVED_FROM | _DELETE | _ARRIVALS
_HEADER = struct.Struct("iIII")


class FileEvent(NamedTuple):
    # One of create (an empty file), write (once each time that the file is opened), close, rename and find. A
    # find is one of several writes that were made, in unknown order, before their new folder was watched.
    kind: str
    name: str
    old_name: str = ""  # set for a rename


class FileEvents:
    def __init__(self, folder: Path) -> None:
        """Watches the folder, which need not exist yet if its parent does. Existing files give no events."""
        import ctypes

        self._folder, self._libc = folder, ctypes.CDLL(None)
        self._prefixes: dict[int, str] = {}  # the path of each watched folder, by its watch
        self._moved: dict[int, str] = {}  # old names, by the cookie that pairs the halves of a rename
        self._known: set[str] = set()
        self._in_writing: set[str] = set()
        self._found: set[str] = set()  # files listed in a new folder, perhaps before their own events
        self._events: list[FileEvent] = []
        self._lock = threading.RLock()  # one thread collects the events, and others read them
        start = getattr(self._libc, "inotify_init1", None)
        self.descriptor: int = start(os.O_NONBLOCK | os.O_CLOEXEC) if start else -1
        self.is_complete = self.descriptor >= 0  # no event has been missed
        if self.is_complete:
            self._parent = self._watch(folder.parent, _ARRIVALS)
            self._enter("")
            self._events.clear()

    def collect(self) -> bool:
        """Drains the kernel's short queue of events. Returns whether `read` has events to return."""
        with self._lock:
            while self.descriptor >= 0:
                try:
                    data, end = os.read(self.descriptor, 1 << 16), 0
                except BlockingIOError:
                    break
                while end < len(data):
                    watch, mask, cookie, length = _HEADER.unpack_from(data, end)
                    end += _HEADER.size + length
                    self._handle(watch, mask, cookie, os.fsdecode(data[end - length : end].rstrip(b"\0")))
            return bool(self._events)

    def read(self) -> list[FileEvent]:
        """Returns the events since the last call."""
        with self._lock:
            self.collect()
            events, self._events = self._events, []
        return events

    def close(self) -> None:
        with self._lock:
            if self.descriptor >= 0:
                os.close(self.descriptor)
                self.descriptor = -1

    def _handle(self, watch: int, mask: int, cookie: int, name: str) -> None:
        if mask & _OVERFLOW:
            self.is_complete = False
        elif mask & _UNWATCHED:
            self._prefixes.pop(watch, None)
        elif watch == self._parent:
            if name == self._folder.name:
                self._forget("")
                self._enter("")
        elif name and watch in self._prefixes:
            name = self._prefixes[watch] + name
            if mask & _MOVED_FROM:
                self._moved[cookie] = name
            elif mask & _MOVED_TO and cookie in self._moved:
                self._rename(self._moved.pop(cookie), name, is_folder=bool(mask & _IS_FOLDER))
            elif not mask & _IS_FOLDER:
                self._handle_file(mask, name)
            elif mask & _ARRIVALS:
                if mask & _MOVED_TO:
                    self._forget(f"{name}/")
                self._enter(f"{name}/")

    def _handle_file(self, mask: int, name: str) -> None:
        if name in self._found:
            if mask & _MODIFY:
                return
            self._found.remove(name)
            if mask & _CREATE:
                self._in_writing.add(name)
            if mask & _ARRIVALS:
                return
        if mask & _ARRIVALS:
            self._known.add(name)
            self._in_writing.discard(name)
            self._events.append(FileEvent("create", name))
            if mask & _MOVED_TO or os.path.islink(self._folder / name):
                self._events.append(FileEvent("write", name))
        elif mask & _MODIFY and name not in self._in_writing:
            self._in_writing.add(name)
            self._events.append(FileEvent("write", name))
        elif mask & _CLOSE_WRITE:
            self._in_writing.discard(name)
            self._events.append(FileEvent("close", name))
        elif mask & _DELETE:
            self._known.discard(name)

    def _rename(self, old: str, new: str, *, is_folder: bool) -> None:
        self._events.append(FileEvent("rename", new, old))
        for names in (self._known, self._in_writing, self._found):
            moved = {each for each in names if each.startswith(f"{old}/")} if is_folder else names & {old}
            names -= {*moved, new}
            names.update(new + each[len(old) :] for each in moved)
        if is_folder:
            self._enter(f"{new}/")

    def _forget(self, prefix: str) -> None:
        self._known = {name for name in self._known if not name.startswith(prefix)}

    def _enter(self, prefix: str) -> None:
        """Watches a folder and its subfolders, and reports the files written before the watch began."""
        below = [prefix]
        while below:
            folder = below.pop()
            self._prefixes[self._watch(self._folder / folder, _ALL)] = folder
            with contextlib.suppress(OSError), os.scandir(self._folder / folder) as found:
                below += [f"{folder}{each.name}/" for each in found if each.is_dir(follow_symlinks=False)]
        state = state_of(self._folder / prefix)
        self.is_complete &= len(state) <= MOST_FILES
        new = {prefix + name for name in state} - self._known
        self._known |= new
        self._found |= new
        self._events += [FileEvent("find" if len(new) > 1 else "write", name) for name in sorted(new)]

    def _watch(self, folder: Path, mask: int) -> int:
        watch: int = self._libc.inotify_add_watch(self.descriptor, os.fsencode(folder), mask)
        if watch < 0 and folder.is_dir():  # the system's limit on watches has been reached
            self.is_complete = False
        return watch
