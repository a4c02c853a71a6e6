"""Copying and listing files."""

from __future__ import annotations

import fcntl
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_FICLONE = 0x40049409


def copy_file(source: str | Path, target: str | Path) -> None:
    """Copy with times and mode, by reflink where the disk can."""
    try:
        with open(source, "rb") as original, open(target, "wb") as copy:
            fcntl.ioctl(copy, _FICLONE, original.fileno())
    except OSError:
        shutil.copyfile(source, target)
    shutil.copystat(source, target)


def copy_open_file(original: BinaryIO, target: Path) -> None:
    """Only its content, whatever becomes of its name meanwhile."""
    with open(target, "wb") as copy:
        try:
            fcntl.ioctl(copy, _FICLONE, original.fileno())
        except OSError:
            shutil.copyfileobj(original, copy, 1 << 20)


def link_or_copy(source: Path, target: Path) -> None:
    """For a file that nobody will change."""
    try:
        os.link(source, target)
    except OSError:
        copy_file(source, target)


def files_under(folder: Path) -> Iterator[Path]:
    """Files and links, such as `latest -> epoch-9`. Links are never followed."""
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name != "__pycache__"]
        for path in (Path(parent, name) for name in (*names, *folders)):
            if path.is_symlink() or path.is_file():
                yield path
