"""Joins the shards that a job's ranks saved into whole tensors, one at a time and on the CPU.

Results name the functions of this module in their pickles.
"""

from __future__ import annotations

import functools
import itertools
import json
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ...graph.archive import INDEX, FileSpan
from ...graph.reduction import look_up
from ..unavailable import Unavailable, without_graph
from .index import SHARDS, TENSOR, Index, Layout, Ranges, Shard


class MissingShards(Exception):
    """Raised when a value can't be joined. The message completes "`x` …"."""


class _Stored(NamedTuple):
    shard: Shard
    buffers: list[FileSpan]

    def item(self, name: str) -> Any:
        entry, torch = self.shard.items[name], look_up("torch")
        if type(entry) is not dict:
            return entry
        dtype = getattr(torch, entry["dtype"])
        if "buffer" not in entry:
            return torch.empty(entry["shape"], dtype=dtype, device="meta" if entry["is_meta"] else "cpu")
        return torch.frombuffer(self.buffers[entry["buffer"]].read(), dtype=dtype).view(entry["shape"])


class Whole:
    """Refers to all stored shards of one value."""

    def __init__(self, layout: Layout, parts: list[_Stored]) -> None:
        self._layout = layout
        self._parts = [each for each in parts if not each.shard.is_empty] or parts
        self.names = list(self._parts[0].shard.items)
        if any(each.shard.items.keys() != set(self.names) for each in self._parts):
            raise MissingShards("is sharded over the ranks, and some of them had no value for their part")

    def join(self, name: str = TENSOR) -> Any:
        torch, layout, first = look_up("torch"), self._layout, self._parts[0].item(name)
        if not torch.is_tensor(first) or (layout.strides is not None and not first.dim()):
            return first.clone() if torch.is_tensor(first) else first  # an optimiser's count of steps
        whole = torch.empty(layout.shape, dtype=first.dtype, device=first.device)
        target = whole if layout.strides is None else whole.view(-1)
        seen = set()
        for part in self._parts if whole.numel() and not whole.is_meta else ():
            local = first if part is self._parts[0] else part.item(name)
            local = local if layout.power == 1 else local**layout.power
            for there, here in _blocks(part.shard.ranges):
                if layout.reduction and str(there) in seen:
                    target[there] = getattr(torch, layout.reduction)(target[there], local[here])
                else:
                    target[there] = local[here]
                    seen.add(str(there))
        if layout.power != 1 or layout.divisor != 1:
            whole = ((whole / layout.divisor) ** (1 / layout.power)).to(whole.dtype)
        return whole if layout.strides is None else whole.as_strided(layout.shape, layout.strides)


class ShardReader:
    """Finds, for the sharded values in the results of `rank`, the shards of all ranks."""

    def __init__(self, results: Path, bundle: Path, rank: int) -> None:
        self._folder, self._bundle, self._rank = results / SHARDS, bundle, rank
        self._by_path: dict[int, dict[str, int]] = {}

    def variable(self, number: int) -> str:
        saved = self._saved.get(self._rank)
        return saved[1][number].shard.variable if saved else ""

    def find(self, number: int) -> Whole:
        if self._rank not in self._saved:
            raise MissingShards(_NOT_SAVED.format(self._rank))
        index, stored = self._saved[self._rank]
        wanted, parts = stored[number].shard, {stored[number].shard.place: stored[number]}
        parts.pop(None, None)
        for rank in self._saved:
            part = self._counterpart(wanted, rank) if len(parts) < wanted.layout.count else None
            if lost := wanted.lost or (part and part.shard.lost):
                raise MissingShards(lost)
            if part and part.shard.place is not None:
                parts.setdefault(part.shard.place, part)
        if len(parts) == wanted.layout.count:
            return Whole(wanted.layout, [parts[place] for place in range(len(parts))])
        absent = [rank for rank in range(index.ranks) if rank not in self._saved]
        raise MissingShards(_NOT_SAVED.format(", ".join(map(str, absent[:8]))) if absent else _NOT_HELD)

    def _counterpart(self, wanted: Shard, rank: int) -> _Stored | None:
        """Returns the rank's shard that has the same layout, and shares the most and longest paths."""
        stored = self._saved[rank][1]
        if rank not in self._by_path:
            self._by_path[rank] = {path: at for at, each in enumerate(stored) for path in each.shard.paths}
        scores: Counter[int] = Counter()
        for path, length in wanted.paths.items():
            at = self._by_path[rank].get(path)
            if at is not None and stored[at].shard.layout == wanted.layout:
                scores[at] += length
        return stored[scores.most_common(1)[0][0]] if scores else None

    @functools.cached_property
    def _saved(self) -> dict[int, tuple[Index, list[_Stored]]]:
        found = {}
        for folder in self._folder.glob("*"):
            with suppress(OSError):  # a lost node has sent only some of its files
                if index := Index.read(folder):
                    found[int(folder.name)] = index, list(map(_Stored, index.shards, self._buffers(folder)))
        return dict(sorted(found.items()))

    def _buffers(self, folder: Path) -> Iterator[list[FileSpan]]:
        archive = json.loads((folder / INDEX).read_bytes())
        files = [(self._bundle if "/" in name else folder) / name for name in archive["files"]]
        for record in archive["streams"][SHARDS]:
            spans = [FileSpan(files[file], offset, size) for file, offset, size, _ in record["buffers"]]
            for span in spans:
                span.check()
            yield spans


_NOT_SAVED = (
    "is sharded over the ranks, and there are no shards from rank {}, which was lost or killed, or held none"
)
_NOT_HELD = (
    "is sharded over the ranks, and not all of them held their part in the same variable. "
    "Assign it on every rank of its mesh"
)


def whole(receiver: Any, number: int) -> Whole:
    reader: ShardReader = receiver.shards
    return reader.find(number)


def tensor(receiver: Any, number: int, is_parameter: bool, requires_grad: bool) -> Any:
    """Returns a whole tensor, or a placeholder for one. A module is of no use without a parameter."""
    try:
        found = whole(receiver, number)
    except MissingShards as error:
        if is_parameter:
            raise
        return _placeholder(receiver, number, error)
    if not found.names:  # a gradient that no rank has
        return None
    if is_parameter:
        return look_up("torch.nn", "Parameter")(found.join(), requires_grad)
    return found.join().requires_grad_(requires_grad)


def computed(receiver: Any, number: int) -> Any:
    """Returns a whole tensor whose autograd graph stayed in the job, or a placeholder for it."""
    value = tensor(receiver, number, is_parameter=False, requires_grad=False)
    return value if type(value) is Unavailable else without_graph(value)


def fill(value: Any, saved: tuple[Any, dict[str, Any]]) -> None:
    if look_up("torch").is_tensor(value):
        value.grad = gradient(saved[0], str(value.dtype).partition(".")[2])
        vars(value).update(saved[1])


def gradient(value: Any, dtype: str) -> Any:
    """Returns a joined gradient, or None with a warning if there is only a part of it."""
    if type(value) is Unavailable:
        warnings.warn("Some gradients are None, since not all ranks had their part of them.", stacklevel=1)
        return None
    return None if value is None else value.to(getattr(look_up("torch"), dtype))


def state(receiver: Any, number: int) -> Any:
    """Returns an optimiser's whole state for one parameter, or a placeholder for it."""
    try:
        found = whole(receiver, number)
    except MissingShards as error:
        return _placeholder(receiver, number, error)
    return {name: found.join(name) for name in found.names}


def _placeholder(receiver: Any, number: int, error: MissingShards) -> Unavailable:
    name = receiver.shards.variable(number)
    return Unavailable(f"A tensor in `{name}` {error}." if name else f"A tensor {error}.")


def _blocks(ranges: list[Ranges]) -> Iterator[tuple[tuple[slice, ...], tuple[slice, ...]]]:
    """Yields the indices of each rectangular block of a shard, in the whole tensor and in the shard."""
    by_dimension = []
    for spans in ranges:
        ends = itertools.accumulate(end - start for start, end in spans)
        by_dimension.append([(slice(a, b), slice(end - b + a, end)) for (a, b), end in zip(spans, ends)])
    for block in itertools.product(*by_dimension):
        yield tuple(there for there, _ in block), tuple(here for _, here in block)
