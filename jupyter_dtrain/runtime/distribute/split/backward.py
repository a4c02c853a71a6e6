"""Wraps torch's backward passes, so that all ranks have the whole batch's gradients when one ends."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ....errors import DTrainError
from .. import state
from ..group import OutOfStepError, world
from . import drift, gradients, originals, progress
from .compiling import uncompiled
from .gradients import GradientAverager
from .originals import Original

_PASSES_FOR_A_GRAPH = 16  # for how many passes the graph of a gradient may still be used
_GRAD_OPTIONS = (
    *("grad_outputs", "retain_graph", "create_graph", "only_inputs"),
    *("allow_unused", "is_grads_batched", "materialize_grads"),
)


class _Passes:
    """Holds the state of the running backward pass, and what earlier passes have left to later ones."""

    def __init__(self) -> None:
        self.count = 0
        self.is_running = self.may_start_early = self.has_nested = False
        self.reached: set[GradientAverager] = set()  # by the running pass
        self.with_graph: dict[GradientAverager, int] = {}  # each with the last pass that may use its graph
        self.latest = -1  # the number of the averager of the latest call
        self.split_parameters = WeakIdKeyDictionary()
        self.others = (
            WeakIdKeyDictionary()
        )  # by optimiser: the averager of its parameters that no split call has


_passes = _Passes()


def patch() -> None:
    for name, wrapper in (("backward", _backward), ("grad", _grad)):
        setattr(torch.autograd, name, _wrapped(getattr(torch.autograd, name), uncompiled(wrapper)))
    originals.patch()
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    register_optimizer_step_pre_hook(uncompiled(_before_step))


def average_after(outputs: Iterable[Any], averager: GradientAverager) -> None:
    """Has the parameters' gradients averaged after every pass that reaches one of a call's outputs."""
    _passes.latest = averager.number
    if not averager.is_watching:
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
    """Notes that the running pass has reached an output of the averager's model."""
    if not _passes.is_running:
        raise DTrainError(
            "A backward pass through a split call must start in the cell's own thread and outside any model, "
            "or the ranks can't combine their gradients. Move it there, or submit with --procs 1."
        )
    _passes.reached.add(averager)
    # Only one model starts early, so that the ranks can't differ on the order. Its first pass shows whether
    # there are nested ones.
    is_known = averager.number == _passes.latest and averager.has_finished
    if is_known and _passes.may_start_early and not _passes.has_nested:
        averager.start_early()


def _backward(original: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs `torch.autograd.backward`, and then averages the gradients of the models that it reached."""
    if not state.is_in_step():
        if _passes.is_running:
            note_nesting()
        return original(tensors, *args, **kwargs)
    _passes.count += 1
    progress.require_a_split(_passes.count)
    if progress.has_split() and drift.is_due(_passes.count):
        drift.require_equal("the loss", tensors if isinstance(tensors, (list, tuple)) else [tensors])
    has_graph, reached = _creates_graph(args, kwargs), set[GradientAverager]()
    try:
        _run(lambda: original(tensors, *args, **kwargs), reached, has_graph, may_start_early=not has_graph)
    except Exception as error:  # which the loop may catch, as when it skips a batch that doesn't fit
        if progress.has_split() and not isinstance(error, OutOfStepError):
            _average(reached, has_graph, f"fails in a backward pass ({type(error).__name__})")
        raise
    if reached or _passes.with_graph:
        _average(reached, has_graph, "ends a backward pass")
    return None


def _average(reached: set[GradientAverager], has_graph: bool, purpose: str) -> None:
    """Averages the gradients of each model that a pass may have reached, in the same order on all ranks."""
    # A pass through a gradient's graph need not reach the call's outputs. Buckets that some ranks have
    # started early come first.
    averagers = sorted(
        {*reached, *_passes.with_graph}, key=lambda it: (it.number != _passes.latest, it.number)
    )
    # Without this exchange, a bucket would wait for ever for a rank that has reached other models.
    if len(set(world().exchange(purpose, (world().transfers, *(each.number for each in averagers))))) > 1:
        raise OutOfStepError("their backward passes have reached different parts of the models")
    for averager in averagers:
        averager.finish_with_graph() if has_graph else averager.finish()
    _passes.with_graph = {each: last for each, last in _passes.with_graph.items() if last > _passes.count}


def _grad(original: Any, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs `torch.autograd.grad`, and returns the whole batch's gradients."""
    if not state.is_in_step() or torch._C._are_functorch_transforms_active():
        return original(outputs, inputs, *args, **kwargs)
    if type(inputs) is dict:
        return dict(zip(inputs, _grad(original, outputs, list(inputs.values()), *args, **kwargs)))
    is_single = isinstance(inputs, (torch.Tensor, torch.autograd.graph.GradientEdge))
    inputs = [inputs] if is_single else list(inputs)
    options = {**dict(zip(_GRAD_OPTIONS, args)), **kwargs}
    if options.get("is_grads_batched") and progress.has_split():
        return _grad_in_turns(functools.partial(_grad, original, outputs, inputs), options)
    if not any(_is_split(each) or Original.of(each) for each in inputs):
        return _run(lambda: original(outputs, inputs, **options), set(), _creates_graph(args, kwargs))
    # One rank's rows may leave a parameter unused that another's use.
    lenient = {**options, "allow_unused": True, "materialize_grads": False}
    found = _differentiate(
        lambda targets: original(outputs, targets, **lenient), inputs, _creates_graph(args, kwargs)
    )
    for index in (index for index, each in enumerate(found) if each is None):
        if options.get("materialize_grads"):
            found[index] = torch.zeros_like(inputs[index], requires_grad=_creates_graph(args, kwargs))
        elif not options.get("allow_unused"):
            raise RuntimeError(
                f"The differentiated tensor at index {index} appears to not have been used in the graph. "
                "Pass allow_unused=True to get None for it."
            )
    return tuple(found)


def _grad_in_turns(grad: Callable[..., Any], options: dict[str, Any]) -> tuple[Any, ...]:
    """Handles `is_grads_batched` one gradient at a time, since `vmap` can't pass through an exchange."""
    given = options["grad_outputs"]
    batches = [given] if isinstance(given, torch.Tensor) else list(given)
    single = {**options, "is_grads_batched": False, "retain_graph": True}
    turns = [grad(**{**single, "grad_outputs": list(each)}) for each in zip(*batches)]
    return tuple(None if each[0] is None else torch.stack(each) for each in zip(*turns))


def _differentiate(gradients_by: Callable[[Any], Any], inputs: Sequence[Any], has_graph: bool) -> list[Any]:
    """Returns the whole batch's gradients of `inputs`, which include split calls' parameters or outputs."""
    insides = [Original.of(each) for each in inputs]
    targets = [inside.edge if inside else each for each, inside in zip(inputs, insides)]
    found = list(_run(lambda: gradients_by(targets), set(), has_graph))
    split = [index for index, each in enumerate(inputs) if _is_split(each)]
    with torch.set_grad_enabled(has_graph):
        means = gradients.means([inputs[index] for index in split], [found[index] for index in split])
        for index, mean in zip(split, means):
            found[index] = mean
        return [it.gathered(each) if it and each is not None else each for each, it in zip(found, insides)]


def _creates_graph(args: Any, kwargs: dict[str, Any]) -> bool:
    return bool(args[2] if len(args) > 2 else kwargs.get("create_graph"))


def _run(
    run: Callable[[], Any], reached: set[GradientAverager], has_graph: bool, may_start_early: bool = False
) -> Any:
    """Runs a pass, and adds to `reached` the averagers of the calls that it goes through."""
    _passes.is_running, _passes.may_start_early, _passes.reached = True, may_start_early, reached
    try:
        with state.local_work(can_exchange=True):
            return run()
    finally:
        _passes.is_running, _passes.reached = False, set()
        if has_graph:
            _passes.with_graph.update(dict.fromkeys(reached, _passes.count + _PASSES_FOR_A_GRAPH))


def _is_split(value: Any) -> bool:
    """Tells whether a value is a parameter of a model that has had a split call."""
    return isinstance(value, torch.Tensor) and value in _passes.split_parameters


def _before_step(optimiser: Any, *_: object) -> None:
    """Averages the gradients of parameters outside split calls. Their rounding differs, and would add up."""
    if state.is_in_step() and progress.has_split():
        stepped = (each for group in optimiser.param_groups for each in group["params"])
        others = [each for each in stepped if each.grad is not None and not _is_split(each)]
        if others:
            averager = _passes.others.get(optimiser)
            if not averager or list(map(id, averager.parameters)) != list(map(id, others)):
                sparse = [each for each in others if each.grad.is_sparse]
                averager = _passes.others[optimiser] = GradientAverager(others, sparse)
            averager.finish()
