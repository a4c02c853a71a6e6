"""Defines the files in which a rank saves its shards."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, NamedTuple

from ...system.files import write_atomically

SHARDS = "shards"  # in the results, it has a folder for each rank that holds any
TENSOR = ""  # the name of a shard's only item, unless it is an optimiser's state
_INDEX = "shards.json"

Ranges = list[tuple[int, int]]  # starts and ends


class Layout(NamedTuple):
    """Describes how a tensor is divided. It is the same on all ranks that hold a part of the tensor."""

    shape: list[int]
    dtype: str
    group: str  # names the ranks and how they divide it
    count: int  # type: ignore[assignment]  # of the shards that make up the whole
    strides: list[int] | None = None  # set if the shards are parts of the flattened tensor
    reduction: str = ""  # how shards that cover the same elements are combined
    power: float = 1  # each shard is raised to it, and the result to its inverse, as in a norm
    divisor: int = 1


class Shard(NamedTuple):
    """Describes one rank's part of a sharded value."""

    layout: Layout
    place: int | None  # which of the layout's shards it is; None if this rank has saved none
    ranges: list[Ranges]  # the indices that it covers in each dimension
    items: dict[str, Any]  # by name, a number or a tensor's dtype, shape and position among the buffers
    paths: dict[str, int]  # the digest and the length of each path from a variable to the value
    variable: str
    lost: str  # why no rank has saved it

    @property
    def is_empty(self) -> bool:
        return not all(self.ranges)


class Index(NamedTuple):
    """Lists a rank's shards. A shard's position is its number, and names its record in the archive."""

    ranks: int
    shards: list[Shard]

    def write(self, folder: Path) -> None:
        """Writes the file atomically. Call it last, since its presence means that the shards are whole."""
        write_atomically(folder / _INDEX, json.dumps(self), mode=0o666)

    @classmethod
    def read(cls, folder: Path) -> Index | None:
        if not (folder / _INDEX).exists():
            return None
        ranks, shards = json.loads((folder / _INDEX).read_bytes())
        return cls(ranks, [Shard(Layout(*layout), *rest) for layout, *rest in shards])
