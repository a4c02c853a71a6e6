"""From the store into a new attempt's bundle, and into an ended job's artifacts."""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from ..protocol.launch import CHECKPOINTS
from ..system.files import files_under, link_or_copy
from .packing import place
from .records import FILES, INDEX, CheckpointPart, Entries, digest_of, read_index
from .store import Checkpoint, CheckpointStore

_SUSPECT = ".incomplete"


def restore(out: Path, into: Path, started_with: Path | None = None) -> bool:
    """Pack the newest checkpoint that has arrived whole in `out`, from any attempt, for a bundle.

    `started_with` is one that was packed before, and serves if there is no other. False, and no folder, if
    there is none or it is empty. Safe to repeat after an interruption.
    """
    folder = out / CHECKPOINTS
    shutil.rmtree(into, ignore_errors=True)
    store = CheckpointStore.at(folder)
    for number, checkpoint in enumerate(store.checkpoints()):
        sources = {checkpoint.entries[name].digest: folder / at for name, at in checkpoint.sources.items()}
        if _intact(sources):
            if number == 0:
                _remove_superseded(store, folder, spare=f"{checkpoint.attempt}-")
            return _pack(CheckpointPart(checkpoint.time, checkpoint.entries, {}, [], []), sources, into)
    if started_with and (index := read_index(started_with)):
        digests = [entry.digest for entry in index.changed.values() if not entry.link]
        if _intact(sources := {digest: started_with / FILES / digest for digest in digests}):
            return _pack(index, sources, into)
    return False


def lay_out(out: Path, by_node: Path, tree: Path) -> None:
    """Before the nodes' files are merged into `tree`: the newest whole checkpoint gets the proper names."""
    folder = out / CHECKPOINTS
    store = CheckpointStore.at(folder)
    if checkpoint := next(store.checkpoints(), None):
        _place_all(checkpoint, folder, tree / CHECKPOINTS)
    _hand_back(store, checkpoint, folder, by_node)
    _remove_superseded(store, folder)


def hand_back_uncommitted(out: Path, by_node: Path) -> None:
    """Puts among each node's files those that it stored in vain, and marks those that may be cut short."""
    folder = out / CHECKPOINTS
    store = CheckpointStore.at(folder)
    _hand_back(store, next(store.checkpoints(), None), folder, by_node)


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


def _pack(index: CheckpointPart, sources: Mapping[str, Path], into: Path) -> bool:
    if not index.changed:
        return False
    (into / FILES).mkdir(parents=True)
    for digest, source in sources.items():
        link_or_copy(source, into / FILES / digest)
    (into / INDEX).write_bytes(index.to_json())
    return True


def _place_all(checkpoint: Checkpoint, store: Path, folder: Path) -> None:
    for name, entry in checkpoint.entries.items():
        if not os.path.lexists(folder / name):
            place(entry, store / checkpoint.sources.get(name, ""), folder / name, link_or_copy)


def _mark_suspects(folder: Path, entries: Entries) -> None:
    """Of a node that was killed, only what has been committed is known to be whole."""
    for path in list(files_under(folder)):
        if not path.is_symlink() and path.suffix != _SUSPECT:
            entry = entries.get(str(path.relative_to(folder)))
            if not (entry and entry.size == path.stat().st_size and entry.digest == digest_of(path)):
                path.replace(path.with_name(path.name + _SUSPECT))


def _remove_superseded(store: CheckpointStore, folder: Path, spare: str = "/") -> None:
    """`spare` is how the paths start that stay all the same."""
    for path in store.superseded():
        if not path.startswith(spare):
            (folder / path).unlink(missing_ok=True)
