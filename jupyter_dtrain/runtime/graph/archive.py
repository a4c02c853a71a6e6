"""Writes pickle streams to files, and loads them again. Large values get files of their own."""

from __future__ import annotations

import io
import json
import mmap
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from .memory import Extent, regions
from .moved import present_name
from .reduction import Receiver, gc_paused

if TYPE_CHECKING:
    from .pickler import PickledValue

INDEX = "index.json"
SMALL_VALUES = "small.bin"
Span = Sequence[int]  # file, offset, size, and whether other spans overlap it

_ALIGNMENT = 64
_MIN_OWN_FILE = 1 << 24  # an array this large gets its own file, which later bundles can share
_MIN_VALUE_FILE = 1 << 20  # a value's remaining bytes get their own file if they are this many
_MIN_MAPPED = 1 << 16
_COMPARE_CHUNK = 1 << 18  # small enough to stay in the processor's cache


class FileSpan(NamedTuple):
    path: Path
    offset: int
    size: int

    def check(self) -> None:
        if self.path.stat().st_size < self.offset + self.size:
            raise OSError(f"{self.path} is cut short")

    def read(self, start: int = 0, most: int | None = None) -> bytearray:
        data = bytearray(min(self.size - start, self.size if most is None else most))
        self.read_into(data, start)
        return data

    def read_into(self, buffer: Any, start: int = 0) -> None:
        with open(self.path, "rb") as file:
            file.seek(self.offset + start)
            file.readinto(buffer)

    def matches(self, extent: Extent) -> bool:
        """Returns whether the range holds the extent's bytes. It stops at the first difference."""
        if extent.size != self.size:
            return False
        with open(self.path, "rb", buffering=0) as file:
            file.seek(self.offset)
            pieces = (
                memoryview(chunk)[start : start + _COMPARE_CHUNK]
                for chunk in extent.chunks()
                for start in range(0, len(chunk), _COMPARE_CHUNK)
            )
            buffer = bytearray(min(_COMPARE_CHUNK, self.size))
            for piece in pieces:
                buffer = buffer if len(buffer) == len(piece) else bytearray(len(piece))
                if file.readinto(buffer) != len(piece) or buffer != piece:
                    return False
        return True


class Pack:
    """Holds the extents that make up one file."""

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


class ArchiveLayout:
    """Decides the file and offset of each byte of some streams. Small values share the first pack."""

    def __init__(
        self,
        streams: Mapping[str, Sequence[PickledValue]],
        find_copy: Callable[[Extent], tuple[str, int] | None] = lambda extent: None,
    ) -> None:
        """Lays out the streams. `find_copy` gives the file and offset of bytes that the receiver has."""
        self.packs = [Pack()]
        self._find_copy = find_copy
        self._others: list[str] = []  # the files that `find_copy` named, numbered from -1 down
        self.sizes: dict[str, int] = {}  # bytes by value name; shared memory counts for its first holder
        self._placed: dict[Extent, tuple[int, int]] = {}
        records = [record for stream in streams.values() for record in stream]
        self._regions = regions(extent for record in records for extent in record.extents)
        self._streams = {key: list(map(self._describe, stream)) for key, stream in streams.items()}

    def index(self, files: Sequence[str]) -> bytes:
        described = {"files": [*files, *reversed(self._others)], "streams": self._streams}
        return json.dumps(described, separators=(",", ":")).encode()

    def place_of(self, extent: Extent) -> tuple[int, int] | None:
        """Returns an extent's file and offset, or None if it was left out or written compacted."""
        region = self._regions.get(extent)
        if region is None or region.content is extent.compact:
            return None
        file, offset = self._placed[region.content]
        return file, offset + region.offsets[extent]

    def write(self, folder: Path) -> None:
        files = [f"{number}.bin" for number in range(len(self.packs))]
        for name, pack in zip(files, self.packs):
            with open(folder / name, "wb") as file:
                file.writelines(pack.chunks())
        (folder / INDEX).write_bytes(self.index(files))

    def _describe(self, record: PickledValue) -> dict[str, Any]:
        pieces = [Extent.of(piece) for piece in record.pickled]
        contents = [self._regions[extent].content for extent in record.extents]
        self.sizes[record.name] = self._place(pieces) + self._place(contents)
        buffers = []
        for extent in record.extents:
            region = self._regions[extent]
            file, offset = self._placed[region.content]
            size = extent.size if region.shared else region.content.size
            buffers.append([file, offset + region.offsets[extent], size, int(region.shared)])
        spans = [[*self._placed[piece], piece.size, 0] for piece in pieces]
        return {"name": record.name, "pickle": spans, "buffers": buffers}

    def _place(self, extents: list[Extent]) -> int:
        for extent in extents:
            if extent not in self._placed and (copy := self._find_copy(extent)):
                self._others += [copy[0]] * (copy[0] not in self._others)
                self._placed[extent] = -1 - self._others.index(copy[0]), copy[1]
        new = [extent for extent in dict.fromkeys(extents) if extent not in self._placed]
        rest = sum(extent.size for extent in new if extent.size < _MIN_OWN_FILE)
        common = self._new_pack() if rest >= _MIN_VALUE_FILE else 0
        for extent in new:
            file = self._new_pack() if extent.size >= _MIN_OWN_FILE else common
            self._placed[extent] = file, self.packs[file].add(extent)
        return sum(extent.size for extent in new)

    def _new_pack(self) -> int:
        self.packs.append(Pack())
        return len(self.packs) - 1


class Archive:
    """Loads the streams that an `ArchiveLayout` wrote."""

    def __init__(self, index: bytes, contents: Callable[[str], Any], borrow: bool = True) -> None:
        """Reads the index. `contents` returns a file's bytes, which large arrays share if `borrow`."""
        described = json.loads(index)
        self.streams: dict[str, list[dict[str, Any]]] = described["streams"]
        self.files, self._contents, self._borrow = described["files"], contents, borrow
        self._files: dict[int, memoryview] = {}
        self._copies: dict[int, memoryview] = {}

    @classmethod
    def open(cls, folder: Path, borrow: bool = True) -> Archive:
        return cls((folder / INDEX).read_bytes(), lambda name: mapped(folder / name), borrow)

    def load(self, stream: str, receiver: Receiver, kind: Any = None) -> dict[str, Any]:
        """Returns the stream's values by name. `kind` is the class of the unpickler.

        Each variable is bound in the receiver's namespace at once, since loading the next may read it.
        """
        records = self.streams[stream]
        pieces = (self._view(span) for record in records for span in record["pickle"])
        buffers = (self._buffer(span) for record in records for span in record["buffers"])
        unpickler = self.unpickler = (kind or Unpickler)(
            io.BufferedReader(_JoinedReader(pieces)), buffers=buffers
        )
        unpickler.receiver = receiver
        values = {}
        for name in (record["name"] for record in records):
            with gc_paused():
                values[name] = unpickler.load()
            while receiver.postponed:
                receiver.postponed.pop(0)()
            if not name.startswith("<"):
                receiver.namespace[name] = values[name]
        return values

    def _view(self, span: Span) -> memoryview:
        file, offset, size, _ = span
        if file not in self._files:
            self._files[file] = memoryview(self._contents(self.files[file]))
        return self._files[file][offset : offset + size]

    def _buffer(self, span: Span) -> Any:
        view, (file, offset, size, overlaps) = self._view(span), span
        if self._borrow and (overlaps or size >= _MIN_MAPPED):
            return view
        if not overlaps:
            return bytearray(view)
        if file not in self._copies:
            self._copies[file] = memoryview(bytearray(self._files[file]))
        return self._copies[file][offset : offset + size]


def mapped(path: Path) -> Any:
    """Maps the file copy-on-write: processes share its pages until they write to them."""
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) if file.peek(1) else bytearray()


class UnpicklerHooks:
    """Resolves what `Pickler.persistent_id` wrote, and the modules that have moved."""

    receiver: Receiver

    def persistent_load(self, stand_in: Any) -> Any:
        if type(stand_in) is tuple and stand_in[0] is ...:
            return self.receiver.look_up(stand_in[1])
        return self.receiver if stand_in is ... else stand_in

    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(*present_name(module, name))  # type: ignore[misc]


class Unpickler(UnpicklerHooks, pickle.Unpickler):
    pass


class _JoinedReader(io.RawIOBase):
    """Reads several buffers as one file."""

    def __init__(self, pieces: Iterator[memoryview]) -> None:
        self._pieces, self._rest = pieces, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or next(self._pieces, self._rest)
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size
