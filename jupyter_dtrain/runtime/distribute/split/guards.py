"""Raises for bad input to a torch kernel before a GPU sees it, since a failed check there disables the GPU.

A trial can cause such input where the whole batch does not: a graph's edges are out of range for a few rows.
"""

from __future__ import annotations

from typing import Any

import torch


def require_valid(name: str, arguments: dict[str, Any]) -> None:
    """Raises if the torch kernel `name` is given an index out of range, or an invalid probability."""
    tensor, index = arguments.get("self"), arguments.get("index", arguments.get("indices"))
    if name == "embedding":
        _require_below(name, index, len(arguments["weight"]))
    elif not isinstance(tensor, torch.Tensor) or not tensor.ndim:
        return
    elif name in ("nll_loss_forward", "nll_loss2d_forward"):
        labels = arguments["target"]
        _require_below(name, labels * (labels != arguments["ignore_index"]), tensor.shape[tensor.ndim > 1])
    elif name in ("binary_cross_entropy", "multinomial"):
        if not ((tensor >= 0) & (tensor.isfinite() if name == "multinomial" else tensor <= 1)).all():
            raise ValueError(f"`{name}` is given numbers that are no probabilities")
    elif isinstance(index, (list, tuple)):
        dim = 0
        for each in index:
            is_mask = isinstance(each, torch.Tensor) and each.dtype in (torch.bool, torch.uint8)
            _require_below(name, None if is_mask else each, tensor.shape[dim])
            dim += each.ndim if is_mask else 1
    elif isinstance(index, torch.Tensor) and type(arguments.get("dim")) is int:
        _require_below(name, index, tensor.shape[arguments["dim"]])


def _require_below(name: str, index: Any, limit: int) -> None:
    if (
        isinstance(index, torch.Tensor)
        and index.numel()
        and not -limit <= int(index.min()) <= int(index.max()) < limit
    ):
        raise IndexError(f"an index of `{name}` is out of range")
