"""Describes the memory of arrays, which travels beside the pickle stream without being copied."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

CHUNK = 1 << 23
Chunks = Callable[[], Iterable[Any]]  # returns the bytes-like pieces afresh on each call


class Extent:
    """Describes a range of bytes that a value needs."""

    def __init__(
        self, owner: object, size: int, *, address: int | None = None, chunks: Chunks | None = None
    ) -> None:
        self.owner, self.size = owner, size  # the owner keeps the memory alive
        self.address = address  # the start address in this process, used to find overlaps
        self.chunks: Chunks = chunks or (lambda: _chunks_at(address or 0, size))
        self.compact: Extent | None = None  # a strided view's elements, sent if it overlaps nothing
        self.may_hold_text = False

    @classmethod
    def of(cls, data: Any) -> Extent:
        view = memoryview(data)
        starts = range(0, len(view), CHUNK)
        extent = cls(data, view.nbytes, chunks=lambda: (view[at : at + CHUNK] for at in starts))
        extent.may_hold_text = True
        return extent


class Region:
    """Groups extents that overlap, and so must share their memory on the receiving side too."""

    def __init__(self, members: list[Extent]) -> None:
        first = members[0]
        start = first.address or 0
        self.offsets = {member: (member.address or 0) - start for member in members}
        self.shared = len(members) > 1
        size = max(offset + member.size for member, offset in self.offsets.items())
        self.content = Extent(members, size, address=start) if self.shared else first.compact or first


def regions(extents: Iterable[Extent]) -> dict[Extent, Region]:
    groups: list[list[Extent]] = []
    end = 0
    for extent in sorted(set(extents), key=lambda extent: extent.address or 0):
        if extent.address is None or not extent.size:
            groups.insert(len(groups) - 1, [extent])
            continue
        if extent.address >= end:
            groups.append([])
        groups[-1].append(extent)
        end = max(end, extent.address + extent.size)
    return {member: region for region in map(Region, groups) for member in region.offsets}


def strided_span(shape: Iterable[int], strides: Iterable[int], item_size: int) -> tuple[int, int]:
    """Returns how many bytes before its first element a strided view starts, and how many it spans."""
    reaches = [(length - 1) * stride for length, stride in zip(shape, strides)]
    return -sum(reach for reach in reaches if reach < 0), sum(map(abs, reaches)) + item_size


def _chunks_at(address: int, size: int) -> Iterator[memoryview]:
    import ctypes

    for offset in range(0, size, CHUNK):
        yield memoryview((ctypes.c_char * min(CHUNK, size - offset)).from_address(address + offset)).cast("B")
