"""Compares a trial on some rows with the trials on two parts of them, allowing for rounding."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from . import trees
from .plans import ROW_COUNT, select_rows
from .rows import Layout
from .trials import DEPENDS_ON_OTHER_ROWS, Trial, Unsplittable

GRADIENT_DEPENDS = "its gradient for a row depends on the other rows"
KEEPS_A_RECORD = "it keeps a record, such as a list or a buffer, that depends on its rows"
_CHUNK = 1 << 18  # elements that are compared at a time, so that large outputs need no large copies
# The relative error that rounding may cause, in a value and in a gradient. A GPU may use TF32 for float32.
_TOLERANCES = {torch.float64: (1e-8, 1e-6), torch.float32: (3e-4, 0.03), "tf32": (0.02, 0.15)}
_HALF_TOLERANCE = (0.15, 0.4)


class Comparison:
    """Compares a trial with those on its parts, within a tolerance that suits the trial's precision."""

    def __init__(self, whole: Trial, counts: Sequence[int]) -> None:
        self._whole, self._counts = whole, counts
        dtypes = {each for each in whole.dtypes if each.is_floating_point} or {torch.float64}
        kinds = ["tf32" if whole.is_on_gpu and each == torch.float32 else each for each in dtypes]
        for_values, for_gradients = max(_TOLERANCES.get(each, _HALF_TOLERANCE) for each in kinds)
        # Each batch norm magnifies rounding, since a channel may hardly vary over so few rows.
        depth = 1 + sum(len(uses) for each, uses in whole.reductions.items() if each.func is F.batch_norm)
        self._for_values = min(for_values * depth, _HALF_TOLERANCE[0])
        self._for_gradients = min(for_gradients * depth**0.5, _HALF_TOLERANCE[1])

    def layouts(self, parts: Sequence[Trial]) -> list[Any]:
        """Returns for each output its `Layout`, `ROW_COUNT`, or None if it is the same in all parts."""
        return [self._layout(*leaves) for leaves in zip(self._whole.leaves, *(each.leaves for each in parts))]

    def require_same_changes(self, parts: Sequence[Trial]) -> None:
        """Requires that the parts change the model's state as the whole does.

        It also refuses a write that involves the rows but has changed nothing yet, as for `max_norm`.
        """
        if parts[0].writes != parts[1].writes or not all(
            _change_alike(each, self._whole, self._is_close) for each in parts
        ):
            raise Unsplittable(KEEPS_A_RECORD)

    def require_same_rows(
        self, large: Trial, count: int, places: Sequence[int], part: Trial, layouts: Sequence[Any]
    ) -> None:
        """Compares a trial on `count` rows with a part that has its rows at `places`."""
        for ours, theirs, layout in zip(part.leaves, large.leaves, layouts):
            if isinstance(layout, Layout):
                ours, theirs = (
                    _rows(ours, layout, len(places), range(len(places))),
                    _rows(theirs, layout, count, places),
                )
            if layout != ROW_COUNT and not self._is_close(ours, theirs):
                raise Unsplittable(DEPENDS_ON_OTHER_ROWS)
        if not _change_alike(part, large, self._is_close):
            raise Unsplittable(KEEPS_A_RECORD)

    def are_identical(self, first: Trial, second: Trial, layouts: Sequence[Any], rows: Sequence[int]) -> bool:
        """Tells whether two trials of the second part's size agree in every bit, on the given `rows`."""
        count, is_same = self._counts[1], functools.partial(_is_within, 0)
        for ours, theirs, layout in zip(first.leaves, second.leaves, layouts):
            pairs = [(ours, theirs)]
            if isinstance(layout, Layout):
                by_row = [layout.unfolded(each, count).unbind(layout.dim + 1) for each in (ours, theirs)]
                pairs = [(by_row[0][row], by_row[1][row]) for row in rows]
            if not all(is_same(*pair) for pair in pairs):
                return False
        return _change_alike(first, second, is_same)

    def require_total(self, total: Any, parts: Sequence[Any], is_maximum: bool) -> None:
        """Requires that the parts of a reduction add up to its total, or have that as their maximum."""
        stacked = torch.stack(list(parts)).detach()
        combined, size = stacked.amax(0) if is_maximum else stacked.sum(0), stacked.abs().sum(0)
        if not self._is_close(combined.to(total.dtype), total.detach(), size):
            raise Unsplittable(DEPENDS_ON_OTHER_ROWS)

    def require_gradients(self, found: Sequence[Any], expected: Sequence[Any]) -> None:
        norms = [float(each.nan_to_num(0, 0, 0).norm()) for each in expected]
        for ours, theirs, norm in zip(found, expected, norms):
            error = float((ours - theirs).nan_to_num(0, 0, 0).norm())
            if error > self._for_gradients * (norm + 0.01 * max(norms)):  # some are zero but for rounding
                raise Unsplittable(GRADIENT_DEPENDS)

    def _layout(self, whole: Any, *parts: Any) -> Any:
        """Returns how one output's parts make the whole, or raises `Unsplittable` if they don't."""
        rows = sum(self._counts)
        if all(self._is_close(part, whole) for part in parts):
            return None
        if type(whole) is int and [whole, *parts] == [rows, *self._counts]:
            return ROW_COUNT
        if isinstance(whole, torch.Tensor) and whole.layout == torch.strided:
            for dim, size in enumerate(whole.shape):
                shapes = [Layout(dim).resized(whole.shape, rows, count) for count in self._counts]
                if size % rows == 0 and shapes == [part.shape for part in parts]:
                    for layout in dict.fromkeys([Layout(dim), Layout(dim, size // rows)]):
                        if self._fits(layout, whole, parts):
                            return layout
        if isinstance(whole, (torch.Tensor, int, float)):
            raise Unsplittable(DEPENDS_ON_OTHER_ROWS)
        raise Unsplittable(f"it returns a `{type(whole).__name__}` that can't be put together from parts")

    def _fits(self, layout: Layout, whole: Any, parts: Sequence[Any]) -> bool:
        """Tells whether joining the parts by this layout gives the whole."""
        places = layout.unfolded(whole, sum(self._counts)).split(list(self._counts), layout.dim + 1)
        return all(map(self._is_close, map(layout.unfolded, parts, self._counts), places))

    def _is_close(self, ours: Any, theirs: Any, size: Any = 0) -> bool:
        return _is_within(self._for_values, ours, theirs, size)


def _is_within(tolerance: float, ours: Any, theirs: Any, size: Any = 0) -> bool:
    """Tells whether two values differ by at most `tolerance` times their magnitude plus `size`."""
    if type(theirs) is float and type(ours) is float:
        ours, theirs = torch.tensor([ours, theirs], dtype=torch.float64)
    if not isinstance(theirs, torch.Tensor):
        return ours is theirs or (type(ours) is type(theirs) and (ours == theirs) is True)
    if not isinstance(ours, torch.Tensor) or (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    ours, theirs = ours.detach().to_dense(), theirs.detach().to_dense()
    if not (theirs.is_floating_point() or theirs.is_complex()):
        return bool(torch.equal(ours, theirs))
    sizes = torch.as_tensor(size + typical_size(theirs), device=theirs.device).expand(theirs.shape)
    for found, expected, least in zip(*map(_chunks, (ours, theirs, sizes))):
        is_close = ((found - expected).abs() <= tolerance * (expected.abs() + least)) & expected.isfinite()
        if not (is_close | (found == expected) | (found.isnan() & expected.isnan())).all():
            return False
    return True


def _chunks(tensor: Any) -> list[Any]:
    """Returns views that divide a tensor along its longest dimension."""
    if tensor.numel() <= _CHUNK:
        return [tensor]
    return list(tensor.chunk(tensor.numel() // _CHUNK + 1, tensor.shape.index(max(tensor.shape))))


def _change_alike(first: Trial, second: Trial, is_close: Callable[[Any, Any], bool]) -> bool:
    """Tells whether two trials have made the same changes to the same holders."""
    (ours, outline), (theirs, other_outline) = (
        trees.flatten([(key, each.changes[key][1]) for key in sorted(each.changes)])
        for each in (first, second)
    )
    return outline == other_outline and all(map(is_close, ours, theirs))


def _rows(output: Any, layout: Layout, count: int, rows: Sequence[int]) -> Any:
    """Returns some of an output's `count` rows."""
    if output.shape[layout.dim] % (count * layout.outer):
        raise Unsplittable(DEPENDS_ON_OTHER_ROWS)
    return select_rows(layout.unfolded(output, count), layout.dim + 1, rows)


def typical_size(tensor: Any) -> float:
    """Returns the median magnitude of the elements, leaving out zeros and infinities, or else 0."""
    places = torch.arange(0, tensor.numel(), tensor.numel() // 4096 | 1, device=tensor.device)
    sizes = tensor.detach().take(places).abs().double()
    sizes = sizes[(sizes > 0) & sizes.isfinite()]
    return float(sizes.median()) if sizes.numel() else 0
