"""Reduces NumPy and JAX arrays."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from ..introspection import is_users, kinds_of, per_class
from ..memory import CHUNK, Extent, strided_span
from ..reduction import Reduction, Unsendable, look_up, then
from ..sender import Sender
from . import mapped_files
from .attributes import put_attributes
from .instances import is_sent_as_attributes

SHARDED = "sharded over the ranks, so no rank has all of it"
_MEMMAP_ATTRIBUTES = ("_mmap", "filename", "offset", "mode")


def reduce_ndarray(sender: Sender, array: Any) -> Reduction:
    if not has_plain_elements(type(array)) or array.dtype.hasobject:
        return NotImplemented
    as_file = mapped_files.reduce_as_file(sender, array)
    return reduce_elements(sender, array) if as_file is NotImplemented else with_attributes(array, as_file)


def reduce_elements(sender: Sender, array: Any) -> Reduction:
    """Returns a reduction that holds the elements, even if the array maps a file."""
    if not array.nbytes and not is_sent_as_attributes(type(array)):
        return NotImplemented
    sender.note_module("numpy")
    memory = sender.memory(id(array), lambda: extent_of(array)) if array.nbytes else bytearray()
    layout = memory, array.dtype, array.shape, array.strides, array.flags.writeable
    is_exact = type(array) is sys.modules["numpy"].ndarray
    return (_ndarray, layout) if is_exact else with_attributes(array, (_ndarray, (*layout, type(array))))


@per_class
def has_plain_elements(cls: type) -> bool:
    """Returns whether an array of this class consists only of its elements and its attributes."""
    plain = sys.modules["numpy"].ndarray
    hooks = ("__reduce_ex__", "__reduce__", "__setstate__")
    keeps_pickle = all(getattr(cls, name) is getattr(plain, name) for name in hooks)
    has_slots = any(vars(base).get("__slots__") for base in cls.__mro__)
    is_known = is_users(cls) or cls.__module__.partition(".")[0] == "numpy"
    return (keeps_pickle and is_known and not has_slots) or is_sent_as_attributes(cls)


def with_attributes(array: Any, reduction: Reduction) -> Reduction:
    skipped = _MEMMAP_ATTRIBUTES if isinstance(array, sys.modules["numpy"].memmap) else ()
    own = {name: each for name, each in getattr(array, "__dict__", {}).items() if name not in skipped}
    return then(reduction[0], reduction[1], put_attributes, own) if own else reduction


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
    memory: Any,
    dtype: Any,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    writeable: bool,
    cls: Any = None,
) -> Any:
    before, size = strided_span(shape, strides, dtype.itemsize)
    layout = (before, strides) if len(memory) == size else (0, None)
    plain = sys.modules["numpy"].ndarray
    array = plain.__new__(cls or plain, shape, dtype, memory, *layout)
    array.flags.writeable = writeable
    return array


def _jax_array(array: Any) -> Any:
    return look_up("jax", "device_put")(array)


@per_class
def memory_kind(cls: type) -> str | None:
    """Returns "numpy.ndarray" or "torch.Tensor" if instances of the class may have plain memory."""
    kinds = kinds_of(cls)
    if "numpy.ndarray" in kinds and has_plain_elements(cls):
        return "numpy.ndarray"
    return "torch.Tensor" if "torch.Tensor" in kinds and not hasattr(cls, "materialize") else None
