"""Unpacks a bundle's checkpoint. It is an index and contents, as bundles keep no times or links."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from ..system.files import copy_file
from .records import FILES, Entries, FileEntry, read_index


def entries_in(packed: Path) -> Entries:
    return index.changed if (index := read_index(packed)) else {}


def unpack(packed: Path, folder: Path) -> None:
    """Makes `folder` what it was when it was committed. Does nothing if there is no checkpoint."""
    for name, entry in entries_in(packed).items():
        (folder / name).unlink(missing_ok=True)  # the platform has restarted this node
        place(entry, packed / FILES / entry.digest, folder / name, copy_file)


def place(entry: FileEntry, content: Path, path: Path, copy: Callable[[Path, Path], None]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if entry.link:
        path.symlink_to(entry.link)
    else:
        copy(content, path)
        path.chmod(entry.mode & 0o777 | 0o400)
    with contextlib.suppress(NotImplementedError):
        os.utime(path, ns=(entry.mtime_ns, entry.mtime_ns), follow_symlinks=False)
