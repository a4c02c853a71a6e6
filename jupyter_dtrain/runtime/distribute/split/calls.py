"""Takes over the outermost calls of modules, and decides for each whether it is split or runs whole."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Hashable, Iterator
from typing import Any

import torch

from ...system.import_hooks import when_imported
from .. import state
from ..group import world
from . import backward, checking, compiling, drift, plans, progress, recomputation
from .models import Call, Model
from .plans import Plan
from .rows import Shares
from .splitting import OffPlan, SplitCall

_RECHECK_FACTOR = 16  # a kind of call is checked again when the job has made this many times more calls
_ATTEMPTS = 3  # at finding rows that show what a call did beyond its plan
_MOST_KINDS = 256
_SMALLEST_PART = 2  # layers; a smaller part of a model that runs whole isn't worth its exchanges
_SINGLE_ROW = "it is given a single row"
_UNINITIALISED = "its first call creates its parameters"


@dataclasses.dataclass
class _Verdict:
    plan: Plan | None
    reason: str  # why there is no plan
    checked: int  # the number of the call at which it was reached
    due: int  # the number of the call from which on it is checked again


class _Calls:
    original: Any = None  # torch's own `Module.__call__`
    is_inside = False  # of an outermost call
    is_in_whole = False  # of a call that runs whole, and whose parts may be split
    count = splits = 0


_calls = _Calls()


def patch() -> None:
    original = _calls.original = torch.nn.Module.__call__
    outermost = compiling.uncompiled(_outermost)

    @functools.wraps(original)
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _forward(self, *args, **kwargs) if _calls.is_inside else outermost(self, args, kwargs)

    torch.nn.Module.__call__ = call
    compiling.patch(original)
    backward.patch()
    when_imported("torch.utils.checkpoint", recomputation.patch)


def _forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if type(module) is torch.nn.TransformerEncoder and not (module.training or torch.compiler.is_compiling()):
        with torch._C.DisableTorchFunction():  # or it leaves its fast path, which zeroes the padding
            return _calls.original(module, *args, **kwargs)
    return _calls.original(module, *args, **kwargs)


def _outermost(module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if not state.is_in_step() or not (module._modules or module._parameters):
        return _forward(module, *args, **kwargs)
    model = Model.of(module)
    if not model.parameters or (_calls.is_in_whole and model.layer_count < _SMALLEST_PART):
        return _run_whole(module, args, kwargs, with_split_parts=False)
    _calls.count += 1
    call = Call(model, module, _forward, args, kwargs)
    reason = obstacle = _obstacle(call)
    if not obstacle:
        with _setting("is_inside"):
            output, reason = _try_to_split(call)
        if not reason:
            return output
    is_passing = reason in (
        _SINGLE_ROW,
        checking.EQUAL_ROWS,
        _UNINITIALISED,
    )  # as a last batch or a warm-up is
    model.odd_calls = model.odd_calls + 1 if is_passing else 0
    if not _calls.is_in_whole:
        is_notable = not is_passing or (model.row_dim is None and model.odd_calls > _ATTEMPTS)
        progress.note_whole(model.name, _is_training(model), reason, is_notable)
    has_parts = not (obstacle or is_passing or model.is_compiled)
    return _run_whole(module, args, kwargs, with_split_parts=has_parts)


def _run_whole(module: Any, args: Any, kwargs: dict[str, Any], with_split_parts: bool) -> Any:
    with _setting("is_in_whole" if with_split_parts else "is_inside"):
        return _forward(module, *args, **kwargs)


def _obstacle(call: Call) -> str:
    if recomputation.is_around_calls():
        return "it is called from `torch.utils.checkpoint`. Move that inside the model"
    if torch._C._are_functorch_transforms_active():
        return "it is called under a `torch.func` transform"
    if torch.jit.is_tracing() or torch._C._len_torch_dispatch_stack() or torch.compiler.is_exporting():
        return "it is being traced"
    if any(torch.nn.parameter.is_lazy(each) for each in call.model.parameters):
        return _UNINITIALISED
    return call.model.obstacle()


def _try_to_split(call: Call) -> tuple[Any, str]:
    """Returns the output, or else the reason why the call must run whole."""
    model, group = call.model, world()
    first = plans.first_batch(call)
    if first is None or _has_one_row(call, first):
        return None, _SINGLE_ROW if first is not None else "it is given no tensor with rows"
    verdict = model.kinds.get(_kind(call, first))
    if not verdict or verdict.due <= _calls.count or (verdict.plan and not verdict.plan.rows_of(call)):
        verdict = _check(call, first, attempt=0)
    for attempt in range(1, _ATTEMPTS + 1):
        if not verdict.plan:
            return None, _SINGLE_ROW if call.leaves[first].shape[0] == 1 else verdict.reason
        shares = Shares(verdict.plan.rows_of(call) or 0, group)
        _calls.splits += 1
        try:
            split = SplitCall(call, verdict.plan, shares)
            output = split.run(
                is_checked=verdict.checked == _calls.count, compares=drift.is_due(_calls.splits)
            )
        except OffPlan as problem:
            reason = str(problem)
            if attempt < _ATTEMPTS:
                verdict = _check(call, first, attempt=_calls.count + attempt)
        else:
            model.misses = 0
            progress.note_split(model.name, _is_training(model), shares.counts)
            return output, ""
    model.misses += 1
    if model.misses >= _ATTEMPTS:
        verdict.plan, verdict.reason = None, reason
    return None, reason


def _check(call: Call, first: int, attempt: int) -> _Verdict:
    model, group = call.model, world()
    drift.require_equal(f"the weights of `{model.name}`", model.parameters)
    with recomputation.turned_off():
        found = checking.find_plan(call, group.size, attempt)
    answers = group.exchange(f"checks `{model.name}`", found.division if isinstance(found, Plan) else found)
    if len(set(answers)) > 1:
        found = next(
            (each for each in answers if isinstance(each, str)), "its check differs between the ranks"
        )
    kind, due = _kind(call, first), _RECHECK_FACTOR * (_calls.count + 1)
    if isinstance(found, Plan):
        verdict = _Verdict(
            found.including(getattr(model.kinds.get(kind), "plan", None)), "", _calls.count, due
        )
    else:
        verdict = _Verdict(None, found, _calls.count, 0 if found == checking.EQUAL_ROWS else due)
    if len(model.kinds) >= _MOST_KINDS:
        del model.kinds[next(iter(model.kinds))]
    model.kinds[kind] = verdict
    if verdict.plan:
        model.row_dim = verdict.plan.division[first]
    return verdict


def _kind(call: Call, first: int) -> Hashable:
    return call.kind(), tuple([size < 2 * world().size for size in call.leaves[first].shape[:2]])


def _has_one_row(call: Call, first: int) -> bool:
    dim, shape = call.model.row_dim, call.leaves[first].shape
    return dim is not None and dim < len(shape) and shape[dim] == 1


def _is_training(model: Model) -> bool:
    return bool(torch.is_grad_enabled()) and any(each.requires_grad for each in model.parameters)


@contextlib.contextmanager
def _setting(name: str) -> Iterator[None]:
    old = getattr(_calls, name)
    setattr(_calls, name, True)
    try:
        yield
    finally:
        setattr(_calls, name, old)
