"""Lays streams out in files, and loads them again. Large values get files of their own."""

from __future__ import annotations

import io
import json
import mmap
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .memory import Extent, regions
from .parts import Receiver, collector_paused

if TYPE_CHECKING:
    from .pickler import Record

INDEX = "index.json"
SMALL_VALUES = "small.bin"
Span = Sequence[int]  # file, offset, size, and whether other spans overlap it

_ALIGNMENT = 64
_OWN_FILE = 1 << 24  # for one array, so that it is stored once whatever changes around it
_WORTH_SHARING = 1 << 20  # for the rest of one value
_WORTH_MAPPING = 1 << 16


class Pack:
    """The contents of one file."""

    def __init__(self) -> None:
        self.size = 0
        self._parts: list[tuple[int, Extent]] = []

    def add(self, extent: Extent) -> int:
        padding = -self.size % _ALIGNMENT
        self._parts.append((padding, extent))
        self.size += padding + extent.size
        return self.size - extent.size

    def chunks(self) -> Iterator[Any]:
        for padding, extent in self._parts:
            yield bytes(padding)
            yield from extent.chunks()


class Layout:
    """Where each byte of some streams goes. The first pack holds all the small values."""

    def __init__(self, streams: Mapping[str, Sequence[Record]]) -> None:
        self.packs = [Pack()]
        self.sizes: dict[str, int] = {}  # by name; shared memory counts towards the first
        self._placed: dict[Extent, tuple[int, int]] = {}
        records = [record for stream in streams.values() for record in stream]
        self._regions = regions(extent for record in records for extent in record.extents)
        self._streams = {
            key: [self._describe(record) for record in stream] for key, stream in streams.items()
        }

    def index(self, files: Sequence[str]) -> bytes:
        return json.dumps({"files": files, "streams": self._streams}, separators=(",", ":")).encode()

    def write(self, folder: Path) -> None:
        files = [f"{number}.bin" for number in range(len(self.packs))]
        for name, pack in zip(files, self.packs):
            with open(folder / name, "wb") as file:
                file.writelines(pack.chunks())
        (folder / INDEX).write_bytes(self.index(files))

    def _describe(self, record: Record) -> dict[str, Any]:
        pieces = [Extent.of(piece) for piece in record.pickled]
        contents = [self._regions[extent].content for extent in record.extents]
        self.sizes[record.name] = self._place(pieces) + self._place(contents)
        buffers = []
        for extent in record.extents:
            region = self._regions[extent]
            file, offset = self._placed[region.content]
            size = extent.size if region.shared else region.content.size
            buffers.append([file, offset + region.offsets[extent], size, int(region.shared)])
        return {
            "name": record.name,
            "pickle": [[*self._placed[p], p.size, 0] for p in pieces],
            "buffers": buffers,
        }

    def _place(self, extents: list[Extent]) -> int:
        new = [extent for extent in dict.fromkeys(extents) if extent not in self._placed]
        rest = sum(extent.size for extent in new if extent.size < _OWN_FILE)
        common = self._new_pack() if rest >= _WORTH_SHARING else 0
        for extent in new:
            file = self._new_pack() if extent.size >= _OWN_FILE else common
            self._placed[extent] = file, self.packs[file].add(extent)
        return sum(extent.size for extent in new)

    def _new_pack(self) -> int:
        self.packs.append(Pack())
        return len(self.packs) - 1


class Archive:
    def __init__(self, index: bytes, contents: Callable[[str], Any], borrow: bool = True) -> None:
        """With `borrow`, large arrays stay in the buffers that `contents` gives for each file."""
        described = json.loads(index)
        self.streams: dict[str, list[dict[str, Any]]] = described["streams"]
        self._names, self._contents, self._borrow = described["files"], contents, borrow
        self._files: dict[int, memoryview] = {}
        self._copies: dict[int, memoryview] = {}

    @classmethod
    def open(cls, folder: Path, borrow: bool = True) -> Archive:
        """Files are mapped copy-on-write: processes share their pages until they write to them."""

        def mapped(name: str) -> Any:
            with open(folder / name, "rb") as file:
                return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) if file.peek(1) else bytearray()

        return cls((folder / INDEX).read_bytes(), mapped, borrow)

    def load(self, stream: str, receiver: Receiver) -> Iterator[tuple[str, Any]]:
        records = self.streams[stream]
        pieces = (self._view(span) for record in records for span in record["pickle"])
        buffers = (self._buffer(span) for record in records for span in record["buffers"])
        unpickler = _Unpickler(io.BufferedReader(_Joined(pieces)), buffers=buffers)
        unpickler.receiver = receiver
        for record in records:
            with collector_paused():
                value = unpickler.load()
            while receiver.postponed:
                receiver.postponed.pop(0)()
            yield record["name"], value

    def _view(self, span: Span) -> memoryview:
        file, offset, size, _ = span
        if file not in self._files:
            self._files[file] = memoryview(self._contents(self._names[file]))
        return self._files[file][offset : offset + size]

    def _buffer(self, span: Span) -> Any:
        view, (file, offset, size, overlaps) = self._view(span), span
        if self._borrow and (overlaps or size >= _WORTH_MAPPING):
            return view
        if not overlaps:
            return bytearray(view)
        if file not in self._copies:
            self._copies[file] = memoryview(bytearray(self._files[file]))
        return self._copies[file][offset : offset + size]


class _Unpickler(pickle.Unpickler):
    receiver: Receiver

    def persistent_load(self, stand_in: Any) -> Any:
        return self.receiver if stand_in is ... else stand_in


class _Joined(io.RawIOBase):
    def __init__(self, pieces: Iterator[memoryview]) -> None:
        self._pieces, self._rest = pieces, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or next(self._pieces, self._rest)
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size
