"""Divides a batch's rows among the ranks, and moves tensors into and out of a split call.

Outside a call, every rank has the same tensors and their true gradients. Inside, a rank's gradients are
scaled by the number of ranks, as under DDP, so that their mean over the ranks is the true one. The functions
here convert between the two. Each one's backward step is another of them, so second derivatives work too.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..group import Group


class Layout(NamedTuple):
    """Says where a tensor has its rows: `dim` runs through all of them `outer` times."""

    dim: int
    outer: int = 1  # above 1 where, for example, [time, rows] was flattened

    def take(self, tensor: Any, rows: int, start: int, count: int) -> Any:
        """Returns `count` of a tensor's `rows` rows, from `start` on."""
        part = self.unfolded(tensor, rows).narrow(self.dim + 1, start, count).flatten(self.dim, self.dim + 2)
        return part.contiguous() if tensor.is_contiguous() else part

    def unfolded(self, tensor: Any, rows: int) -> Any:
        """Returns a view in which the rows are a dimension of their own, the one after `dim`."""
        return tensor.unflatten(self.dim, (self.outer, rows, tensor.shape[self.dim] // self.outer // rows))

    def resized(self, shape: Sequence[int], rows: int, new_rows: int) -> tuple[int, ...]:
        """Returns the shape that a tensor of `rows` rows would have with `new_rows`."""
        return tuple(size // rows * new_rows if dim == self.dim else size for dim, size in enumerate(shape))


class Shares:
    """Holds each rank's number of rows. A rank with none runs the first row, and its result is ignored."""

    def __init__(self, rows: int, group: Group) -> None:
        each, extra = divmod(rows, group.size)
        self.rows, self.group = rows, group
        self.counts = [each + (rank < extra) for rank in range(group.size)]
        self.is_empty = not self.counts[group.rank]
        self.start = 0 if self.is_empty else sum(self.counts[: group.rank])
        self.count = max(1, self.counts[group.rank])

    def take(self, tensor: Any, layout: Layout) -> Any:
        """Returns this rank's rows of a tensor that all ranks have."""
        if tensor.requires_grad:
            return _Take.apply(tensor, self, layout)
        return layout.take(tensor, self.rows, self.start, self.count)

    def gather(self, own: Any, layout: Layout, parts: Sequence[bytes] | None = None) -> Any:
        """Returns all ranks' rows. `parts` has their bytes, if those have been exchanged already."""
        return _Gather.apply(own, self, layout, parts)

    def gradient_of_own(self, gradient: Any, layout: Layout) -> Any:
        """Returns this rank's rows of a gradient, times the number of ranks, or zeros for an empty share."""
        return self.take(gradient, layout) * (0 if self.is_empty else self.group.size)

    def total(self, own: Any, is_maximum: bool = False) -> Any:
        """Returns the sum, or else the maximum, of a value that each rank has computed from its rows."""
        if is_maximum:
            return self.group.reduce(own, is_maximum=True)
        return _Sum.apply(own * 0 if self.is_empty else own, self.group)


def enter(tensor: Any, group: Group) -> Any:
    """Passes a tensor into a call in which every rank uses all of it."""
    return _Enter.apply(tensor, group)


def leave(tensor: Any, group: Group, *, is_equal: bool) -> Any:
    """Returns the ranks' mean of a tensor from inside a call. `is_equal` spares the exchange."""
    return _Leave.apply(tensor, group, is_equal)


class _Take(torch.autograd.Function):  # type: ignore[misc]
    """Takes this rank's rows. Its backward step gathers their gradients."""

    @staticmethod
    def forward(ctx: Any, tensor: Any, shares: Shares, layout: Layout) -> Any:
        ctx.shares, ctx.layout = shares, layout
        return layout.take(tensor, shares.rows, shares.start, shares.count)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        return ctx.shares.gather(gradient, ctx.layout) / ctx.shares.group.size, None, None


class _Gather(torch.autograd.Function):  # type: ignore[misc]
    """Gathers all ranks' rows. Its backward step takes this rank's rows of the gradient."""

    @staticmethod
    def forward(ctx: Any, own: Any, shares: Shares, layout: Layout, parts: Sequence[bytes] | None) -> Any:
        ctx.shares, ctx.layout = shares, layout
        whole = own.new_empty(layout.resized(own.shape, shares.count, shares.rows))
        places = layout.unfolded(whole, shares.rows).split(shares.counts, layout.dim + 1)
        shares.group.gather_into(places, own, parts)
        return whole

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        return ctx.shares.gradient_of_own(gradient, ctx.layout), None, None, None


class _Sum(torch.autograd.Function):  # type: ignore[misc]
    """Adds up a tensor over the ranks, and its gradient too."""

    @staticmethod
    def forward(ctx: Any, own: Any, group: Group) -> Any:
        ctx.group = group
        return group.reduce(own)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        return _Sum.apply(gradient, ctx.group), None


class _Enter(torch.autograd.Function):  # type: ignore[misc]
    """Passes a tensor on unchanged. Its backward step averages the gradient over the ranks."""

    @staticmethod
    def forward(ctx: Any, tensor: Any, group: Group) -> Any:
        ctx.group = group
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        return leave(gradient, ctx.group, is_equal=False), None


class _Leave(torch.autograd.Function):  # type: ignore[misc]
    """Averages a tensor over the ranks. Its backward step passes the gradient on unchanged."""

    @staticmethod
    def forward(ctx: Any, tensor: Any, group: Group, is_equal: bool) -> Any:
        ctx.group = group
        return tensor.clone() if is_equal else group.reduce(tensor / group.size)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        return enter(gradient, ctx.group), None, None
