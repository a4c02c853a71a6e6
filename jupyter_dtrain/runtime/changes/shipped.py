"""Lists the objects that travelled in a bundle, so that a job and its kernel agree on their tokens."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, NamedTuple

from ..graph.archive import INDEX, FileSpan
from ..graph.memory import Extent

OBJECTS = "objects.json"  # stored beside the bundle's values

_HEAD_SIZE = 4096
_MIN_MATCH_SIZE = 1 << 14


class Shipped(NamedTuple):
    """Describes the objects in a bundle's values, each by its token."""

    tokens: list[int]  # omits temporary objects, such as the copy that a `__getstate__` returns
    fixed: list[int]  # objects that belong to a library or the process, and are never updated
    stored: list[tuple[int, int, int, int]]  # token, file, offset and size of the elements that have no gaps
    compacted: list[int]  # arrays and tensors that have other strides in the job
    accelerated: list[int]  # tensors that are not on the kernel's CPU

    def to_json(self) -> bytes:
        return json.dumps(self._asdict(), separators=(",", ":")).encode()

    @classmethod
    def read(cls, values: Path) -> Shipped:
        if not values.is_dir():
            return cls([], [], [], [], [])
        return cls(**json.loads((values / OBJECTS).read_bytes()))

    def elements(self, values: Path) -> dict[Any, FileSpan]:
        files = json.loads((values / INDEX).read_bytes())["files"] if self.stored else []
        return {token: FileSpan(values / files[file], *span) for token, file, *span in self.stored}


class ShippedBytes:
    """Finds bytes in the bundle by their content, so that they need not travel back."""

    def __init__(self, values: Path) -> None:
        self._by_size: dict[int, set[FileSpan]] = {}
        self._heads: dict[FileSpan, bytearray] = {}
        index = json.loads((values / INDEX).read_bytes()) if values.is_dir() else {"streams": {}}
        for record in (record for stream in index["streams"].values() for record in stream):
            for file, offset, size, _ in (*record["pickle"], *record["buffers"]):
                if size >= _MIN_MATCH_SIZE:
                    span = FileSpan(values / index["files"][file], offset, size)
                    self._by_size.setdefault(size, set()).add(span)

    def find(self, extent: Extent, whole_size: int = 0, start: int = 0) -> tuple[str, int] | None:
        """Returns the file, relative to the bundle, and the offset that hold the extent's bytes.

        With `whole_size`, it looks for them at `start` within the values of that size.
        """
        wholes = self._by_size.get(whole_size or extent.size, ())
        candidates = [FileSpan(each.path, each.offset + start, extent.size) for each in wholes]
        head = bytes(next(filter(len, extent.chunks()))[:_HEAD_SIZE]) if candidates else b""
        for stored in candidates:
            if stored not in self._heads:
                self._heads[stored] = stored.read(0, _HEAD_SIZE)
            if self._heads[stored].startswith(head) and stored.matches(extent):
                return f"{stored.path.parent.name}/{stored.path.name}", stored.offset
        return None
