"""Saves a rank's shards, and makes its sharded models look plain while its results are written."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import sys
import time
from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ...graph.archive import ArchiveLayout
from ...graph.memory import Extent
from ...graph.pickler import PickledValue
from ...graph.reducers import tensors
from ...graph.reduction import RECEIVER, Invoke, Reduction, gc_paused, itself, then
from ...graph.walking import walk
from ..baseline import Baseline, Changes, Token, Update
from ..in_place import members
from ..in_place.tensors import move
from ..shipped import ShippedBytes
from . import joining
from .index import SHARDS, TENSOR, Index, Shard
from .layouts import ShardedValue, describe, dtype_name, is_sharded_tensor
from .paths import Paths, find_paths
from .plain_modules import PlainModules, is_wrapper, unwrapped

_SECONDS_FOR_THE_GPU = 5  # to run what was queued when the code was cut short
_UNREADABLE = "is sharded, and its shards are not plain tensors, so it did not come back"


class ShardSaver:
    """Finds the sharded values that `roots` hold. What it changes in them is restored when `undo` closes."""

    def __init__(
        self,
        roots: Mapping[str, Any],
        baseline: Baseline,
        rank: int,
        undo: contextlib.ExitStack,
        is_cut_short: bool,
    ) -> None:
        self._roots, self._baseline, self._undo, self._is_cut_short = roots, baseline, undo, is_cut_short
        self._rank = rank
        self._values: dict[int, ShardedValue] = {}  # by the id of the tensor, and by their own
        self._tensors: list[Any] = []  # held so that the ids aren't reused
        self.originals: dict[int, Token] = {}  # the kernel's tensor that each sharded one replaced, by id
        with gc_paused():
            self._find()

    def write(self, results: Path, values: Path, max_size: int, asked: Collection[str]) -> None:
        """Writes this rank's shards. `values` is the bundle's folder, whose bytes need not travel back."""
        if not self._values:
            return
        with gc_paused():
            paths = find_paths(self._roots, self._values)
        aliases = _paths_by_memory(paths)
        self._leave_out_large(paths, max_size + sum(each.stat().st_size for each in values.glob("*")), asked)
        records: list[PickledValue] = []
        shards, buffers = [], _Buffers(ShippedBytes(values))
        for value in dict.fromkeys(self._values.values()):
            value.number, own = len(records), paths.get(value, {})
            if not all(map(_can_be_read, value.items.values())):
                value.lost = _UNREADABLE
            # `job.result` gives this rank's own copy of a pulled tensor. A parameter's copies are equal.
            is_pulled = not value.is_parameter and not own.keys().isdisjoint(asked)
            is_saved = not value.lost and (not value.is_copy or is_pulled or self._rank == 0)
            is_saved &= bool(own) or value.layout.count == 1  # without a path, it can't be matched
            record = PickledValue(str(value.number))
            items = {name: buffers.add(record, value, name) for name in value.items} if is_saved else {}
            variable = next((name for name in own if not name.startswith("<")), "")
            place = value.place if is_saved else None
            shards.append(
                Shard(
                    value.layout,
                    place,
                    value.ranges,
                    items,
                    aliases.get(_memory_of(value), {}),
                    variable,
                    value.lost,
                )
            )
            records.append(record)
        folder = results / SHARDS / str(self._rank)
        folder.mkdir(parents=True, exist_ok=True)
        ArchiveLayout({SHARDS: records}, buffers.find_copy).write(folder)
        Index(int(os.environ.get("DTRAIN_WORLD_SIZE", 1)), shards).write(folder)

    def changes(self) -> Changes:
        """Returns the baseline's changes, in which each tensor that was sharded gets the joined elements."""
        sharded = set(self.originals.values())
        changes = self._baseline.changes(
            each for each in self._baseline.tokens.values() if each not in sharded
        )
        changes.updates.extend(
            self._update(token, self._values[key]) for key, token in self.originals.items()
        )
        return changes

    def reduce(self, tensor: object) -> Reduction:
        """Returns the reduction by which a sharded value loads as a whole one, or else NotImplemented."""
        if is_wrapper(tensor):
            return itself, (unwrapped(tensor),)
        if not (value := self._values.get(id(tensor))):
            return NotImplemented
        if value.is_state:
            return joining.state, (RECEIVER, value.number)
        if value.has_graph:
            return joining.computed, (RECEIVER, value.number)
        arguments = RECEIVER, value.number, value.is_parameter, value.requires_grad
        return then(joining.tensor, arguments, joining.fill, (value.gradient, value.attributes))

    def _find(self) -> None:
        torch = sys.modules["torch"]
        found = walk(
            [*self._roots.values(), *self._baseline.objects.values()], self._baseline.modules
        ).values()
        modules = [each for each in found if issubclass(type(each), torch.nn.Module)]
        if self._is_cut_short:
            self._avoid_blocked_streams()
        plain = PlainModules(self._undo)
        plain.make(modules, [each for each in found if issubclass(type(each), torch.optim.Optimizer)])
        for parameter, value in plain.flattened.values():
            self._add(parameter, value)
        for state in plain.states:
            self._add(state, state)
        for tensor in (each for each in found if is_sharded_tensor(type(each))):
            self._add_tensor(tensor)
        modules = [each for each in modules if not is_wrapper(each) and "_buffers" in vars(each)]
        self._find_originals([table for each in modules for table in (each._parameters, each._buffers)])
        if torch.cuda.is_initialized():
            self._leave_the_gpu(modules)

    def _add_tensor(self, tensor: Any) -> ShardedValue | None:
        with contextlib.suppress(Exception):  # the pickler refuses a sharded tensor that has no value
            if id(tensor) not in self._values:
                value = describe(tensor, self._rank, self._is_cut_short)
                if value.requires_grad and tensor.is_leaf and tensor.grad is not None:
                    value.gradient = self._add_tensor(tensor.grad) or _unreadable_like(value)
                self._add(tensor, value)
        return self._values.get(id(tensor))

    def _add(self, tensor: object, value: ShardedValue) -> None:
        self._tensors.append(tensor)
        self._values[id(tensor)] = self._values[id(value)] = value
        if value.gradient:
            self._values[id(value.gradient)] = value.gradient

    def _find_originals(self, tables: list[dict[str, Any]]) -> None:
        """Pairs each sharded parameter or buffer with the kernel's tensor whose place it has taken."""
        tokens = self._baseline.tokens
        taken = {id(each) for table in tables for each in table.values() if id(each) not in self._values}
        for table in (each for each in tables if id(each) in tokens):
            before = self._baseline.members_of(tokens[id(table)]).items
            for name, tensor in table.items():
                original = tensor if id(tensor) in tokens else before.get(name)
                value, is_free = self._values.get(id(tensor)), id(original) not in taken
                has_memory = tokens.get(id(original)) in self._baseline.memories
                if (
                    value
                    and is_free
                    and has_memory
                    and id(tensor) not in self.originals
                    and not _is_meta(value)
                ):
                    self.originals[id(tensor)] = tokens[id(original)]
                    taken.add(id(original))

    def _update(self, token: Token, value: ShardedValue) -> Update:
        before, view = self._baseline.members_of(token), self._baseline.memories[token].view
        gradient = value.gradient and Invoke(joining.gradient, value.gradient, value.layout.dtype)
        now = before._replace(
            fields={**before.fields, "requires_grad": value.requires_grad, "grad": gradient},
            attributes={**before.attributes, **value.attributes},
        )
        edits = members.compare(before, now, ())
        whole = Invoke(joining.whole, RECEIVER, value.number)
        if (list(view.shape), dtype_name(view)) == (value.layout.shape, value.layout.dtype):
            return Update(token, edits, elements=whole)
        return Update(token, edits, layout=Invoke(joining.Whole.join, whole))

    def _leave_out_large(
        self, paths: Mapping[ShardedValue, Paths], most: int, asked: Collection[str]
    ) -> None:
        """Applies --max-size by what every rank knows, so that no rank saves shards that can't be used.

        Parameters are exempt: they are the job's work, and a model is sharded because it is large.
        """
        sizes: Counter[str] = Counter()
        for value, own in paths.items():
            sizes.update(dict.fromkeys(own, 0 if _is_meta(value) else value.whole_size))
        for value, own in paths.items():
            if not value.is_parameter and all(sizes[name] > most and name not in asked for name in own):
                size = min(sizes[name] for name in own)
                value.lost = (
                    f"is sharded, with {size:,} bytes in all, which is over --max-size, so it did "
                    "not come back. Raise that, or name it in --pull, and submit again"
                )

    def _leave_the_gpu(self, modules: list[Any]) -> None:
        """Moves a sharded model's other tensors to the CPU, or to where they arrived."""
        for module in modules:
            held = [
                each
                for part in module.modules()
                for each in (*part._parameters.values(), *part._buffers.values())
            ]
            is_sharded = any(id(each) in self._values for each in held)
            for tensor in held if is_sharded else ():
                if tensor is None or id(tensor) in self._values or not tensors.is_plain(tensor):
                    continue
                memory = self._baseline.memories.get(self._baseline.tokens.get(id(tensor), ""))
                self._undo.callback(move, tensor, tensor.device)
                move(tensor, memory.view.device if memory else sys.modules["torch"].device("cpu"))

    def _avoid_blocked_streams(self) -> None:
        """Makes copies from the GPU use a new stream, if the usual one waits for a peer that has stopped."""
        cuda = sys.modules["torch"].cuda
        used = range(cuda.device_count() if cuda.is_initialized() else 0)
        deadline = time.monotonic() + _SECONDS_FOR_THE_GPU
        for device in filter(cuda.memory_allocated, used):
            while not cuda.default_stream(device).query() and time.monotonic() < deadline:
                time.sleep(0.05)
            self._undo.enter_context(cuda.stream(cuda.Stream(device)))


class _Buffers:
    """Makes the extents of shards: one for tensors that share memory, and none for what the bundle has."""

    def __init__(self, shipped: ShippedBytes) -> None:
        self._shipped = shipped
        self._extents: dict[object, Extent] = {}
        self._places: dict[Extent, tuple[int, int]] = {}  # the whole tensor's size, and the shard's offset

    def add(self, record: PickledValue, value: ShardedValue, name: str) -> Any:
        """Adds one of a value's items to its record, and returns the item's entry in the index."""
        tensor = value.items[name]
        if not sys.modules["torch"].is_tensor(tensor):
            return tensor
        entry = {"dtype": dtype_name(tensor), "shape": list(tensor.shape), "is_meta": tensor.is_meta}
        if tensor.is_meta or not tensor.numel():
            return entry
        key = _elements_of(tensor)
        size, item = tensor.numel() * tensor.element_size(), tensor.element_size()
        extent = self._extents.setdefault(
            key, Extent(tensor, size, chunks=functools.partial(_chunks, tensor))
        )
        if tensor.dim():
            offset = value.ranges[0][0][0] * math.prod(tensor.shape[1:])
            self._places[extent] = math.prod(value.layout.shape) * item, offset * item
        record.extents.append(extent)
        return {**entry, "buffer": len(record.extents) - 1}

    def find_copy(self, extent: Extent) -> tuple[str, int] | None:
        return self._shipped.find(extent, *self._places[extent]) if extent in self._places else None


def _elements_of(tensor: Any) -> Hashable:
    """Returns a key that is equal for tensors that view the same memory in the same way."""
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _memory_of(value: ShardedValue) -> Hashable:
    local = value.items.get(TENSOR)
    is_known = local is not None and tensors.is_plain(local)
    return (value.layout.group, _elements_of(local)) if is_known else value


def _paths_by_memory(paths: Mapping[ShardedValue, Paths]) -> dict[Hashable, dict[str, int]]:
    """Pools the paths of a tensor and its aliases, so that a state dict that only rank 0 took is matched."""
    pooled: dict[Hashable, dict[str, int]] = {}
    for value, own in paths.items():
        pooled.setdefault(_memory_of(value), {}).update(own.values())
    return pooled


def _unreadable_like(value: ShardedValue) -> ShardedValue:
    other = value.with_items({})
    other.lost = _UNREADABLE
    return other


def _can_be_read(item: Any) -> bool:
    return (
        not sys.modules["torch"].is_tensor(item) or item.is_meta or not item.numel() or tensors.is_plain(item)
    )


def _chunks(tensor: Any) -> Iterator[Any]:
    elements = tensors.detached(tensor).contiguous()
    yield from tensors.extent_of(elements).chunks()


def _is_meta(value: ShardedValue) -> bool:
    return bool(getattr(value.items.get(TENSOR), "is_meta", False))
