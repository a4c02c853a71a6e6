"""Sends a NumPy array that maps a file as that file, so that writes reach it on the other side too."""

from __future__ import annotations

import mmap
import os
import sys
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from ..memory import CHUNK
from ..rebasing import NO_WORKDIR
from ..reduction import RECEIVER, Receiver, Reduction, look_up
from ..sender import Sender

_SMALL_FILE = 1 << 20
_COMPARED_BYTES = 4096

# One mapping serves all its views, since each holds a file descriptor.
_mapped: WeakKeyDictionary[Receiver, dict[Any, Any]] = WeakKeyDictionary()


def file_of(array: Any) -> str | None:
    """Returns the file that a write to this array would change."""
    whole = _base_memmap(array)
    return os.fspath(whole.filename) if whole is not None and whole.mode != "r" else None


def reduce_as_file(sender: Sender, array: Any) -> Reduction:
    """Returns a reference to the mapped file, or NotImplemented if it does not travel or is too large."""
    whole = _base_memmap(array)
    if whole is None or not array.nbytes or sender.workdir == NO_WORKDIR or not _is_current(whole):
        return NotImplemented
    if whole.mode == "r" and os.path.getsize(whole.filename) > max(_SMALL_FILE, 2 * array.nbytes):
        return NotImplemented
    relative = os.path.relpath(whole.filename, sender.workdir)
    is_near = (
        not relative.startswith("../../") and os.path.commonpath([whole.filename, sender.workdir]) != "/"
    )
    if not (is_near and (path := sender.rebase(f"{sender.workdir}/{relative}"))):
        return NotImplemented
    sender.note_module("numpy")
    mapping = path, "r" if whole.mode == "r" else "r+", whole.offset, whole.nbytes
    start = array.__array_interface__["data"][0] - whole.__array_interface__["data"][0]
    layout = array.shape, array.dtype, start, array.strides, array.flags.writeable
    return _view, (RECEIVER, mapping, type(array), layout)


def mapped_if_equal(view: tuple[Any, ...], copy: Any) -> Any:
    """Returns the view that `reduce_as_file` described if the file here equals `copy`, or else `copy`."""
    path, _, offset, size = view[1]
    with suppress(OSError, ValueError):  # the file has not come back
        if os.path.getsize(path) >= offset + size:  # NumPy would extend a shorter file
            mapped = _view(*view)
            one, other = (sys.modules["numpy"].atleast_1d(each) for each in (mapped, copy))
            rows = max(1, CHUNK * len(one) // one.nbytes)
            parts = (slice(start, start + rows) for start in range(0, len(one), rows))
            if all(one[part].tobytes() == other[part].tobytes() for part in parts):
                return mapped
    return copy


def _base_memmap(array: Any) -> Any:
    """Returns the `memmap` that this array is or views, unless its writes are private."""
    numpy = sys.modules.get("numpy")
    if not (numpy and issubclass(type(array), numpy.ndarray)):
        return None
    while isinstance(array.base, numpy.ndarray):
        array = array.base
    is_mapped = isinstance(array, numpy.memmap) and type(array.base) is mmap.mmap
    return array if is_mapped and array.filename and array.mode != "c" else None


def _is_current(whole: Any) -> bool:
    """Returns whether the mapped file still exists, and has not been replaced by another of that name."""
    try:
        with open(whole.filename, "rb") as file:
            file.seek(whole.offset - whole.offset % mmap.ALLOCATIONGRANULARITY)
            size = os.fstat(file.fileno()).st_size
            if not whole.offset + whole.nbytes <= size == whole.base.size():
                return False
            return bool(file.read(min(_COMPARED_BYTES, len(whole.base))) == whole.base[:_COMPARED_BYTES])
    except (OSError, ValueError):
        return False


def _view(receiver: Receiver, mapping: tuple[Any, ...], cls: type, layout: tuple[Any, ...]) -> Any:
    numpy, known = look_up("numpy"), _mapped.setdefault(receiver, {})
    if mapping not in known:
        path, mode, offset, size = mapping
        if private := receiver.file_to_copy(path):
            path, mode = private, "r" if mode == "r" else "c"
        known[mapping] = numpy.memmap(path, "uint8", mode, offset, (size,))
    whole, (shape, dtype, start, strides, writeable) = known[mapping], layout
    array = numpy.ndarray.__new__(cls, shape, dtype, whole, start, strides)
    array.flags.writeable = writeable
    if isinstance(array, numpy.memmap):
        vars(array).update(vars(whole))
    return array
