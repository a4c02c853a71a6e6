"""Reads the parts that all nodes have stored, and puts whole checkpoints together from them.

<attempt>-<node>/files/<digest>     contents, written once
<attempt>-<node>/<number>.json      the node's part of one commit (a *generation*), written after its files
<attempt>-<node>/last.json          the node's folder when its ranks had ended
<attempt>-<node>/inherited.json     the names of the node's own files in its starting checkpoint
<attempt>-<node>/present.json       a note that the node was running when any node first wrote
<attempt>-<node>/begun.json         the names of the first files that the node wrote
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from .records import FILES, LAST, PART_PATH, CheckpointPart, Entries, folders_above
from .scan import state_of

PartsByNode = dict[int, dict[str, CheckpointPart]]  # one attempt's parts, by node and file name


class Checkpoint(NamedTuple):
    attempt: int
    time: float
    entries: Entries
    sources: dict[str, str]  # where each file's content is in the store, by its name in the folder


class CheckpointStore:
    def __init__(self, sizes: Mapping[str, int], read: Callable[[str], bytes]) -> None:
        """`sizes` lists all files in the store, by path. An agent may remove some while they are read."""
        self._sizes = sizes
        self._attempts: dict[int, PartsByNode] = {}
        self._part_paths: list[str] = []
        for path in sizes:
            with contextlib.suppress(FileNotFoundError):
                if (found := PART_PATH.fullmatch(path)) and (part := CheckpointPart.parse(read(path))):
                    by_node = self._attempts.setdefault(int(found[1]), {})
                    by_node.setdefault(int(found[2]), {})[f"{found[3]}.json"] = part
                    self._part_paths.append(path)

    @classmethod
    def at(cls, folder: Path, elsewhere: Mapping[str, int] | None = None) -> CheckpointStore:
        """Reads a folder. `elsewhere` gives the sizes of absent contents that count as present."""
        sizes = {
            path: stamp.size for path, stamp in state_of(folder, most=math.inf).items() if not stamp.is_link
        }
        return cls({**(elsewhere or {}), **sizes}, lambda path: (folder / path).read_bytes())

    def checkpoints(self) -> Iterator[Checkpoint]:
        """Yields the checkpoints of which every file has arrived, the newest first."""
        for attempt, by_node in sorted(self._attempts.items(), reverse=True):
            for parts in filter(None, [_last_parts(by_node), *_generations(by_node)]):
                if self._has_all_of(checkpoint := _combine(attempt, parts)):
                    yield checkpoint

    def last_parts(self) -> dict[int, tuple[CheckpointPart, Checkpoint]]:
        """Returns each node's last part in the latest attempt, with the files that it left in the store."""
        attempt, found = max(self._attempts, default=0), {}
        for node, parts in self._attempts.get(attempt, {}).items():
            if LAST in parts:
                own = _combine(attempt, {node: parts[LAST]._replace(kept={})})
                if self._has_all_of(own):
                    found[node] = parts[LAST], own
        return found

    def needed(self) -> list[str]:
        """Returns the paths that still matter once the attempt is over: the contents, and then the parts."""
        newest = next(self.checkpoints(), None)
        wanted = [*filter(None, [newest]), *(own for _, own in self.last_parts().values())]
        return [*sorted({path for each in wanted for path in each.sources.values()}), *self._part_paths]

    def superseded(self) -> set[str]:
        return self._sizes.keys() - set(self.needed())

    def _has_all_of(self, checkpoint: Checkpoint) -> bool:
        entries = checkpoint.entries
        return all(self._sizes.get(path) == entries[name].size for name, path in checkpoint.sources.items())


def _generations(by_node: PartsByNode) -> Iterator[dict[int, CheckpointPart]]:
    """Yields the parts of each complete generation, newest first. A finished node gives its last part."""
    retired = {node: parts[LAST] for node, parts in by_node.items() if LAST in parts and parts[LAST].whole}
    names = {name for parts in by_node.values() for name in parts if name[0].isdigit()}
    for name in sorted(names, key=lambda name: int(name.partition(".")[0]), reverse=True):
        found = {node: parts[name] for node, parts in by_node.items() if name in parts}
        if all(set(part.nodes) == found.keys() for part in found.values()):
            without = {node for part in found.values() for node in part.without}
            yield {**{node: retired[node] for node in retired.keys() - without}, **found}


def _last_parts(by_node: PartsByNode) -> dict[int, CheckpointPart]:
    """Returns the nodes' last parts if they fit together. No commit checked them, as nodes may be gone."""
    whole = {node: parts[LAST] for node, parts in by_node.items() if LAST in parts and parts[LAST].whole}
    names = {
        node: {name for part in parts.values() for name in (*part.changed, *part.unsealed)}
        for node, parts in by_node.items()
    }
    absent = by_node.keys() - whole.keys()
    covered = {name for node in whole for name in names[node]}
    if any(names[node] - covered for node in absent):  # an absent node's own files are out of date
        return {}
    if any(part.nodes and (absent or not whole.keys() >= {*part.nodes}) for part in whole.values()):
        return {}  # a node that did not end cleanly may have had files to come
    if 0 not in whole and any(part.resumed for part in whole.values()):
        return {}
    sharded = len({frozenset(names[node]) for node in whole if names[node]}) > 1
    writers = [part for node, part in whole.items() if names[node]]
    endings = {part.ending for part in writers}
    if sharded and (
        "paused" in endings or ("stopped" in endings and len({part.saves for part in writers}) > 1)
    ):
        return {}  # one node may have been a save behind the others
    for node in absent:
        deleted = sorted({name for part in by_node[node].values() for name in part.deleted})
        if whole and deleted:
            whole[node] = CheckpointPart(0, {}, {}, deleted, [])
    return whole


def _combine(attempt: int, parts: Mapping[int, CheckpointPart]) -> Checkpoint:
    """Merges the parts. A written file wins over an unchanged one, and a lower node over a higher one."""
    deleted = {name for part in parts.values() for name in part.deleted}
    layers = [(node, part.changed) for node, part in sorted(parts.items())]
    for node, part in parts.items():
        layers.append((node, {name: entry for name, entry in part.kept.items() if name not in deleted}))
    checkpoint = Checkpoint(attempt, max(part.time for part in parts.values()), {}, {})
    entries, folders = checkpoint.entries, set[str]()
    for node, layer in layers:
        for name, entry in layer.items():
            above = folders_above([name])
            if name not in entries and name not in folders and entries.keys().isdisjoint(above):
                entries[name] = entry
                folders |= above
                if not entry.link:
                    checkpoint.sources[name] = f"{attempt}-{node}/{FILES}/{entry.digest}"
    return checkpoint
