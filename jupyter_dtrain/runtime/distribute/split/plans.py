"""Defines the plan by which one kind of call is split, and lists the ways to divide a call's inputs."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Optional

import torch

from . import trees
from .interception import Treatment
from .models import Call

_MOST_DIVISIONS = 12  # for each dimension that may hold the rows

Division = tuple[Optional[int], ...]  # for each input, the dimension of its rows, or None if it has none
ROW_COUNT = "the number of rows"  # in place of an output's layout


@dataclasses.dataclass
class Plan:
    """Says how to split one kind of call, and what its check saw the call do."""

    division: Division
    outputs: dict[Hashable, list[Any]]  # by outline: for each leaf a `Layout`, `ROW_COUNT`, or None
    treatment: Treatment
    checked: set[Any]  # the functions and operations that the check has seen run
    with_gradients: set[int]  # the inputs without rows that get gradients
    changed: dict[int, Any]  # the holders that a call changes, by id
    reads_values: bool  # the call may branch on values, and so take another path on each rank

    def rows_of(self, call: Call) -> int | None:
        """Returns the call's number of rows, or None if its inputs don't agree on one."""
        sizes = {sizes_of(leaf)[dim] for leaf, dim in zip(call.leaves, self.division) if dim is not None}
        return sizes.pop() if len(sizes) == 1 and min(sizes) > 1 else None

    def including(self, earlier: Plan | None) -> Plan:
        """Returns this plan with what an earlier check saw of other paths through the model."""
        if not earlier or (earlier.division, earlier.treatment.by_place) != (
            self.division,
            self.treatment.by_place,
        ):
            return self
        ours, theirs = self.treatment, earlier.treatment
        if (ours.row_reductions ^ theirs.row_reductions) & self.checked & earlier.checked:
            return self
        treatment = ours._replace(
            row_reductions=ours.row_reductions | theirs.row_reductions,
            shared_draws=ours.shared_draws | theirs.shared_draws,
            has_row_draws=ours.has_row_draws or theirs.has_row_draws,
        )
        outputs, changed = {**earlier.outputs, **self.outputs}, {**earlier.changed, **self.changed}
        checked, with_gradients = self.checked | earlier.checked, self.with_gradients | earlier.with_gradients
        reads_values = self.reads_values or earlier.reads_values
        return Plan(self.division, outputs, treatment, checked, with_gradients, changed, reads_values)


def first_batch(call: Call) -> int | None:
    """Returns the index of the first argument that could be a batch."""
    arguments = enumerate(call.leaves[: call.argument_count])
    tensors = [(index, leaf) for index, leaf in arguments if isinstance(leaf, torch.Tensor) and leaf.ndim]
    return next((index for index, leaf in tensors if leaf.numel() > 1), None)


def divisions(call: Call, first: int) -> Iterator[Division]:
    """Yields the likeliest divisions first. Inputs of one shape and type are divided alike."""
    kinds: list[Any] = [
        (index < call.argument_count, getattr(leaf, "dtype", type(leaf)), sizes_of(leaf), _square_mask(leaf))
        for index, leaf in enumerate(call.leaves)
    ]
    for dim, rows in enumerate(sizes_of(call.leaves[first])[:2]):
        options: dict[Hashable, list[int | None]] = {kinds[first]: [dim]}
        for kind in kinds:
            is_argument, dtype, sizes, mask = kind
            dims = sorted(
                (each for each, size in enumerate(sizes[:3]) if size == rows), key=lambda it: it != dim
            )
            place = 0 if not is_argument or dtype is int else len(dims) if not mask else int(mask.is_constant)
            options.setdefault(kind, [*dims[:place], None, *dims[place:]])
        choices = itertools.product(*(range(len(each)) for each in options.values()))
        for choice in sorted(itertools.islice(choices, 4096), key=sum)[: _MOST_DIVISIONS * (rows > 1)]:
            chosen = {kind: options[kind][position] for kind, position in zip(options, choice)}
            yield tuple(chosen[kind] for kind in kinds)


def coincidences(call: Call, first: int) -> int:
    """Counts the inputs' sizes that equal one which could be the number of rows."""
    sizes = [size for leaf in call.leaves for size in sizes_of(leaf)]
    return sum(map(sizes.count, call.leaves[first].shape[:2]))


class _Mask(NamedTuple):
    """Describes a square tensor that may be an attention mask."""

    identity: int
    is_constant: bool  # it may then be for padding, with rows, as well as for attention


def _square_mask(leaf: Any) -> _Mask | None:
    """Describes an input that may be an attention mask, which has no rows even if its size is the batch's."""
    is_square = type(leaf) is torch.Tensor and leaf.ndim == 2 and leaf.shape[0] == leaf.shape[1] > 1
    if is_square and leaf.layout == torch.strided and torch.equal(leaf[1:, 1:], leaf[:-1, :-1]):
        return _Mask(id(leaf), bool((leaf == leaf[0, 0]).all()))
    return None


def sizes_of(leaf: Any) -> tuple[int, ...]:
    """Returns the sizes of an input that could be its number of rows. An integer may be that number."""
    if type(leaf) is int:
        return (leaf,)
    if trees.is_sequence_of_scalars(leaf):
        return (len(leaf),)
    return tuple(leaf.shape) if isinstance(leaf, torch.Tensor) or type(leaf).__name__ == "ndarray" else ()


def select_rows(leaf: Any, dim: int, indices: Sequence[int]) -> Any:
    """Returns a copy of some rows of an input."""
    if isinstance(leaf, torch.Tensor):
        return leaf.detach().index_select(dim, torch.tensor(indices, device=leaf.device))
    if type(leaf) is int:
        return len(indices)
    return (
        type(leaf)(leaf[each] for each in indices)
        if isinstance(leaf, (list, tuple))
        else leaf.take(indices, dim)
    )
