"""Makes Python's own functions change a shared file once, and keeps the ranks' own folders apart.

In its own folder a rank never waits. Elsewhere, one rank makes each change while the others wait, so that
all see the same files at each line.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import io
import os
import pathlib
import shutil
import stat
import sys
import threading
from collections.abc import Iterator
from typing import Any

from ...setup import rank_folders
from ...system.files import copy_file
from .. import callers, state
from ..patching import Call, wrap
from . import places, turns
from .turns import Turn

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_RELATIVE = ("dir_fd", "src_dir_fd", "dst_dir_fd")
_own_links: set[int] = set()  # the inodes to which the code itself has made hard links
_open_descriptor = os.open


def start() -> None:
    """Wraps the functions of Python's standard library that open or change files."""
    accessor = getattr(pathlib, "_NormalAccessor", None)  # before Python 3.11, it holds functions of `os`
    wrap(builtins, "open", _open, io, accessor)
    for module, name in (("tarfile", "bltn_open"), ("bz2", "_builtin_open")):
        if hasattr(sys.modules.get(module), name):
            setattr(sys.modules[module], name, builtins.open)
    wrap(os, "open", _open_by_flags, accessor)
    for name in ("mkdir", "rmdir", "remove", "unlink", "chmod", "utime"):
        wrap(os, name, _change, accessor)
    wrap(os, "symlink", functools.partial(_change, index=1, name="dst"), accessor)
    wrap(os, "link", _link, accessor)
    wrap(os, "truncate", _truncate)
    wrap(shutil, "rmtree", _change)
    for name in ("copyfile", "copy", "copy2", "copytree"):
        wrap(shutil, name, functools.partial(_change, index=1, name="dst"))
    for name in ("rename", "replace"):
        wrap(os, name, _move, accessor)
    wrap(shutil, "move", functools.partial(_move, enters_folders=True))


def located(call: Call, index: int, name: str, *, follows_link: bool = True) -> tuple[Call, str]:
    """Returns the call as this rank must make it, and the resolved path in one of its arguments, or ""."""
    call, path = _redirected(call, index, name)
    if not path or "\0" in path or any(call.kwargs.get(each) is not None for each in _RELATIVE):
        return call, ""
    folder, last = os.path.split(path.rstrip("/"))
    if follows_link or last in ("", ".", ".."):
        return call, os.path.realpath(path)
    return call, os.path.join(os.path.realpath(folder), last)


def turn_at(place: str, *, by_any_library: bool = False) -> Turn | None:
    """Returns a turn to change a shared file, or None if each rank is to make the change by itself."""
    if places.is_shared(place) and callers.is_asked_for(place, by_any_library=by_any_library):
        return Turn(places.sharers_of(place), place)
    return None


def separate(place: str, *, keeps_content: bool) -> None:
    """Replaces a hard link in the rank's own folder, so that a write does not change other ranks' files.

    With `keeps_content`, a copy takes the link's place. Otherwise the link is only removed.
    """
    if not (places.is_own(place) and os.access(place, os.W_OK)):
        return
    facts = os.stat(place)
    if facts.st_nlink > 1 and stat.S_ISREG(facts.st_mode) and facts.st_ino not in _own_links:
        with state.local_work():
            if keeps_content:
                copy_file(place, draft := scratch_path("draft"))
                os.replace(draft, place)
            else:
                os.unlink(place)


def scratch_path(name: str) -> str:
    """Returns a path that no other thread uses, on the disk of the rank's own folder."""
    return f"{places.own_folder}/{name}-{os.getpid()}-{threading.get_ident()}"


@contextlib.contextmanager
def private_path(turn: Turn, place: str, *, is_read: bool = False, is_kept: bool = False) -> Iterator[str]:
    """Yields the path that the other ranks open in place of a shared file, and removes it afterwards.

    With `is_read`, the path has a copy of the file. With only `is_kept`, it has as many zero bytes.
    """
    path = scratch_path("private")
    try:
        if not turn.is_mine and os.path.isfile(place):
            with state.local_work():
                if is_read:
                    copy_file(place, path)
                elif is_kept:
                    with open(path, "wb") as file:
                        file.truncate(os.path.getsize(place))
        if is_read or is_kept:
            turn.exchange()  # the file must not change while it is copied
        yield path
    finally:
        with state.local_work():
            rank_folders.remove(path)


def before_read(call: Call, index: int, name: str) -> Call:
    """Returns a read as this rank must make it, after waiting for any rank that is writing the file."""
    if not (turns.has_open_writes() and callers.may_wait()):
        return _redirected(call, index, name)[0]
    call, place = located(call, index, name)
    turns.wait_for_writer(place)
    return call


def _redirected(call: Call, index: int, name: str) -> tuple[Call, str]:
    """Returns the call and its path argument, with a path into another rank's folder moved to this one's."""
    given = call.argument(index, name)
    path = os.fsdecode(given) if isinstance(given, (str, bytes, os.PathLike)) else ""
    own = places.redirected(path)
    return call if own is path else call.replacing(index, name, own), own


def _open(call: Call) -> Any:
    """Handles `open`. One rank opens a shared file for writing, and the others get a private file."""
    mode = call.argument(1, "mode", "r")
    if not isinstance(mode, str) or mode in ("rb", "r") or set(mode).isdisjoint("wax+"):
        return before_read(call, 0, "file")()
    call, place = located(call, 0, "file")
    if not (turn := turn_at(place)):
        if "x" not in mode:
            separate(place, keeps_content="w" not in mode)
        return call()
    with private_path(turn, place, is_read="+" in mode and "w" not in mode, is_kept="a" in mode) as path:
        instead = call.replacing(7, "opener", lambda _, flags: _open_descriptor(path, flags, 0o600))
        file = turn.take(call, instead)
    turns.note_open(place, file)
    return file


def _open_by_flags(call: Call) -> Any:
    """Handles `os.open`, as `_open` handles `open`."""
    flags = call.argument(1, "flags", 0)
    if not (isinstance(flags, int) and flags & _WRITES):
        return before_read(call, 0, "path")()
    call, place = located(call, 0, "path")
    is_kept = not flags & os.O_TRUNC
    if not (turn := turn_at(place)):
        if not flags & os.O_EXCL:
            separate(place, keeps_content=is_kept or not flags & os.O_CREAT)
        return call()
    with private_path(turn, place, is_read=is_kept and bool(flags & os.O_RDWR), is_kept=is_kept) as path:
        descriptor = turn.take(call, lambda: _open_descriptor(path, flags & ~os.O_EXCL | os.O_CREAT, 0o600))
    turns.note_open(place, descriptor)
    return descriptor


def _change(call: Call, index: int = 0, name: str = "path") -> Any:
    """Handles a call that changes the path in one of its arguments. One rank changes a shared path."""
    call, place = located(call, index, name, follows_link=False)
    if os.path.isdir(place) and index:  # a copy into a folder, which may be a link
        place = os.path.realpath(place)
    return turn.take(call) if (turn := turn_at(place)) else call()


def _truncate(call: Call) -> Any:
    call, place = located(call, 0, "path")
    separate(place, keeps_content=True)
    return turn.take(call) if (turn := turn_at(place)) else call()


def _link(call: Call) -> Any:
    """Handles `os.link`, and notes the code's own hard link so that `separate` leaves it."""
    call, source = located(call, 0, "src")
    if callers.may_wait() and places.is_own(source) and os.path.exists(source):
        separate(source, keeps_content=True)
        _own_links.add(os.stat(source).st_ino)
    return _change(call, 1, "dst")


def _move(call: Call, enters_folders: bool = False) -> Any:
    """Handles a rename or a move. If the target is shared, the other ranks only remove their own source."""
    call, source = located(call, 0, "src", follows_link=False)
    call, target = located(call, 1, "dst", follows_link=False)
    if enters_folders and os.path.isdir(target):
        target = os.path.join(os.path.realpath(target), os.path.basename(source))
    if turn := turn_at(target):
        sources = turn.exchange(source)
        result = turn.take(call)
        if not turn.is_mine and (places.is_own(source) or sources[turn.maker] not in (source, None)):
            with state.local_work():
                rank_folders.remove(source)
        return result
    if places.is_own(target) and (turn := turn_at(source)):
        return _move_into_own_folder(turn, call, source, target)
    return call()


def _move_into_own_folder(turn: Turn, call: Call, source: str, target: str) -> Any:
    """Copies the file on the other ranks, and then moves it on one."""
    if not turn.is_mine and os.path.lexists(source):
        with state.local_work(), contextlib.suppress(OSError):  # the move fails too, with the right error
            if os.path.isdir(source) and not os.path.islink(source):
                shutil.copytree(source, target, symlinks=True, dirs_exist_ok=True)
            else:
                pathlib.Path(target).unlink(missing_ok=True)
                shutil.copy2(source, target, follow_symlinks=False)
    turn.exchange()
    return turn.take(call)
