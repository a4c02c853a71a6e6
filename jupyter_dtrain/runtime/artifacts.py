"""The files that a job's nodes wrote: merged into one tree, and copied out without overwriting anything."""

from __future__ import annotations

import filecmp
import itertools
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from ..errors import DTrainError
from .checkpoints.restoring import lay_out
from .files import copy_file, files_under


def merge(by_node: Path, tree: Path) -> None:
    """Move each node's files into `tree`. Of two that differ, the lower node's keeps the name.

    The newest whole checkpoint, from the store beside `by_node`, comes before them all. Safe to repeat after
    an interruption.
    """
    lay_out(by_node.parent, by_node, tree)
    nodes = sorted(int(name) for name in os.listdir(by_node) if name.isdigit()) if by_node.is_dir() else []
    for node, kind in itertools.product(nodes, ("output", "work")):
        source = by_node / str(node) / kind
        for path in sorted(files_under(source)):
            target = _place(tree, path.relative_to(source), path, f"node{node}")
            target.parent.mkdir(parents=True, exist_ok=True)
            path.replace(target)
    shutil.rmtree(by_node, ignore_errors=True)


def names(tree: Path) -> list[str]:
    return sorted(str(path.relative_to(tree)) for path in files_under(tree))


def download(tree: Path, to: Path, job_id: str) -> dict[str, Path]:
    """Where each artifact now is. One that would replace a different file is put beside it."""
    placed = {}
    try:
        to.mkdir(parents=True, exist_ok=True)
        for name in names(tree):
            target = placed[name] = _place(to, Path(name), tree / name, job_id)
            if not os.path.lexists(target):
                _copy_whole(tree / name, target)
    except OSError as error:
        raise DTrainError(f"The files can't be written to {to}: {error}. Choose another folder.") from None
    return placed


def _copy_whole(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_symlink():
        target.symlink_to(source.readlink())
        return
    draft = target.with_name(f".dtrain-{os.getpid()}.part")
    try:
        copy_file(source, draft)
        draft.rename(target)
    finally:
        draft.unlink(missing_ok=True)


def _place(tree: Path, name: Path, source: Path, tag: str) -> Path:
    """`tree / name`, or a tagged name near it where something else is in the way. Never through a link."""
    place = tree
    for part in name.parts[:-1]:
        place = next(
            folder
            for folder in (place / each for each in _spellings(part, tag))
            if not os.path.lexists(folder) or (folder.is_dir() and not folder.is_symlink())
        )
    candidates = (place / each for each in _spellings(name.name, tag))
    return next(path for path in candidates if not os.path.lexists(path) or _same(path, source))


def _spellings(name: str, tag: str) -> Iterator[str]:
    stem, extension = os.path.splitext(name)
    numbered = (f"{stem}.{tag}-{number}{extension}" for number in itertools.count(2))
    return itertools.chain([name, f"{stem}.{tag}{extension}"], numbered)


def _same(one: Path, other: Path) -> bool:
    if one.is_symlink() or other.is_symlink():
        return one.is_symlink() and other.is_symlink() and one.readlink() == other.readlink()
    return one.is_file() and (one.samefile(other) or filecmp.cmp(one, other, shallow=False))
