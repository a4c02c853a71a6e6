"""Wraps torch's backward passes, so that all ranks have the whole batch's gradients when one ends."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from .. import state
from ..group import world
from . import drift, progress
from .compiling import uncompiled
from .gradients import GradientAverager
from .rows import leave

_PASSES_FOR_A_GRAPH = 16  # for how many passes the graph of a gradient may still be used


class _Passes:
    def __init__(self) -> None:
        self.count = 0
        self.is_running = self.may_start_early = self.has_nested = False
        self.reached: set[GradientAverager] = set()  # by the running pass
        self.with_graph: dict[GradientAverager, int] = {}  # and the last pass that may use the graph
        self.latest: GradientAverager | None = None
        self.finished: set[int] = set()
        self.split_parameters = WeakIdKeyDictionary()
        self.others = WeakIdKeyDictionary()  # by optimiser


_passes = _Passes()


def patch() -> None:
    for name, wrapper in (("backward", _backward), ("grad", _grad)):
        setattr(torch.autograd, name, _wrapped(getattr(torch.autograd, name), uncompiled(wrapper)))
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    register_optimizer_step_pre_hook(uncompiled(_before_step))


def average_after(outputs: Iterable[Any], averager: GradientAverager) -> None:
    """Has the parameters' gradients averaged after every pass that reaches one of a call's outputs."""
    if averager is not _passes.latest:
        _passes.latest = averager
        _passes.split_parameters.update(dict.fromkeys(averager.parameters))
        averager.watch()
    for output in outputs:
        if isinstance(output, torch.Tensor) and output.grad_fn is not None:
            output.grad_fn.register_prehook(functools.partial(_reach, averager))


def note_nesting() -> None:
    """Notes that passes run inside others. A gradient is then complete only when the outermost one ends."""
    _passes.has_nested = True


def _wrapped(original: Any, wrapper: Callable[..., Any]) -> Any:
    return functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs))


def _reach(averager: GradientAverager, _: object) -> None:
    if _passes.is_running:
        _passes.reached.add(averager)
        # Only one model starts early, so that the ranks can't differ on the order. Its first pass shows
        # whether there are nested ones.
        is_known = averager is _passes.latest and averager.number in _passes.finished
        if is_known and _passes.may_start_early and not _passes.has_nested:
            averager.start_early()


def _backward(original: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    if not state.is_in_step():
        if _passes.is_running:
            note_nesting()
        return original(tensors, *args, **kwargs)
    _passes.count += 1
    progress.require_a_split(_passes.count)
    if progress.has_split() and drift.is_due(_passes.count):
        drift.require_equal("the loss", [tensors] if isinstance(tensors, torch.Tensor) else tensors)
    has_graph = bool(args[2] if len(args) > 2 else kwargs.get("create_graph"))
    _, reached = _run(lambda: original(tensors, *args, **kwargs), has_graph, may_start_early=not has_graph)
    if reached or _passes.with_graph:
        world().exchange("ends a backward pass", None)  # a bucket alone would wait for ever for a rank
    # A pass through a gradient's graph need not reach the call's outputs.
    for averager in sorted({*reached, *_passes.with_graph}, key=lambda each: -each.number):
        averager.finish_with_graph() if has_graph else averager.finish()
        _passes.finished.add(averager.number)
    _passes.with_graph = {each: last for each, last in _passes.with_graph.items() if last > _passes.count}
    return None


def _grad(original: Any, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    if not state.is_in_step() or torch._C._are_functorch_transforms_active() or isinstance(inputs, dict):
        return original(outputs, inputs, *args, **kwargs)
    inputs = (
        (inputs,) if isinstance(inputs, (torch.Tensor, torch.autograd.graph.GradientEdge)) else tuple(inputs)
    )
    has_graph = bool(args[2] if len(args) > 2 else kwargs.get("create_graph"))
    found, _ = _run(lambda: original(outputs, inputs, *args, **kwargs), has_graph, may_start_early=False)
    results = list(found)
    indices = [index for index, each in enumerate(inputs) if _is_split(each)]
    if indices:
        used = world().exchange(
            "derives by parameters", {each for each in indices if found[each] is not None}
        )
        for index in sorted(set().union(*used)):
            own = torch.zeros_like(inputs[index]) if found[index] is None else found[index]
            with torch.set_grad_enabled(has_graph):
                results[index] = leave(own, world(), is_equal=False)
    return tuple(results)


def _run(run: Callable[[], Any], has_graph: bool, may_start_early: bool) -> tuple[Any, set[GradientAverager]]:
    _passes.is_running, _passes.may_start_early, _passes.reached = True, may_start_early, set()
    try:
        with state.local_work(can_exchange=True):
            result = run()
    finally:
        _passes.is_running = False
    if has_graph:
        _passes.with_graph.update(dict.fromkeys(_passes.reached, _passes.count + _PASSES_FOR_A_GRAPH))
    return result, _passes.reached


def _is_split(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value in _passes.split_parameters


def _before_step(optimiser: Any, *_: object) -> None:
    """Averages the gradients that no split call has. They differ only by rounding, but that would grow."""
    if state.is_in_step() and progress.has_split():
        stepped = (each for group in optimiser.param_groups for each in group["params"])
        others = [each for each in stepped if each.grad is not None and not _is_split(each)]
        if others:
            averager = _passes.others.get(optimiser)
            if not averager or list(map(id, averager.parameters)) != list(map(id, others)):
                sparse = [each for each in others if each.grad.is_sparse]
                averager = _passes.others[optimiser] = GradientAverager(others, sparse)
            averager.finish()
