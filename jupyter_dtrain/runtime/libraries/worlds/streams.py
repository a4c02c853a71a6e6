"""Shares out the batches of an `IterableDataset`, all of which Lightning would give to every rank."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

from ...graph.reduction import itself


class SharedStream:
    """Replaces a loader. Every rank reads all its batches, and keeps one of every `ranks`."""

    def __init__(self, loader: Any, rank: int, ranks: int) -> None:
        self._loader, self._rank, self._ranks = loader, rank, ranks

    def __iter__(self) -> Iterator[Any]:
        batches = iter(self._loader)
        while step := list(itertools.islice(batches, self._ranks)):
            yield step[self._rank % len(step)]  # the last step repeats batches, so that no rank waits

    def __len__(self) -> int:
        return math.ceil(len(self._loader) / self._ranks)  # raises TypeError if the dataset has no length

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __reduce__(self) -> Any:
        return itself, (self._loader,)
