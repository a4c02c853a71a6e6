"""Compares a trial on some rows with the trials on two parts of them, allowing for rounding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from . import trees
from .plans import ROW_COUNT
from .rows import Layout
from .trials import Trial, Unsplittable

DEPENDS_ON_OTHER_ROWS = "its result for a row depends on the other rows, or on their number"
# The relative error that rounding may cause, in a value and in a gradient. A GPU may use TF32 for float32.
_TOLERANCES = {torch.float64: (1e-8, 1e-6), torch.float32: (3e-4, 0.03), "tf32": (0.02, 0.15)}
_HALF_TOLERANCE = (0.15, 0.4)


class Comparison:
    def __init__(self, whole: Trial, counts: Sequence[int], is_on_gpu: bool) -> None:
        self._whole, self._counts = whole, counts
        dtypes = {each for each in whole.dtypes if each.is_floating_point} or {torch.float64}
        kinds = ["tf32" if is_on_gpu and each == torch.float32 else each for each in dtypes]
        self._for_values, self._for_gradients = max(_TOLERANCES.get(each, _HALF_TOLERANCE) for each in kinds)

    def layouts(self, parts: Sequence[Trial]) -> list[Any]:
        """Returns for each output how the parts' values make the whole's."""
        return [self._layout(*leaves) for leaves in zip(self._whole.leaves, *(each.leaves for each in parts))]

    def require_same_changes(self, parts: Sequence[Trial]) -> None:
        def changes(trial: Trial) -> Any:
            return trees.flatten([(key, trial.changes[key][1]) for key in sorted(trial.changes)])

        expected, outline = changes(self._whole)
        for leaves, other_outline in map(changes, parts):
            if other_outline != outline or not all(map(self._is_close, leaves, expected)):
                raise Unsplittable("it keeps a record, such as a list or a buffer, that depends on its rows")

    def require_total(self, total: Any, parts: Sequence[Any], is_maximum: bool) -> None:
        stacked = torch.stack(list(parts)).detach()
        combined, size = stacked.amax(0) if is_maximum else stacked.sum(0), stacked.abs().sum(0)
        if not self._is_close(combined.to(total.dtype), total.detach(), size):
            raise Unsplittable(DEPENDS_ON_OTHER_ROWS)

    def require_gradients(self, found: Sequence[Any], expected: Sequence[Any]) -> None:
        norms = [float(each.nan_to_num(0, 0, 0).norm()) for each in expected]
        for ours, theirs, norm in zip(found, expected, norms):
            error = float((ours - theirs).nan_to_num(0, 0, 0).norm())
            if error > self._for_gradients * (norm + 0.01 * max(norms)):  # some are zero but for rounding
                raise Unsplittable("its gradient for a row depends on the other rows")

    def _layout(self, whole: Any, *parts: Any) -> Any:
        rows = sum(self._counts)
        if all(self._is_close(part, whole) for part in parts):
            return None
        if type(whole) is int and [whole, *parts] == [rows, *self._counts]:
            return ROW_COUNT
        for dim, size in enumerate(whole.shape if isinstance(whole, torch.Tensor) else ()):
            shapes = [Layout(dim).resized(whole.shape, rows, count) for count in self._counts]
            if (
                size % rows == 0
                and shapes == [part.shape for part in parts]
                and whole.layout == torch.strided
            ):
                for layout in dict.fromkeys([Layout(dim), Layout(dim, size // rows)]):
                    pieces = [layout.unfolded(part, count) for part, count in zip(parts, self._counts)]
                    if self._is_close(torch.cat(pieces, dim + 1), layout.unfolded(whole, rows)):
                        return layout
        if isinstance(whole, (torch.Tensor, int, float)):
            raise Unsplittable(DEPENDS_ON_OTHER_ROWS)
        raise Unsplittable(f"it returns a `{type(whole).__name__}` that can't be put together from parts")

    def _is_close(self, ours: Any, theirs: Any, size: Any = 0) -> bool:
        if type(theirs) is float and type(ours) is float:
            ours, theirs = torch.tensor([ours, theirs], dtype=torch.float64)
        if not isinstance(theirs, torch.Tensor):
            return ours is theirs or (type(ours) is type(theirs) and (ours == theirs) is True)
        if not isinstance(ours, torch.Tensor) or (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return False
        ours, theirs = ours.detach().to_dense(), theirs.detach().to_dense()
        if not (theirs.is_floating_point() or theirs.is_complex()):
            return bool(torch.equal(ours, theirs))
        allowed = self._for_values * (theirs.abs() + size + typical_size(theirs))
        is_close = ((ours - theirs).abs() <= allowed) & theirs.isfinite()
        return bool((is_close | (ours == theirs) | (ours.isnan() & theirs.isnan())).all())


def typical_size(tensor: Any) -> float:
    """Returns the median size of the elements, leaving out zeros and infinities, or else 0."""
    flat = tensor.detach().reshape(-1)
    sizes = flat[:: flat.numel() // 4096 | 1].abs().double()
    sizes = sizes[(sizes > 0) & sizes.isfinite()]
    return float(sizes.median()) if sizes.numel() else 0
