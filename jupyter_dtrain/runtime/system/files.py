"""Copies, lists and writes files."""

from __future__ import annotations

import contextlib
import fcntl
import filecmp
import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_FICLONE = 0x40049409


def copy_file(source: str | Path, target: str | Path) -> None:
    """Copies a file with its times and mode, by reflink where the disk supports that."""
    try:
        with open(source, "rb") as original, open(target, "wb") as copy:
            fcntl.ioctl(copy, _FICLONE, original.fileno())
    except OSError:
        shutil.copyfile(source, target)
    shutil.copystat(source, target)


def copy_open_file(original: BinaryIO, target: Path) -> None:
    """Copies the content of an open file, even if it is renamed or deleted meanwhile."""
    with open(target, "wb") as copy:
        try:
            fcntl.ioctl(copy, _FICLONE, original.fileno())
        except OSError:
            shutil.copyfileobj(original, copy, 1 << 20)


def link_or_copy(source: Path, target: Path) -> None:
    """Makes a hard link if possible, and otherwise a copy. Use it only for a file that nobody will change."""
    try:
        os.link(source, target)
    except OSError:
        copy_file(source, target)


def files_under(folder: Path) -> Iterator[Path]:
    """Yields the files and links under a folder, such as `latest -> epoch-9`. It never follows a link."""
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name != "__pycache__"]
        for path in (Path(parent, name) for name in (*names, *folders)):
            if path.is_symlink() or path.is_file():
                yield path


def make_writable(tree: Path) -> None:
    """Makes all folders in the tree writable. A job may leave read-only ones, which can't be emptied."""
    for parent, folders, _ in os.walk(tree):
        for folder in (Path(parent, name) for name in folders):
            with contextlib.suppress(OSError):
                if not folder.is_symlink():
                    folder.chmod(stat.S_IRWXU)


def write_atomically(path: Path, content: str | bytes, mode: int = 0o600) -> None:
    """Replaces the file in one step, so that no reader sees half of it. The umask applies to `mode`."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
        draft.replace(path)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise


def log_tail(path: Path, characters: int = 2000) -> str:
    """Returns the end of a process's log for an error message, or "" if there is no such file."""
    try:
        return path.read_text(errors="replace").strip()[-characters:]
    except FileNotFoundError:
        return ""


def are_same(one: Path, other: Path) -> bool:
    if one.is_symlink() or other.is_symlink():
        return one.is_symlink() and other.is_symlink() and one.readlink() == other.readlink()
    return one.is_file() and (one.samefile(other) or filecmp.cmp(one, other, shallow=False))
