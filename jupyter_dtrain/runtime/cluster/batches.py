"""A depot is a row of numbered parcels, each written once: a line of JSON, then the bytes of its slices."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field

Slice = tuple[str, int, int, bytes]  # a path under `out`, an offset, the file's mode, and what is there


@dataclass
class State:
    """Of the whole job, as of one parcel."""

    activity: str = ""
    gone: dict[str, str] = field(default_factory=dict)  # by node: how its agent ended, or "" for well
    error: str = ""
    cancelled: bool = False
    over: bool = False  # so this is the last parcel


def name_of(number: int) -> str:
    return f"{number:06d}.parcel"


def pack(state: State, slices: Sequence[Slice]) -> bytes:
    header = {"state": asdict(state), "slices": [(*place, len(data)) for *place, data in slices]}
    return b"".join([json.dumps(header).encode(), b"\n", *(data for *_, data in slices)])


def unpack(parcel: bytes) -> tuple[State, list[Slice]]:
    """Raises `ValueError` for one that has not arrived whole."""
    start = parcel.index(b"\n") + 1
    header, slices = json.loads(parcel[:start]), []
    for path, offset, mode, size in header["slices"]:
        slices.append((path, offset, mode, parcel[start : start + size]))
        start += size
    if start != len(parcel):
        raise ValueError(f"a parcel of the job's output has {len(parcel)} bytes, where {start} were sent")
    return State(**header["state"]), slices
