"""Updates a tensor or a NumPy array in place, and detects whether its elements have changed.

`TensorMemory.overwrite` and `ArrayMemory.overwrite` do the writing, when `apply.apply_updates` calls them.
"""

from __future__ import annotations

import bisect
import ctypes
import hashlib
import sys
from collections.abc import Container, Iterable
from itertools import accumulate
from operator import itemgetter
from typing import Any, Generic, TypeVar

from ...graph.archive import FileSpan
from ...graph.memory import CHUNK, Extent, strided_span
from ...graph.reducers import arrays, tensors

T = TypeVar("T")


def memory_of(value: Any) -> Memory | None:
    """Returns the `Memory` of a plain tensor or array of numbers or text, and None for anything else."""
    kind = arrays.memory_kind(type(value))
    if kind == "numpy.ndarray":
        return ArrayMemory(value) if value.nbytes and not value.dtype.hasobject else None
    return TensorMemory(value) if kind and tensors.is_plain(value) else None


class Memory:
    """Refers to the memory that an array or tensor has now, even if it is given other memory later."""

    view: Any
    device: str

    def __init__(self, value: Any) -> None:
        self.value = value
        self._stored: FileSpan | None = None
        self._digest = b""

    def note_content(self, stored: FileSpan | None) -> None:
        """Records the content for `has_changed`: as the file that holds it, or else as a digest."""
        self._stored = stored
        self._digest = b"" if stored else _digest(self.content())

    def has_changed(self) -> bool:
        content = self.content()
        return not self._stored.matches(content) if self._stored else _digest(content) != self._digest

    def content(self) -> Extent:
        """Returns the bytes as they lie in memory or, if they have gaps, the elements in order."""
        extent = self.extent()
        return extent.compact or extent

    def extent(self) -> Extent:
        raise NotImplementedError

    def owner(self) -> object:
        """Returns the object that the memory belongs to, which is the same for all its views."""
        owner = self.value
        while arrays.memory_kind(type(owner)) == "numpy.ndarray" and owner.base is not None:
            owner = owner.base
        return owner.untyped_storage() if arrays.memory_kind(type(owner)) == "torch.Tensor" else owner

    def address(self) -> tuple[int, int]:
        """Returns the memory's start and end addresses on its device."""
        raise NotImplementedError

    def bytes_at(self, offset: int, size: int) -> Any:
        """Returns a flat array or tensor of bytes that shares this memory."""
        raise NotImplementedError

    def overwrite(self, stored: FileSpan) -> None:
        """Overwrites the elements in place with the stored ones."""
        raise NotImplementedError

    def new_layout(self) -> Any:
        """Returns what `set_layout` needs, if the value has been given another shape, type or memory."""
        raise NotImplementedError

    def set_layout(self, layout: Any) -> None:
        """Applies a result of `new_layout`, or restores the original layout if it is None."""
        raise NotImplementedError

    def _read_into_memory(self, stored: FileSpan) -> None:
        start, end = self.address()
        stored.read_into((ctypes.c_char * (end - start)).from_address(start))


class ArrayMemory(Memory):
    def __init__(self, array: Any) -> None:
        super().__init__(array)
        self.view, self.device = array.view(sys.modules["numpy"].ndarray), "cpu"

    def has_changed(self) -> bool:
        return self.view.flags.writeable and super().has_changed()

    def note_content(self, stored: FileSpan | None) -> None:
        if self.view.flags.writeable:
            super().note_content(stored)

    def extent(self) -> Extent:
        return arrays.extent_of(self.view)

    def address(self) -> tuple[int, int]:
        before, size = strided_span(self.view.shape, self.view.strides, self.view.itemsize)
        start = self.view.__array_interface__["data"][0] - before
        return start, start + size

    def bytes_at(self, offset: int, size: int) -> Any:
        buffer: Any = (ctypes.c_char * size).from_address(self.address()[0] + offset)
        buffer.owner = self.view
        return sys.modules["numpy"].frombuffer(buffer, "uint8")

    def overwrite(self, stored: FileSpan) -> None:
        if self.extent().compact:
            elements = sys.modules["numpy"].frombuffer(stored.read(), self.view.dtype)
            self.view[...] = elements.reshape(self.view.shape)
        elif self.view.flags.writeable:
            self._read_into_memory(stored)

    def new_layout(self) -> Any:
        layout = self.value.dtype, self.value.shape
        return None if layout == (self.view.dtype, self.view.shape) else layout

    def set_layout(self, layout: Any) -> None:
        if layout or self.new_layout():
            self.value.dtype, self.value.shape = layout or (self.view.dtype, self.view.shape)


class TensorMemory(Memory):
    """Compares and overwrites a torch tensor's elements, on any device."""

    def __init__(self, tensor: Any) -> None:
        super().__init__(tensor)
        self.view, self.device = tensors.detached(tensor), str(tensor.device)

    def has_changed(self) -> bool:
        return (self.has_moved() or tensors.is_plain(self.view)) and super().has_changed()

    def has_moved(self) -> bool:
        """Returns whether the tensor is now on another device, with the same shape and type."""
        value, view = self.value, self.view
        return bool(value.device != view.device and (value.shape, value.dtype) == (view.shape, view.dtype))

    def extent(self) -> Extent:
        """Returns the tensor's bytes. After a device move, they are its new elements in the old layout."""
        if not self.has_moved():
            return tensors.extent_of(self.view)
        moved, view = tensors.detached(self.value), self.view
        if moved.stride() != view.stride() and not tensors.extent_of(view).compact:
            moved = moved.new_empty_strided(view.shape, view.stride()).copy_(moved)
        return tensors.extent_of(moved)

    def address(self) -> tuple[int, int]:
        return self.view.data_ptr(), self.view.data_ptr() + tensors.span_of(self.view)

    def bytes_at(self, offset: int, size: int) -> Any:
        return tensors.bytes_of(self.view)[offset : offset + size]

    def overwrite(self, stored: FileSpan) -> None:
        torch = sys.modules["torch"]
        with torch.inference_mode(self.view.is_inference()):
            if tensors.extent_of(self.view).compact:
                elements = torch.frombuffer(stored.read(), dtype=self.view.dtype)
                self.view.copy_(elements.view(self.view.shape))
            elif self.device == "cpu":
                self._read_into_memory(stored)
            else:
                for start in range(0, stored.size, CHUNK):
                    piece = torch.frombuffer(stored.read(start, CHUNK), dtype=torch.uint8)
                    self.bytes_at(start, len(piece)).copy_(piece)

    def new_layout(self) -> Any:
        if self.has_moved():
            return self.value.device
        return None if _layout(self.value) == _layout(self.view) else tensors.detached(self.value)

    def set_layout(self, layout: Any) -> None:
        """Sets the shape, type and storage. A move to another device waits until after `overwrite`."""
        torch = sys.modules["torch"]
        data = layout if torch.is_tensor(layout) else self.view
        if data.is_cpu and not self.view.is_cpu:  # as from a job that had no GPU
            data = data.to(self.view.device)
        if _layout(self.value) != _layout(data):
            self.value.grad = None  # the gradient may not fit; it is set again with the other members
            self.value.data = data


def move_new_tensors(values: Iterable[Any], known: Container[int]) -> None:
    """Moves the new tensors in modules and optimisers to the device of the existing parameters."""
    if not (torch := sys.modules.get("torch")):
        return
    for value in values:
        if issubclass(type(value), torch.nn.Module):
            devices = {each.device for each in value.parameters() if id(each) in known}
            tensors = (*value.parameters(), *value.buffers())
            for tensor in tensors if len(devices) == 1 else ():
                if id(tensor) not in known:
                    move(tensor, *devices)
        elif issubclass(type(value), torch.optim.Optimizer):
            for parameter, state in vars(value).get("state", {}).items():
                for tensor in (
                    state.values() if torch.is_tensor(parameter) and isinstance(state, dict) else ()
                ):
                    # An optimiser's step counter may stay on the CPU.
                    if torch.is_tensor(tensor) and (tensor.dim() or not tensor.is_cpu):
                        move(tensor, parameter.device)


def overwrite_with(tensor: Any, elements: Any) -> None:
    with sys.modules["torch"].inference_mode(tensor.is_inference()):
        tensors.detached(tensor).copy_(elements)


def move(tensor: Any, device: Any) -> None:
    if tensor.device != device:
        gradient, tensor.grad, tensor.data = tensor.grad, None, tensor.data.to(device)
        tensor.grad = None if gradient is None else gradient.to(device)


class Addresses(Generic[T]):
    """Finds which of many labelled address ranges contains or overlaps a given `Memory`."""

    def __init__(self, labelled: Iterable[tuple[Memory, T]]) -> None:
        ranges = [(each.device, *each.address(), label) for each, label in labelled]
        ranges.sort(key=lambda row: row[:2])
        self._starts = [span[:2] for span in ranges]
        # Entry i is the range that ends last among the ranges up to i that are on the same device.
        self._farthest = list(accumulate(ranges, lambda *pair: max(pair, key=itemgetter(0, 2))))

    def holder_of(self, memory: Memory) -> tuple[T, int] | None:
        """Returns the label of a range that contains all of the memory, and the offset in it."""
        start, end = memory.address()
        found = self._reaching(memory.device, start, end)
        return found and (found[3], start - found[1])

    def overlapping(self, memory: Memory) -> T | None:
        start, end = memory.address()
        found = self._reaching(memory.device, end - 1, start + 1)
        return found[3] if found else None

    def _reaching(self, device: str, start: int, end: int) -> tuple[str, int, int, T] | None:
        index = bisect.bisect_right(self._starts, (device, start))
        found = self._farthest[index - 1] if index else None
        return found if found and found[0] == device and found[2] >= end else None


def _layout(tensor: Any) -> tuple[Any, ...]:
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _digest(extent: Extent) -> bytes:
    digest = hashlib.sha256()
    for chunk in extent.chunks():
        digest.update(chunk)
    return digest.digest()
