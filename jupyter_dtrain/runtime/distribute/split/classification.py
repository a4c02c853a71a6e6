"""Tells which of a call's operations concern the whole batch, from how shapes differ between its trials."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from .interception import Operation, Treatment
from .trials import Trial, Unsplittable


def treatment_for(trials: Sequence[Trial]) -> tuple[Treatment, set[Any]]:
    """Returns the treatment, and all that the trials have run. The first trial is whole, the rest parts."""
    combining, by_row = _classify([each.reductions for each in trials], _combines_rows)
    shared, for_rows = _classify([each.draws for each in trials], lambda *shapes: len(set(shapes)) == 1)
    if names := sorted(each.func.__name__ for each in combining & trials[0].for_one_rank):
        raise Unsplittable(f"it combines its rows with `{names[0]}`, which can't be computed from parts")
    if for_rows & trials[0].own_generators:
        raise Unsplittable("it draws random numbers for each row from a generator of its own")
    if not for_rows:
        shared = set()  # all ranks then simply draw the same numbers
    if combining & by_row or shared & for_rows:
        raise Unsplittable("one line of it works now on each row and now on the whole batch")
    by_place = bool(_anywhere(combining) & _anywhere(by_row) or _anywhere(shared) & _anywhere(for_rows))
    as_watched: Any = frozenset if by_place else _anywhere
    checked = set(as_watched(combining | by_row)).union(*(each.seen for each in trials))
    return Treatment(as_watched(combining), as_watched(shared), bool(for_rows), by_place), checked


def _classify(
    uses: Sequence[dict[Operation, list[Any]]], is_for_batch: Callable[..., bool]
) -> tuple[set[Operation], set[Operation]]:
    """Returns the operations that have a use for the whole batch, and those that have one for each row."""
    for_batch, for_rows = set[Operation](), set[Operation]()
    for operation in {each for trial in uses for each in trial}:
        lists = [trial.get(operation, []) for trial in uses]
        is_in_loop_over_rows = len(set(map(len, lists))) > 1
        for answer in [False] if is_in_loop_over_rows else map(is_for_batch, *lists):
            (for_batch if answer else for_rows).add(operation)
    return for_batch, for_rows


def _combines_rows(whole: Any, *parts: Any) -> bool:
    """Tells whether a reduction's input changes its shape with the rows, and its output does not."""
    is_other_input = any(part[0] != whole[0] for part in parts) or 0 in whole[0]
    return is_other_input and all(part[1] == whole[1] for part in parts)


def _anywhere(operations: Iterable[Operation]) -> frozenset[Operation]:
    return frozenset(each._replace(place=None) for each in operations)
