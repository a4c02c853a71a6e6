"""Gives the code the full gradient of a split call's output, as Grad-CAM needs for a hidden layer's.

An output is a gathered copy. What the model went on to compute from it reaches only the *original*, which
each rank has inside the call. So `torch.autograd.grad`, `register_hook` and `retain_grad` are sent there.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from .. import state
from .lazy import LazyTensor
from .rows import Layout, Shares


class Original:
    """Stands for the rows from which an output was gathered, and converts their gradients."""

    def __init__(self, node: Any) -> None:
        self.edge = torch.autograd.graph.GradientEdge(*node.next_functions[0])
        self._shares, self._layout = node.shares, node.layout
        self.gathered = functools.partial(_gathered, node.shares, node.layout)

    @classmethod
    def of(cls, value: Any) -> Original | None:
        """Returns the original of a split call's output, or None for any other value."""
        node = value.grad_fn if isinstance(value, torch.Tensor) else None
        return cls(node) if type(node).__name__ in ("_GatherBackward", "_DeferBackward") else None

    def register_hook(self, hook: Callable[[Any], Any]) -> Any:
        """Calls `hook` with the whole batch's gradient, and passes on this rank's rows of its result."""
        # The node holds `run`, so `run` must not hold the node.
        index, shares, layout = self.edge.output_nr, self._shares, self._layout

        def run(gradients: Any) -> Any:
            own = gradients[index]
            new = None if own is None else hook(_gathered(shares, layout, own))
            if new is None:
                return None
            return (*gradients[:index], shares.gradient_of_own(new, layout), *gradients[index + 1 :])

        return self.edge.node.register_prehook(run)


def patch() -> None:
    """Sends `register_hook` and `retain_grad` of a split call's output to its original."""
    register_hook, retain_grad = torch.Tensor.register_hook, torch.Tensor.retain_grad

    @functools.wraps(register_hook)
    def new_register_hook(self: Any, hook: Any) -> Any:
        original = _in_step_original(self)
        return original.register_hook(hook) if original else register_hook(self, hook)

    @functools.wraps(retain_grad)
    def new_retain_grad(self: Any) -> None:
        if not (original := _in_step_original(self)):
            retain_grad(self)
        elif "retains" not in self.grad_fn.metadata:
            self.grad_fn.metadata["retains"] = True
            whole = self.whole() if isinstance(self, LazyTensor) else self
            original.register_hook(functools.partial(_retain, weakref.ref(whole), []))

    torch.Tensor.register_hook, torch.Tensor.retain_grad = new_register_hook, new_retain_grad


def _in_step_original(tensor: Any) -> Original | None:
    return Original.of(tensor) if not torch.compiler.is_compiling() and state.is_in_step() else None


def _gathered(shares: Shares, layout: Layout, gradient: Any) -> Any:
    return shares.gather(gradient, layout) / shares.group.size


def _retain(reference: Any, has_gradient: list[bool], gradient: Any) -> None:
    """Adds a gradient to the `grad` of a weakly held tensor, as `retain_grad` does."""
    if (tensor := reference()) is not None:
        # Reading a missing gradient of a tensor that is no leaf would warn.
        tensor.grad = gradient + tensor.grad if has_gradient and tensor.grad is not None else gradient
        has_gradient[:] = [True]
