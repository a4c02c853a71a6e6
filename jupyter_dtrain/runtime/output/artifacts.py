"""Merges the files that a job's nodes wrote into one tree, and copies them out without losing any file."""

from __future__ import annotations

import itertools
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ...errors import DTrainError
from ..checkpoints.restoring import lay_out, remove_repeats
from ..protocol.folder_notes import NOTES, FileFacts
from ..protocol.launch import CHECKPOINTS
from ..system.files import are_same, copy_file, files_under
from .store import drafted


class Written(NamedTuple):
    """Describes what a job's code did in its working folder. Paths are named as artifacts are."""

    files: dict[str, str]  # maps each written file to its name in the merged tree
    folders: list[str]  # new and empty
    removed: list[str]
    facts: dict[str, FileFacts]


class Downloaded(NamedTuple):
    placed: dict[str, Path]  # where each artifact now is
    moved: dict[Path, Path]  # the new path of each existing file that was moved aside


def merge(by_node: Path, tree: Path, listing: Path | None = None) -> None:
    """Moves each node's files into `tree`. If two files of one name differ, the lower node's keeps the name.

    The newest complete checkpoint, from the store beside `by_node`, takes precedence. `listing` is written
    for `read_listing`. Safe to repeat after an interruption.
    """
    lay_out(by_node.parent, by_node, tree)
    nodes = sorted(int(name) for name in os.listdir(by_node) if name.isdigit()) if by_node.is_dir() else []
    committed = list(files_under(tree / CHECKPOINTS))
    with open(listing or os.devnull, "a", encoding="utf-8", buffering=1) as lines:

        def add(name: Path, place: Path) -> None:
            lines.write(json.dumps({"files": {str(name): str(place.relative_to(tree))}}) + "\n")

        for node, kind in itertools.product(nodes, ("output", "work", "elsewhere")):
            source, notes = by_node / str(node) / kind, by_node / str(node) / NOTES
            home = "." if kind == "work" else None  # where these files belong in the notebook's folder
            if kind == "output" and notes.exists():
                lines.write((text := notes.read_text(encoding="utf-8")) + "\n")
                home = json.loads(text).get("output")
                while home and committed:
                    add(home / committed[-1].relative_to(tree), committed.pop())
            for path in sorted(files_under(source)):
                name = path.relative_to(source)
                target = free_place(tree, name, path, f"node{node}")
                target.parent.mkdir(parents=True, exist_ok=True)
                # Checkpoint files don't go back, or the next job would resume from an uncommitted save.
                if home and (kind, name.parts[0]) != ("output", CHECKPOINTS):
                    add(home / name, target)
                path.replace(target)
    remove_repeats(by_node.parent, tree)
    shutil.rmtree(by_node, ignore_errors=True)


def read_listing(listing: Path) -> Written:
    """Reads the listing that `merge` wrote. Where nodes differ, the lower-numbered node wins."""
    written = Written({}, [], [], {})
    for line in reversed(listing.read_bytes().splitlines()) if listing.exists() else ():
        entry = json.loads(line)
        written.files.update(entry.get("files", {}))
        written.facts.update({name: FileFacts(*each) for name, each in entry.get("facts", {}).items()})
        written.folders.extend(entry.get("folders", ()))
        written.removed.extend(entry.get("removed", ()))
        for name in entry.get("by_setup", ()):  # a node's notes come before its files
            written.files.pop(name, None)
    return written


def names(tree: Path) -> list[str]:
    return sorted(str(path.relative_to(tree)) for path in files_under(tree))


def download(tree: Path, to: Path, job_id: str) -> Downloaded:
    """Copies the artifacts into a folder, moving aside any different file that has an artifact's name."""
    done = Downloaded({}, {})
    try:
        to.mkdir(parents=True, exist_ok=True)
        for name in names(tree):
            folder = free_place(to, Path(name), tree / name, job_id).parent
            target = done.placed[name] = folder / Path(name).name
            if os.path.lexists(target) and not are_same(target, tree / name):
                spellings = (folder / each for each in _spellings(target.name, f"before-{job_id}"))
                done.moved[target] = target.rename(
                    next(each for each in spellings if not os.path.lexists(each))
                )
            if not os.path.lexists(target):
                copy_whole(tree / name, target)
    except OSError as error:
        raise DTrainError(f"The files can't be written to {to}: {error}. Choose another folder.") from None
    return done


def describe(done: Downloaded, to: Path) -> list[str]:
    """Returns a sentence for each file that a download moved aside or saved under another name."""
    moved = [f"{path} was a different file, which is now {aside}." for path, aside in done.moved.items()]
    placed = ((to / name, path) for name, path in done.placed.items() if path != to / name)
    return [*moved, *(f"{usual} is taken, so the job's file is {path}." for usual, path in placed)]


def copy_whole(source: Path, target: Path) -> None:
    """Copies a file or link, so that the copy appears whole or not at all."""
    with drafted(target) as draft:
        draft.symlink_to(source.readlink()) if source.is_symlink() else copy_file(source, draft)


def free_place(tree: Path, name: Path, source: Path, tag: str) -> Path:
    """Returns `tree / name`, with `tag` added if the name is taken. The path never goes through a link."""
    place = tree
    for part in name.parts[:-1]:
        place = next(
            folder
            for folder in (place / each for each in _spellings(part, tag))
            if not os.path.lexists(folder) or (folder.is_dir() and not folder.is_symlink())
        )
    candidates = (place / each for each in _spellings(name.name, tag))
    return next(path for path in candidates if not os.path.lexists(path) or are_same(path, source))


def _spellings(name: str, tag: str) -> Iterator[str]:
    stem, extension = os.path.splitext(name)
    numbered = (f"{stem}.{tag}-{number}{extension}" for number in itertools.count(2))
    return itertools.chain([name, f"{stem}.{tag}{extension}"], numbered)
