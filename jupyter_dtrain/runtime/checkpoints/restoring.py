"""Puts the newest checkpoint in a job's `out` into a new attempt's bundle, or into the job's artifacts."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from ..protocol.launch import CHECKPOINTS
from ..system.files import are_same, files_under, link_or_copy
from .records import (
    FILES,
    INDEX,
    KEPT_FILES,
    TRAININGS,
    CheckpointPart,
    Entries,
    digest_of,
    is_for_library,
    place,
    read_index,
)
from .store import Checkpoint, CheckpointStore

Origins = tuple[str, dict[str, str]]  # a job's id, and by digest each file's path in its `out/checkpoints`

DEFERRED = "deferred.json"  # in `out`: lists the contents that were left in --staging for the next attempt

_ORIGINS = "origins.json"  # in a packed checkpoint
_SUSPECT = ".incomplete"
_KEPT = re.compile(rf"{re.escape(TRAININGS)}/(\d+)-\w+/{KEPT_FILES}/\w+/(.+)")


def restore(out: Path, into: Path, started_with: Path | None = None, job_id: str = "") -> bool:
    """Packs the newest whole checkpoint in `out`, the folder of job `job_id`, into `into` for a bundle.

    `started_with` is an earlier packed checkpoint, used if `out` has none. Returns False, and makes no
    folder, if there is no checkpoint or it is empty. Safe to repeat after an interruption.
    """
    folder = out / CHECKPOINTS
    shutil.rmtree(into, ignore_errors=True)
    store, deferred = with_deferred(out), read_deferred(out)
    for number, checkpoint in enumerate(store.checkpoints()):
        origins = {checkpoint.entries[name].digest: path for name, path in checkpoint.sources.items()}
        sources = {digest: folder / path for digest, path in origins.items() if path not in deferred}
        if _intact(sources):
            if number == 0:
                _remove_superseded(store, folder, spare=f"{checkpoint.attempt}-")
            index = CheckpointPart(checkpoint.time, checkpoint.entries, {}, [], [])
            return _pack(index, sources, (job_id, origins), into)
    if started_with and (earlier := read_index(started_with)):
        digests = [entry.digest for entry in earlier.changed.values() if not entry.link]
        if _intact(sources := {digest: started_with / FILES / digest for digest in digests}):
            return _pack(earlier, sources, origins_of(started_with), into)
    return False


def origins_of(packed: Path) -> Origins:
    """Returns where a packed checkpoint was first stored, so that a backend can pass it by reference."""
    try:
        job_id, paths = json.loads((packed / _ORIGINS).read_bytes())
    except FileNotFoundError:
        return "", {}
    return job_id, paths


def read_deferred(out: Path) -> dict[str, tuple[int, str]]:
    """Returns, by path, the size and the store of each checkpoint content that has yet to be downloaded."""
    return dict(json.loads((out / DEFERRED).read_bytes())) if (out / DEFERRED).exists() else {}


def with_deferred(out: Path) -> CheckpointStore:
    """Returns the job's checkpoints as if the deferred contents had been downloaded."""
    return CheckpointStore.at(
        out / CHECKPOINTS, {path: size for path, (size, _) in read_deferred(out).items()}
    )


def deferrable(store: CheckpointStore) -> set[str]:
    """Returns the paths of the newest checkpoint's contents that `hand_back_uncommitted` does not need."""
    if not (newest := next(store.checkpoints(), None)):
        return set()
    uncommitted = {
        path
        for _, own in store.last_parts().values()
        for name, path in own.sources.items()
        if own.entries[name] != newest.entries.get(name)
    }
    return set(newest.sources.values()) - uncommitted


def lay_out(out: Path, by_node: Path, tree: Path) -> None:
    """Puts the newest whole checkpoint into `tree` as named files, before the nodes' artifacts are merged."""
    folder = out / CHECKPOINTS
    store = CheckpointStore.at(folder)
    if checkpoint := next(store.checkpoints(), None):
        _place_all(checkpoint, folder, tree / CHECKPOINTS)
        if {entry.node for entry in checkpoint.entries.values()} - store.last_parts().keys():
            _place_lost(checkpoint, folder, by_node, tree)
    _hand_back(store, checkpoint, folder, by_node)
    _remove_superseded(store, folder)


def remove_repeats(out: Path, tree: Path) -> None:
    """Removes from `attempt-N/` the libraries' checkpoints that were put back, and are in `tree` again."""
    earlier = [(folder, path) for folder in tree.glob("attempt-*") for path in files_under(folder)]
    if not earlier or not (checkpoint := next(CheckpointStore.at(out / CHECKPOINTS).checkpoints(), None)):
        return
    kept = tuple({f"/{path}" for _, path in _kept_for_libraries(checkpoint).values()})
    for folder, path in earlier:
        again = tree / path.relative_to(folder)
        if str(path).endswith(kept) and are_same(again, path):
            path.unlink()
            with contextlib.suppress(OSError):
                os.removedirs(path.parent)


def hand_back_uncommitted(out: Path, by_node: Path) -> None:
    """Adds uncommitted checkpoint files to each node's artifacts, and marks any that may be cut short."""
    store = with_deferred(out)
    _hand_back(store, next(store.checkpoints(), None), out / CHECKPOINTS, by_node)


def _hand_back(store: CheckpointStore, checkpoint: Checkpoint | None, folder: Path, by_node: Path) -> None:
    last_parts = store.last_parts()
    committed = checkpoint.entries if checkpoint else {}
    for node, (_, own) in last_parts.items():
        others = {name: entry for name, entry in own.entries.items() if entry != committed.get(name)}
        _place_all(own._replace(entries=others), folder, by_node / str(node) / "output" / CHECKPOINTS)
    for left in by_node.glob(f"*/output/{CHECKPOINTS}"):
        node_name = left.parents[1].name
        last = last_parts.get(int(node_name)) if node_name.isdigit() else None
        was_killed = last[0].ending == "torn" if last else any(folder.glob(f"*-{node_name}"))
        if was_killed and not left.is_symlink():
            _mark_suspects(left, committed)


def _intact(sources: Mapping[str, Path]) -> bool:
    return all(path.is_file() and digest_of(path) == digest for digest, path in sources.items())


def _pack(index: CheckpointPart, sources: Mapping[str, Path], origins: Origins, into: Path) -> bool:
    if not index.changed:
        return False
    (into / FILES).mkdir(parents=True)
    for digest, source in sources.items():
        link_or_copy(source, into / FILES / digest)
    (into / _ORIGINS).write_text(json.dumps(origins))
    (into / INDEX).write_bytes(index.to_json())
    return True


def _place_all(checkpoint: Checkpoint, store: Path, folder: Path) -> None:
    for name, entry in checkpoint.entries.items():
        if not (is_for_library(name) or os.path.lexists(folder / name)):
            place(entry, store / checkpoint.sources.get(name, ""), folder / name, link_or_copy)


def _place_lost(checkpoint: Checkpoint, store: Path, by_node: Path, tree: Path) -> None:
    """Places the libraries' files whose originals were lost with a node, in `training-1/` and so on."""
    arrived = [str(path) for folder in (by_node, tree) for path in files_under(folder)]
    for name, (number, path) in _kept_for_libraries(checkpoint).items():
        entry, target = checkpoint.entries[name], tree / CHECKPOINTS / f"training-{number + 1}" / path
        if not (any(each.endswith(f"/{path}") for each in arrived) or os.path.lexists(target)):
            place(entry, store / checkpoint.sources.get(name, ""), target, link_or_copy)


def _kept_for_libraries(checkpoint: Checkpoint) -> dict[str, tuple[int, str]]:
    """Returns, by name, the number of each such file's training, and its path in the library's folder."""
    matches = (_KEPT.fullmatch(name) for name in checkpoint.entries)
    return {found[0]: (int(found[1]), found[2]) for found in matches if found}


def _mark_suspects(folder: Path, entries: Entries) -> None:
    """Renames a killed node's files to *.incomplete, except those that match the committed `entries`."""
    for path in list(files_under(folder)):
        if not path.is_symlink() and path.suffix != _SUSPECT:
            entry = entries.get(str(path.relative_to(folder)))
            if not (entry and entry.size == path.stat().st_size and entry.digest == digest_of(path)):
                path.replace(path.with_name(path.name + _SUSPECT))


def _remove_superseded(store: CheckpointStore, folder: Path, spare: str = "/") -> None:
    """Removes the files that no checkpoint needs, except those whose paths start with `spare`."""
    for path in store.superseded():
        if not path.startswith(spare):
            (folder / path).unlink(missing_ok=True)
