"""Gives the ranks of a distributed job, except rank 0, their own copies of the node's working folders.

Such a rank *repeats* rank 0's code, and what it writes in its copy is never collected. Large files are hard
links, which `distribute/effects/files.py` separates before a write.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ..system.files import copy_file, link_or_copy

PARTS = ("work", "output")  # the folders that are copied, in a node's folder
COPIES = "ranks"  # in a node's folder: holds each rank's copy
REJOINED = "rejoined"  # in a node's folder: an empty file, made once the ranks share that folder again

# A native writer may overwrite a file without separating it, so small files are copied, within these limits.
LARGEST_COPY = 16 << 20
_MOST_BYTES, _MOST_FILES = 64 << 20, 2000

Listing = dict[str, tuple[int, int, int]]  # by relative path: the type, size and modification time


class Changes(NamedTuple):
    """Lists paths in a rank's folder. A folder comes before its content."""

    written: list[str]
    removed: list[str]

    @classmethod
    def between(cls, before: Listing, after: Listing) -> Changes:
        written = [name for name, stamp in after.items() if before.get(name) != stamp]
        return cls(written, [name for name in before if name not in after])


def folder_of(rank: int, node_folder: Path) -> Path:
    return node_folder / COPIES / str(rank) if rank else node_folder


def create(node_folder: Path, ranks: Iterable[int], never_linked: Path) -> None:
    """Makes the copies. Files under `never_linked` are copied once, since a link would change their ctime."""
    shutil.rmtree(node_folder / COPIES, ignore_errors=True)  # left by an agent that was killed
    (node_folder / REJOINED).unlink(missing_ok=True)
    source, everything = node_folder, Changes(list(listing(node_folder)), [])
    for rank in filter(None, ranks):
        apply(everything, source, target := folder_of(rank, node_folder), never_linked)
        source = target


def listing(folder: Path) -> Listing:
    """Lists the working folders, from the top down. It follows no link."""
    found: Listing = {}
    folders = [part for part in PARTS if (folder / part).is_dir()]
    for parent in folders:
        found[parent] = (stat.S_IFDIR, 0, 0)
        with contextlib.suppress(OSError), os.scandir(folder / parent) as entries:
            for each in entries:
                name = f"{parent}/{each.name}"
                with contextlib.suppress(FileNotFoundError):
                    facts = each.stat(follow_symlinks=False)
                    if not stat.S_ISDIR(facts.st_mode):
                        found[name] = stat.S_IFMT(facts.st_mode), facts.st_size, facts.st_mtime_ns
                    elif each.name != "__pycache__":
                        folders.append(name)
    return found


def apply(changes: Changes, source: Path, target: Path, never_linked: Path | None = None) -> None:
    """Repeats in `target` the changes that were made in `source`."""
    for name in changes.removed:
        remove(target / name)
    copied_bytes = copied_files = 0
    for name in changes.written:
        original, copy = source / name, target / name
        with contextlib.suppress(FileNotFoundError):  # a process in the background has removed the file
            facts = original.lstat()
            if not (stat.S_ISDIR(facts.st_mode) and copy.is_dir()):
                remove(copy)
            copy.parent.mkdir(parents=True, exist_ok=True)
            if stat.S_ISDIR(facts.st_mode):
                copy.mkdir(exist_ok=True)
            elif stat.S_ISLNK(facts.st_mode):
                copy.symlink_to(moved(os.readlink(original), source, target))
            elif stat.S_ISREG(facts.st_mode):
                has_room = copied_bytes < _MOST_BYTES and copied_files < _MOST_FILES
                if (has_room and facts.st_size <= LARGEST_COPY) or never_linked in original.parents:
                    copy_file(original, copy)
                    copied_bytes, copied_files = copied_bytes + facts.st_size, copied_files + 1
                else:
                    link_or_copy(original, copy)


def moved(text: str, source: Path, target: Path) -> str:
    """Returns the text with each path into the working folders of `source` replaced by that in `target`."""
    for part in PARTS:
        text = text.replace(f"{source}/{part}", f"{target}/{part}")
    return text


def remove(path: str | Path) -> None:
    """Removes a file, link or folder, if there is one."""
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.unlink(path)
