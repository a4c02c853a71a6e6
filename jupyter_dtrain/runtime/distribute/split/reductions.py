"""Computes sums, means, losses and batch norm over the rows of all ranks, from one rank's rows.

Each function takes `total`, which combines the ranks' parts, then the torch function and its arguments.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

Total = Callable[..., Any]

_LARGE_AREA = 64  # elements of a row's channel; from here on, the CPU's group norm is the faster one


def is_reduction(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Tells whether a call combines elements, which may be those of different rows."""
    compute = FUNCTIONS.get(func)
    if func not in FUNCTIONS or not args or not isinstance(args[0], torch.Tensor) or "out" in kwargs:
        return False
    if compute is _batch_norm:
        return bool(kwargs["training"])
    if compute is _against_count:
        return args[0].ndim == 0 and len(args) == 2 and type(args[1]) in (int, float)
    return compute not in (_loss, _class_loss) or reduction_of(kwargs) != "none"


def can_be_spread(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Tells whether `over_all_ranks` can compute a reduction."""
    has_indices = func.__name__ in ("max", "min") and (len(args) > 1 or bool(kwargs))
    return FUNCTIONS[func] is not None and not has_indices


def over_all_ranks(total: Total, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Returns what the reduction `func` would give for the rows of all ranks."""
    return FUNCTIONS[func](total, func, *args, **kwargs)


def shapes_of(func: Any, args: Any, result: Any) -> tuple[Any, Any]:
    """Returns the shape of what a reduction has combined, and of what it has made of that."""
    if FUNCTIONS[func] is _against_count:
        return (str(args[1]),), ()  # as text, since a size of 0 would mean that nothing was combined
    if func is F.batch_norm:
        return args[0].shape, args[0].shape[1]
    return args[0].shape, () if FUNCTIONS[func] is _longest else result.shape


def reduction_of(kwargs: dict[str, Any]) -> Any:
    """Returns a loss's `reduction`, which its two old arguments override."""
    if kwargs.get("size_average") is None and kwargs.get("reduce") is None:
        return kwargs.get("reduction", "mean")
    if kwargs.get("reduce") is False:
        return "none"
    return "sum" if kwargs.get("size_average") is False else "mean"


def _sum(total: Total, func: Any, *args: Any, **kwargs: Any) -> Any:
    return total(func(*args, **kwargs))


def _against_count(total: Total, func: Any, tensor: Any, count: float, **kwargs: Any) -> Any:
    """Divides by, or compares with, a number that adds up over the ranks, such as `len(x)` or `numel()`."""
    result = func(tensor, total(tensor.new_full((), count, dtype=torch.float64)), **kwargs)
    return result.to(torch.result_type(tensor, 1.0)) if result.is_floating_point() else result


def _any(total: Total, func: Any, *args: Any, **kwargs: Any) -> Any:
    """Computes `any` or `all`."""
    own = func(*args, **kwargs)
    sign = 1 if func.__name__ == "any" else -1
    return (sign * total(sign * own.long(), is_maximum=True)).to(own.dtype)


def _longest(total: Total, func: Any, *args: Any) -> Any:
    """Unpacks sequences to the length of the whole batch's longest."""
    return func(*args[:-1], int(total(torch.tensor(args[-1], device="cpu"), is_maximum=True)))


def _extreme(total: Total, func: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """Computes a maximum or a minimum."""
    sign, find = (1, torch.amax) if func.__name__.endswith("max") else (-1, torch.amin)
    own = func(tensor, *args, **kwargs)
    signed = sign * (own.detach() if own.is_floating_point() else own.long())
    best = (sign * total(signed, is_maximum=True)).to(own.dtype)
    if not own.requires_grad:
        return best
    # torch divides the gradient among all elements that have the value. A trial's may differ by rounding.
    dims = args[0] if args else kwargs.get("dim", ())
    is_best = torch.isclose(own.detach(), best, rtol=8 * torch.finfo(own.dtype).eps, atol=0)
    ties = (tensor == find(tensor, dims, keepdim=True)).sum(dims).view(own.shape) * is_best
    sums, counts = total(torch.stack([own.double().where(is_best, 0) * ties, ties.double()]))
    return (sums / counts.detach()).to(own.dtype)


def _mean(total: Total, func: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    own = func(tensor, *args, **kwargs) if tensor.numel() else tensor.sum(*args, **kwargs)
    count = tensor.numel() // max(1, own.numel())
    return _ratio(total, own.double() * count, count)[0].to(own.dtype)


def _variance(total: Total, func: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    names = ("unbiased",) if args and isinstance(args[0], bool) else ("dim", "unbiased", "keepdim")
    given = {**dict(zip(names, args)), **kwargs}
    dim, correction = given.get("dim", given.get("axis")), given.get("correction", given.get("unbiased", 1))
    sums = tensor.double().sum(dim, keepdim=True)
    mean, count = _ratio(total, sums, tensor.numel() // max(1, sums.numel()))
    squares = total((tensor - mean).square().sum(dim, keepdim=given.get("keepdim", False)))
    variance = squares / (count - (1 if correction is None else float(correction)))
    return (variance.sqrt() if func.__name__ == "std" else variance).to(tensor.dtype)


def _loss(total: Total, func: Any, first: Any, *args: Any, **kwargs: Any) -> Any:
    """Computes a loss whose mean has a divisor in proportion to the size of its first argument."""
    if reduction_of(kwargs) == "sum":
        return total(func(first, *args, **kwargs))
    own = func(first, *args, **(kwargs if first.numel() else _summed(kwargs)))
    return _ratio(total, own.double() * first.numel(), first.numel())[0].to(own.dtype)


def _class_loss(total: Total, func: Any, scores: Any, target: Any, **kwargs: Any) -> Any:
    """Computes a loss whose mean is divided by the weights of the labels that it counts."""
    if target.is_floating_point() or reduction_of(kwargs) == "sum":
        return _loss(total, func, scores, target, **kwargs)
    counted = target != kwargs.get("ignore_index", -100)
    if kwargs.get("weight") is not None:
        counted = kwargs["weight"][(target * counted).long()] * counted
    own = func(scores, target, **_summed(kwargs))
    return _ratio(total, own.double(), counted.sum())[0].to(own.dtype)


def _summed(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {**{name: kwargs[name] for name in kwargs.keys() - {"size_average", "reduce"}}, "reduction": "sum"}


def _ratio(total: Total, sums: Any, count: Any) -> tuple[Any, Any]:
    """Returns the total of `sums` divided by the total of `count`, and the latter, from one exchange."""
    both = total(torch.cat([sums.reshape(-1), sums.new_zeros(1) + count]))
    divisor = both[-1].detach()
    return (both[:-1] / divisor).view(sums.shape), divisor


def _batch_norm(total: Total, func: Any, x: Any, running_mean: Any, running_var: Any, **kwargs: Any) -> Any:
    """Normalises by the whole batch's statistics. torch's `SyncBatchNorm` does that only on GPUs."""
    own_mean, own_var = (each.double() for each in _Moments.apply(x))
    own_count = x.numel() // x.shape[1]
    sums = torch.stack([own_mean, torch.addcmul(own_var, own_mean, own_mean)]) * own_count
    (mean, square), count = _ratio(total, sums, own_count)
    var = (square - mean * mean).clamp(min=0)
    if running_mean is not None:
        # As in torch, `data` hides the change from autograd, which may have saved these buffers.
        running_mean.data.lerp_(mean.detach().to(running_mean.dtype), kwargs["momentum"])
        unbiased = var.detach() * count / (count - 1)
        running_var.data.lerp_(unbiased.to(running_var.dtype), kwargs["momentum"])
    exact = torch.promote_types(x.dtype, torch.float32)
    weight = torch.ones_like(mean) if kwargs["weight"] is None else kwargs["weight"]
    bias = torch.zeros_like(mean) if kwargs["bias"] is None else kwargs["bias"]
    return _Normalise.apply(x, *(each.to(exact) for each in (mean, var, weight, bias)), kwargs["eps"])


def _by_channel(vector: Any, x: Any) -> Any:
    return vector.view(-1, *[1] * (x.ndim - 2))


class _Moments(torch.autograd.Function):  # type: ignore[misc]
    """Computes each channel's mean and variance, with the kernels of torch's norms, which are the fastest."""

    @staticmethod
    def forward(ctx: Any, x: Any) -> Any:
        exact, channels = x.to(torch.promote_types(x.dtype, torch.float32)), x.shape[1]
        area = math.prod(x.shape[2:])
        if not x.numel():
            mean, var = exact.new_zeros(channels), exact.new_zeros(channels)
        elif x.is_cpu and area >= _LARGE_AREA and x.is_contiguous():
            _, means, inverses = torch.native_group_norm(
                exact, None, None, len(x), channels, area, channels, 0
            )
            between, mean = torch.var_mean(means, 0, unbiased=False)
            var = between + inverses.pow(-2).mean(0)
        else:
            mean, var = torch.batch_norm_update_stats(exact, None, None, 0)
        ctx.save_for_backward(x, mean)
        return mean, var

    @staticmethod
    def backward(ctx: Any, of_mean: Any, of_var: Any) -> Any:
        x, mean = ctx.saved_tensors
        count = max(1, x.numel() // x.shape[1])
        slope, offset = 2 * of_var / count, of_mean / count
        if torch.is_grad_enabled() or not x.numel():
            return ((x - _by_channel(mean, x)) * _by_channel(slope, x) + _by_channel(offset, x)).to(x.dtype)
        # This is the formula above, in one torch kernel.
        return torch.batch_norm(x, slope, offset, mean, torch.zeros_like(mean), False, 0, 1, False)


class _Normalise(torch.autograd.Function):  # type: ignore[misc]
    """Applies batch norm with given statistics. Unlike torch's own, it gives those statistics gradients."""

    @staticmethod
    def forward(ctx: Any, x: Any, mean: Any, var: Any, weight: Any, bias: Any, eps: float) -> Any:
        ctx.save_for_backward(x, mean, var, weight)
        ctx.eps = eps
        return torch.batch_norm(x, weight, bias, mean, var, False, 0, eps, torch.backends.cudnn.enabled)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        x, mean, var, weight = ctx.saved_tensors
        inverse = (var + ctx.eps).rsqrt()
        scale = weight * inverse
        if torch.is_grad_enabled() or not x.numel():  # torch's result has no gradient for the statistics
            others = [0, *range(2, x.ndim)]
            of_x, of_bias = (gradient * _by_channel(scale, x)).to(x.dtype), gradient.sum(others)
            of_weight = (gradient * (x - _by_channel(mean, x))).sum(others) * inverse
        else:
            of_x, of_weight, of_bias = torch.ops.aten.native_batch_norm_backward(
                gradient, x, weight, mean, var, mean, inverse, False, ctx.eps, [True] * 3
            )
        return of_x, -of_bias * scale, -0.5 * of_weight * scale * inverse, of_weight, of_bias, None


_OF_TENSORS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("sum", "nansum", "count_nonzero"), _sum),
    **dict.fromkeys(("any", "all"), _any),
    **dict.fromkeys(("max", "min", "amax", "amin"), _extreme),
    **dict.fromkeys(("var", "std"), _variance),
    "mean": _mean,
}
_WITH_A_NUMBER = (
    *("div", "div_", "__truediv__", "__itruediv__"),
    *(form.format(name) for name in ("eq", "ne", "lt", "le", "gt", "ge") for form in ("{}", "__{}__")),
)
_LOSSES = [name for name in dir(F) if name.endswith("_loss") or name.startswith(("binary_cross", "kl_div"))]
# A call that combines its rows with one of these runs whole, even if only a branch depends on the result.
_OTHERS = (
    *("norm", "vector_norm", "dist", "prod", "logsumexp", "nanmean", "var_mean", "std_mean", "aminmax"),
    *("median", "nanmedian", "quantile", "nanquantile", "kthvalue", "mode", "argmax", "argmin"),
)
FUNCTIONS: dict[Any, Any] = {
    **{
        getattr(it, name): None
        for name in _OTHERS
        for it in (torch, torch.Tensor, torch.linalg)
        if hasattr(it, name)
    },
    **{getattr(owner, name): how for name, how in _OF_TENSORS.items() for owner in (torch, torch.Tensor)},
    **{getattr(F, name): _loss for name in _LOSSES},
    **{getattr(torch.Tensor, name): _against_count for name in _WITH_A_NUMBER},
    torch.div: _against_count,
    F.cross_entropy: _class_loss,
    F.nll_loss: _class_loss,
    F.batch_norm: _batch_norm,
    torch._pad_packed_sequence: _longest,
}
