"""Leaves a large output's rows on their ranks until the code needs more than each rank's own.

A language model's logits are often the largest tensor of a step, and go only into a loss.
"""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only

from ....errors import DTrainError
from .. import state
from ..group import world
from . import reductions
from .compiling import uncompiled
from .rows import Layout, Shares, leave

SMALLEST_BYTES = 1 << 18  # of a rank's rows; a smaller output is gathered at once


class LazyTensor(torch.Tensor):  # type: ignore[misc]
    """Stands for a tensor of all rows. A function that can't work on `own` alone gets `whole()` instead."""

    own: Any
    shares: Shares
    row_layout: Layout
    _gathered: Any = None
    _view_of: tuple[LazyTensor, Callable[[Any], Any]] | None = None

    @classmethod
    def of(cls, own: Any, shares: Shares, layout: Layout) -> LazyTensor:
        """Returns a lazy tensor of all rows, of which this rank has `own`."""
        lazy: LazyTensor = _Defer.apply(own, shares, layout)
        lazy.own, lazy.shares, lazy.row_layout = own, shares, layout
        if not _live.is_used:
            _live.is_used = True
            state.on_stop(gather_all)
        _live.tensors[next(_live.numbers)] = lazy
        return lazy

    @property
    def is_gathered(self) -> bool:
        """Tells whether the code has had the whole tensor, and so may have changed it."""
        return self._view_of[0].is_gathered if self._view_of else self._gathered is not None

    def whole(self) -> Any:
        """Returns an ordinary tensor of all rows. The first call gathers them, so all ranks must make it."""
        if self._gathered is None:
            if not (self.is_gathered or state.can_exchange()):
                raise DTrainError(
                    "The rows of this model output are spread over the ranks, and only the cell's own thread "
                    "can collect them, while the cell runs. Call `.clone()` on it there first."
                )
            with (
                torch.inference_mode(self.own.is_inference()),
                torch.set_grad_enabled(self.own.requires_grad),
            ):
                if self._view_of:
                    self._gathered = self._view_of[1](self._view_of[0].whole())
                else:
                    self._gathered = self.shares.gather(self.own, self.row_layout)
        return self._gathered

    @classmethod
    @uncompiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(args[0], cls) and not args[0].is_gathered:
            name = getattr(func.__self__ if func.__name__ == "__get__" else func, "__name__", "")
            if name in _DESCRIBING:
                with torch._C.DisableTorchFunctionSubclass():
                    return func(*args, **kwargs)
            if name in _ON_OWN_ROWS and state.is_in_step() and _is_torchs(func, name):
                result = _ON_OWN_ROWS[name](func, *args, **kwargs)
                if result is not None:
                    return result
        args, kwargs = tree_map_only(cls, cls.whole, (args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Serves native code, such as `torch.as_tensor`, which does not ask `__torch_function__`."""
        args, kwargs = tree_map_only(cls, _elements, (args, kwargs or {}))
        return func(*args, **kwargs)


def own_rows(tensor: Any, shares: Shares, layout: Layout) -> Any:
    """Returns this rank's rows of any tensor, with no exchange if it is lazy and has them."""
    if not isinstance(tensor, LazyTensor):
        return shares.take(tensor, layout)
    if tensor.is_gathered or (tensor.shares.rows, tensor.row_layout) != (shares.rows, layout):
        return shares.take(tensor.whole(), layout)
    return tensor.own


def all_whole(values: Any) -> Any:
    """Returns nested containers with each lazy tensor replaced by the whole one."""
    return tree_map_only(LazyTensor, LazyTensor.whole, values)


def size_in_bytes(own: Any, shares: Shares) -> int:
    """Returns the size of the largest share. Unlike that of `own`, it is the same on all ranks."""
    return int(own.numel() // shares.count * shares.counts[0] * own.element_size())


class _Live:
    """Holds weak references to the lazy tensors, numbered alike on all ranks."""

    def __init__(self) -> None:
        self.tensors: weakref.WeakValueDictionary[int, LazyTensor] = weakref.WeakValueDictionary()
        self.numbers, self.is_used = itertools.count(), False


_live = _Live()


def gather_all() -> None:
    """Gathers each lazy tensor that all ranks still hold, so that it can be used without an exchange."""
    if state.can_exchange():
        held = {number: lazy for number, lazy in _live.tensors.items() if not lazy.is_gathered}
        everywhere = set.intersection(*world().exchange("gathers its last outputs", set(held)))
        for number in sorted(everywhere):
            held[number].whole()


def _elements(lazy: LazyTensor) -> Any:
    """Returns the whole tensor without a graph. Autograd is off here, so a view that is made isn't kept."""
    return lazy._view_of[1](_elements(lazy._view_of[0])) if lazy._view_of else lazy.whole().data


class _Defer(torch.autograd.Function):  # type: ignore[misc]
    """Makes a lazy tensor from a rank's rows, and passes their part of its gradient back to them."""

    @staticmethod
    def forward(ctx: Any, own: Any, shares: Shares, layout: Layout) -> Any:
        ctx.shares, ctx.layout = shares, layout
        shape = layout.resized(own.shape, shares.count, shares.rows)
        return torch.Tensor._make_wrapper_subclass(LazyTensor, shape, dtype=own.dtype, device=own.device)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        return ctx.shares.gradient_of_own(gradient, ctx.layout), None, None


# Each function below returns None where it would need other ranks' rows.


def _result(lazy: LazyTensor, own: Any, layout: Layout, view: Callable[[Any], Any] | None = None) -> Any:
    """Returns a tensor of all rows for `own`, which was computed from `lazy`'s rows. A small one is gathered.

    If the result is a view of `lazy`, then `view` makes it from the whole tensor.
    """
    if own is lazy.own:
        return lazy
    if not view and size_in_bytes(own, lazy.shares) < SMALLEST_BYTES:
        return lazy.shares.gather(own, layout)
    result = LazyTensor.of(own, lazy.shares, layout)
    result._view_of = (lazy, view) if view else None
    return result


def _elementwise(func: Any, lazy: LazyTensor, *args: Any, **kwargs: Any) -> Any:
    if _has_tensor(args, kwargs):
        return None
    own = func(lazy.own, *args, **kwargs)
    return _result(lazy, own, lazy.row_layout, func if func is torch.Tensor.detach else None)


def _contiguous(func: Any, lazy: LazyTensor, *args: Any, **kwargs: Any) -> Any:
    if args or kwargs or not lazy._view_of:
        return None if args or kwargs else lazy
    return _result(lazy, lazy.own.contiguous(), lazy.row_layout)


def _reshape(func: Any, lazy: LazyTensor, *args: Any, **kwargs: Any) -> Any:
    """Reshapes the rank's rows, if they lie in a single dimension of the new shape."""
    if _has_tensor(args, kwargs):
        return None
    empty, (dim, outer), rows = func(_without_data(lazy), *args, **kwargs), lazy.row_layout, lazy.shares.rows
    before = math.prod(lazy.shape[:dim]) * outer
    for new_dim, size in enumerate(empty.shape):
        new_outer, rest = divmod(before, math.prod(empty.shape[:new_dim]))
        if not rest and size % (new_outer * rows) == 0 and empty.dtype == lazy.dtype:
            layout = Layout(new_dim, new_outer)
            own = lazy.own.reshape(layout.resized(empty.shape, rows, lazy.shares.count))
            return _result(lazy, own, layout, lambda whole: whole.reshape(empty.shape))
    return None


def _rearrange(func: Any, lazy: LazyTensor, *args: Any, **kwargs: Any) -> Any:
    """Transposes or slices the rank's rows, if that keeps all rows. Their stride shows where they go."""
    words = [word for each in (*args, *kwargs.values()) for word in (each if type(each) is tuple else [each])]
    if not all(type(word) in (int, slice, type(None), type(...)) for word in words):
        return None
    before, (dim, outer) = _without_data(lazy), lazy.row_layout
    after = func(before, *args, **kwargs)
    dims, wanted = list(zip(after.shape, after.stride())), (before.shape[dim], before.stride(dim))
    if wanted not in dims or not after.numel():
        return None
    own = func(lazy.own, *args, **kwargs)
    return _result(lazy, own, Layout(dims.index(wanted), outer), lambda whole: func(whole, *args, **kwargs))


def _along_a_dimension(func: Any, lazy: LazyTensor, *args: Any, **kwargs: Any) -> Any:
    """Applies a function such as softmax to the rank's rows, unless it acts across rows."""
    dim, (row_dim, outer) = args[0] if args else kwargs.get("dim"), lazy.row_layout
    if type(dim) is not int or dim % lazy.ndim == row_dim or _has_tensor(args, kwargs):
        return None
    own = func(lazy.own, *args, **kwargs)
    parts = own if isinstance(own, tuple) else [own]
    layout = Layout(row_dim - (parts[0].ndim < lazy.ndim and dim % lazy.ndim < row_dim), outer)
    results = [_result(lazy, part, layout) for part in parts]
    return type(own)(results) if isinstance(own, tuple) else results[0]


def _class_loss(func: Any, lazy: LazyTensor, target: Any, **kwargs: Any) -> Any:
    """Computes the whole batch's cross-entropy or NLL loss from each rank's rows."""
    (dim, outer), shares = lazy.row_layout, lazy.shares
    without_classes, layout = (lazy.shape[0], *lazy.shape[2:]), Layout(max(0, dim - 1), outer)
    if dim == 1 or lazy.ndim < 2 or target.shape not in (lazy.shape, without_classes):
        return None
    own = lazy.own, own_rows(target, shares, lazy.row_layout if target.shape == lazy.shape else layout)
    if reductions.reduction_of(kwargs) == "none":
        return _result(lazy, func(*own, **kwargs), layout)
    return leave(reductions.over_all_ranks(shares.total, func, own, kwargs), shares.group, is_equal=True)


def _without_data(lazy: LazyTensor) -> Any:
    return torch.empty(lazy.shape, dtype=lazy.dtype, device="meta")


def _has_tensor(args: Any, kwargs: dict[str, Any]) -> bool:
    return any(isinstance(each, torch.Tensor) for each in (*args, *kwargs.values()))


def _is_torchs(func: Any, name: str) -> bool:
    return any(getattr(owner, name, None) == func for owner in (torch.Tensor, torch, F))


_DESCRIBING = {
    *("shape", "size", "ndim", "dim", "numel", "__len__", "dtype", "element_size", "is_floating_point"),
    *("device", "is_cuda", "is_cpu", "layout", "requires_grad", "grad_fn", "is_leaf", "__hash__"),
}
_ON_OWN_ROWS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("float", "detach", "mul", "div", "__rmul__"), _elementwise),
    **dict.fromkeys(("view", "reshape", "flatten"), _reshape),
    **dict.fromkeys(("__getitem__", "transpose", "permute"), _rearrange),
    **dict.fromkeys(("softmax", "log_softmax", "argmax", "max"), _along_a_dimension),
    **dict.fromkeys(("cross_entropy", "nll_loss"), _class_loss),
    "contiguous": _contiguous,
}
