"""Describes a rank's part of a sharded tensor from what the rank knows, without asking its peers."""

from __future__ import annotations

import math
from typing import Any

from ...graph.introspection import kinds_of, per_class
from ...graph.reducers.arrays import SHARDED
from ...graph.reduction import Unsendable
from .index import TENSOR, Layout, Ranges

_REDUCTIONS = {"sum": "add", "avg": "add", "product": "mul", "max": "maximum", "min": "minimum"}
_INTERNAL_ATTRIBUTES = ("_is_param", "_fsdp_", "_local_tensor", "_spec", "_dynamo_")


class ShardedValue:
    """Stands for a whole tensor, or for an optimiser's state of one, and holds this rank's part of it."""

    def __init__(self, layout: Layout, place: int | None, ranges: list[Ranges], items: dict[str, Any]):
        self.layout, self.place, self.ranges, self.items = layout, place, ranges, items
        self.is_copy = False  # another rank has the same part, and saves it
        self.is_state = self.is_parameter = self.requires_grad = self.has_graph = False
        self.gradient: ShardedValue | None = None
        self.attributes: dict[str, Any] = {}
        self.lost = ""
        self.number = -1  # its position in the rank's index

    def with_items(self, items: dict[str, Any]) -> ShardedValue:
        """Returns another value that is divided in the same way."""
        other = ShardedValue(self.layout, self.place, self.ranges, items)
        other.is_copy = self.is_copy
        return other

    @property
    def whole_size(self) -> int:
        tensors = (each for each in self.items.values() if hasattr(each, "element_size"))
        sizes = (each.element_size() for each in tensors if each.dim() or not self.is_state)
        return int(math.prod(self.layout.shape) * sum(sizes))


@per_class
def is_sharded_tensor(cls: type) -> bool:
    return not {"torch.DTensor", "torch.ShardedTensor"}.isdisjoint(kinds_of(cls))


def describe(tensor: Any, rank: int, is_cut_short: bool) -> ShardedValue:
    """Returns the value of a `DTensor` or a `ShardedTensor`, without its gradient."""
    if "torch.DTensor" not in kinds_of(type(tensor)):
        return _of_sharded_tensor(tensor)
    value = _of_dtensor(tensor, rank, is_cut_short)
    value.is_parameter = bool(getattr(tensor, "_is_param", False))
    value.requires_grad, value.has_graph = tensor.requires_grad, tensor.grad_fn is not None
    value.attributes = users_attributes(tensor)
    return value


def users_attributes(tensor: Any) -> dict[str, Any]:
    return {name: each for name, each in vars(tensor).items() if not name.startswith(_INTERNAL_ATTRIBUTES)}


def awaited(tensor: Any, is_cut_short: bool) -> Any:
    """Returns the result of a collective that torch has yet to wait for, or any other tensor as it is."""
    if "torch.AsyncCollectiveTensor" not in kinds_of(type(tensor)):
        return tensor
    if is_cut_short and not tensor.completed:  # the peers may never take part
        raise Unsendable("the result of a collective that may not have ended")
    return tensor.trigger_wait()


def _of_dtensor(tensor: Any, rank: int, is_cut_short: bool) -> ShardedValue:
    mesh, shape = tensor.device_mesh, list(tensor.shape)
    coordinate = mesh.get_coordinate()  # None on a rank outside the mesh
    ranges = [[(0, length)] if length else [] for length in shape]
    place, count, divisor, is_copy = 0, 1, 1, False
    reductions = set()
    for placement, size, at in zip(tensor.placements, mesh.shape, coordinate or [0] * mesh.ndim):
        kind = type(placement).__name__
        if kind == "Replicate":
            is_copy |= at > 0
            continue
        place, count = place * size + at, count * size
        if kind in ("Shard", "_StridedShard"):
            stripes = int(getattr(placement, "split_factor", 1))
            striped = (_chunk(ranges[placement.dim], stripes, each) for each in range(stripes))
            ranges[placement.dim] = [part for stripe in striped for part in _chunk(stripe, size, at)]
        elif kind in ("Partial", "_NormPartial") and placement.reduce_op in _REDUCTIONS:
            power = getattr(placement, "norm_type", 1) if placement.reduce_op == "sum" else 1
            reductions.add((_REDUCTIONS[placement.reduce_op], power or 1))
            divisor *= size if placement.reduce_op == "avg" else 1
        else:
            raise Unsendable(SHARDED)
    if len(reductions) > 1:
        raise Unsendable(SHARDED)
    group = f"{_ranks_of(mesh, rank)} {tensor.placements}"
    layout = Layout(shape, dtype_name(tensor), group, count, None, *next(iter(reductions), ("", 1)), divisor)
    if coordinate is None:
        return ShardedValue(layout, None, ranges, {})
    local = awaited(tensor._local_tensor, is_cut_short)
    if not all(ranges) and not local.numel():  # an empty shard's shape may be any
        local = local.new_empty(list(map(_length, ranges)))
    if list(local.shape) != list(map(_length, ranges)):
        raise Unsendable(SHARDED)
    value = ShardedValue(layout, place, ranges, {TENSOR: local})
    value.is_copy = is_copy
    return value


def _ranks_of(mesh: Any, rank: int) -> Any:
    """Returns the ranks of a mesh as nested lists. `mesh.mesh` raises once the process group is destroyed."""
    if not hasattr(mesh, "_rank_map"):
        return mesh.mesh.tolist()
    alike = mesh._layout.remap_to_tensor(mesh._rank_map)  # all meshes that the same slicing gives
    (own,) = alike if len(alike) == 1 else (each for each in alike if rank in each)
    return own.tolist()


def _of_sharded_tensor(tensor: Any) -> ShardedValue:
    every = tensor.metadata().shards_metadata
    group = repr([(each.shard_offsets, str(each.placement)) for each in every])
    layout = Layout(list(tensor.size()), dtype_name(tensor), group, len(every))
    if not tensor.local_shards():
        return ShardedValue(layout, None, [], {})
    (shard,) = tensor.local_shards()
    spans = zip(shard.metadata.shard_offsets, shard.metadata.shard_sizes)
    ranges = [[(start, start + length)] if length else [] for start, length in spans]
    return ShardedValue(layout, every.index(shard.metadata), ranges, {TENSOR: shard.tensor})


def _chunk(ranges: Ranges, count: int, index: int) -> Ranges:
    """Returns one of `count` parts of the indices in `ranges`, divided as `torch.chunk` divides."""
    size = -(-_length(ranges) // count)
    low, found = index * size, []
    for start, end in ranges:
        found.append((start + max(low, 0), min(end, start + low + size)))
        low -= end - start
    return [(start, end) for start, end in found if start < end]


def _length(ranges: Ranges) -> int:
    return sum(end - start for start, end in ranges)


def dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).partition(".")[2]
