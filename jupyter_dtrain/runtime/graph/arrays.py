"""NumPy and JAX arrays."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from .memory import CHUNK, Extent, strided_span
from .parts import Reduction, Unsendable, look_up

if TYPE_CHECKING:
    from .sender import Sender

SHARDED = "sharded over the ranks, so no rank has all of it"


def reduce_ndarray(sender: Sender, array: Any) -> Reduction:
    if type(array) is not sys.modules["numpy"].ndarray or array.dtype.hasobject or not array.nbytes:
        return NotImplemented
    sender.note_module("numpy")
    memory = sender.memory(id(array), lambda: extent_of(array))
    return _ndarray, (memory, array.dtype, array.shape, array.strides, array.flags.writeable)


def reduce_jax_array(sender: Sender, array: Any) -> Reduction:
    if not (array.is_fully_addressable or array.is_fully_replicated):
        raise Unsendable(SHARDED, "Gather it first, with jax.experimental.multihost_utils.process_allgather.")
    sender.note_module("jax")
    if array.weak_type and array.is_fully_addressable:
        return NotImplemented
    return _jax_array, (sys.modules["numpy"].asarray(array),)


def extent_of(array: Any) -> Extent:
    before, size = strided_span(array.shape, array.strides, array.itemsize)
    extent = Extent(array, size, address=array.__array_interface__["data"][0] - before)
    extent.may_hold_text = array.dtype.kind in "SUV"
    if array.nbytes < size:
        extent.compact = Extent(array, array.nbytes, chunks=lambda: _elements(array))
    return extent


def _elements(array: Any) -> Iterator[bytes]:
    rows = max(1, CHUNK * len(array) // array.nbytes)
    return (array[start : start + rows].tobytes() for start in range(0, len(array), rows))


def _ndarray(
    memory: Any, dtype: Any, shape: tuple[int, ...], strides: tuple[int, ...], writeable: bool
) -> Any:
    before, size = strided_span(shape, strides, dtype.itemsize)
    layout = (before, strides) if len(memory) == size else (0, None)
    array = sys.modules["numpy"].ndarray(shape, dtype, memory, *layout)
    array.flags.writeable = writeable
    return array


def _jax_array(array: Any) -> Any:
    return look_up("jax", "device_put")(array)
