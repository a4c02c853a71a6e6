"""Intercepts the outermost calls of modules, and decides for each whether it is split or runs whole."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any

import torch

from ...system.import_hooks import when_imported
from .. import state
from ..agreement import sigterm
from ..group import world
from ..patching import setting
from . import backward, checking, compiling, drift, interception, plans, progress, rechecking, recomputation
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
_TRACED = "it is being traced"
_NO_ROWS = "it is given no tensor with rows"
_FEW_ROWS = "it fails on the single row that a rank would get"
# These reasons are usually temporary, as for a last batch, a sample or a first call.
_TEMPORARY = (
    _SINGLE_ROW,
    _UNINITIALISED,
    _TRACED,
    _NO_ROWS,
    _FEW_ROWS,
    checking.EQUAL_ROWS,
    checking.KEEPS_MORE,
)


@dataclasses.dataclass
class _CheckResult:
    """Holds the result of checking one kind of call, and when to check it again."""

    plan: Plan | None
    reason: str  # why there is no plan
    checked: int  # the number of the call at which it was reached
    due: int  # the number of the call from which on it is checked again
    coincidences: int = 0  # without a plan: sizes that were equal, and may have misled the check

    def holds_for(self, call: Call, first: int) -> bool:
        """Tells whether the result applies to a call, which then needs no new check."""
        if self.due <= _calls.count:
            return False
        return (
            bool(self.plan.rows_of(call))
            if self.plan
            else plans.coincidences(call, first) >= self.coincidences
        )


class _Calls:
    """Holds what kind of call is running, and counts the calls so far."""

    original: Any = None  # torch's own `Module.__call__`
    is_inside = False  # of an outermost call
    is_in_whole = False  # of a call that runs whole, and whose parts may be split
    count = splits = 0


_calls = _Calls()


def patch() -> None:
    """Replaces `Module.__call__`, and prepares backward passes, the compiler and checkpointing for splits."""
    original = _calls.original = torch.nn.Module.__call__
    outermost = compiling.uncompiled(_outermost)

    @functools.wraps(original)
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _calls.is_inside or not (self._modules or self._parameters):
            return _forward(self, *args, **kwargs)
        return outermost(self, args, kwargs, compiling.around())

    torch.nn.Module.__call__ = call
    compiling.leave_untraced(call, _forward, compiling.around)
    compiling.patch(original)
    backward.patch()
    when_imported("torch.utils.checkpoint", recomputation.patch)
    when_imported("transformers.masking_utils", interception.keep_mask_tests_local)


def _forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Runs a module's call as torch would."""
    if type(module) is torch.nn.TransformerEncoder and not (module.training or torch.compiler.is_compiling()):
        with torch._C.DisableTorchFunction():  # or it leaves its fast path, which zeroes the padding
            return _calls.original(module, *args, **kwargs)
    return _calls.original(module, *args, **kwargs)


def _outermost(module: Any, args: Any, kwargs: dict[str, Any], compiler: Any) -> Any:
    """Splits a call that is inside no other, or else runs it whole and reports why."""
    forward = functools.partial(compiling.compiled_by, compiler, _forward) if compiler else _forward
    if not state.is_in_step():
        return _forward(module, *args, **kwargs)
    model, has_parts = Model.of(module), False
    if model.is_worth_splitting(_SMALLEST_PART if _calls.is_in_whole else 1):
        sigterm.handle_together()
        _calls.count += 1
        model.is_compiled |= bool(compiler)
        call = Call(model, module, forward, args, kwargs)
        reason = obstacle = _obstacle(call)
        if not obstacle:
            with setting(_calls, "is_inside", True):
                output, reason = _try_to_split(call)
            if not reason:
                return output
        is_temporary, is_training = reason in _TEMPORARY, _is_training(model)
        if not _calls.is_in_whole:
            progress.note_whole(model.name, is_training, reason, is_temporary)
        is_minor = not is_training and model.row_dim is not None  # as are the steps of `generate`
        has_parts = not (obstacle or is_temporary or is_minor or model.is_compiled)
    with setting(_calls, "is_in_whole" if has_parts else "is_inside", True):
        return forward(module, *args, **kwargs)


def _obstacle(call: Call) -> str:
    """Returns a reason to run whole that needs no check, or "" if there is none."""
    if recomputation.is_around_calls():
        return "it is called from `torch.utils.checkpoint`. Move that inside the model"
    if torch._C._are_functorch_transforms_active():
        return "it is called under a `torch.func` transform"
    if getattr(torch.autograd.forward_ad, "_current_level", -1) >= 0:
        return "it is called under forward-mode differentiation"
    is_exporting = getattr(torch.compiler, "is_exporting", bool)  # new in torch 2.7
    if torch.jit.is_tracing() or torch._C._len_torch_dispatch_stack() or is_exporting():
        return _TRACED
    if any(torch.nn.parameter.is_lazy(each) for each in call.model.parameters):
        return _UNINITIALISED
    return call.model.obstacle()


def _try_to_split(call: Call) -> tuple[Any, str]:
    """Returns the output, or else the reason why the call must run whole."""
    model, group = call.model, world()
    first = plans.first_batch(call)
    if first is None or _has_one_row(call, first):
        has_tensor = any(isinstance(each, torch.Tensor) for each in call.leaves[: call.argument_count])
        return None, _SINGLE_ROW if has_tensor else _NO_ROWS
    result = model.kinds.get(_kind(call, first))
    if not result or not result.holds_for(call, first):
        result = _check(call, first, attempt=0)
    for attempt in range(1, _ATTEMPTS + 1):
        if not result.plan:
            return None, _shortage_of_rows(call, first) or result.reason
        shares = Shares(result.plan.rows_of(call) or 0, group)
        _calls.splits += 1
        try:
            split = SplitCall(call, result.plan, shares)
            output = split.run(
                is_checked=result.checked == _calls.count, compares=drift.is_due(_calls.splits)
            )
        except OffPlan as problem:
            reason = str(problem)
            if attempt < _ATTEMPTS:
                result = _check(call, first, attempt=_calls.count + attempt)
        else:
            model.misses = 0
            progress.note_split(model.name, _is_training(model), shares.counts)
            return output, ""
    model.misses += 1
    if model.misses >= _ATTEMPTS:
        result.plan, result.reason = None, reason
    return None, reason


def _check(call: Call, first: int, attempt: int) -> _CheckResult:
    """Checks a call, and stores and returns the result for its kind. `first` is the index of its batch."""
    model = call.model
    drift.require_equal(f"the weights of `{model.name}`", model.parameters)
    found, earlier = _find_plan(call, attempt), model.kinds.get(_kind(call, first))
    if isinstance(found, str) and not attempt and earlier and earlier.plan and earlier.plan.rows_of(call):
        calls = range(earlier.checked, _calls.count)
        found = rechecking.confirmed(call, earlier.plan, found, functools.partial(_find_plan, call), calls)
    if (
        isinstance(found, str)
        and found not in _TEMPORARY
        and model.add_batch_size(call.leaves[first].shape[:2])
    ):
        call.read_inputs()
        found = _find_plan(call, attempt)
    kind, due = _kind(call, first), _RECHECK_FACTOR * (_calls.count + 1)
    if isinstance(found, Plan):
        result = _CheckResult(
            found.including(getattr(model.kinds.get(kind), "plan", None)), "", _calls.count, due
        )
    else:
        due = 0 if found == checking.EQUAL_ROWS else due
        result = _CheckResult(None, found, _calls.count, due, plans.coincidences(call, first))
    if len(model.kinds) >= _MOST_KINDS:
        del model.kinds[next(iter(model.kinds))]
    model.kinds[kind] = result
    if result.plan:
        model.row_dim = result.plan.division[first]
    return result


def _find_plan(call: Call, attempt: int) -> Plan | str:
    """Returns the result of a check, on which all ranks agree."""
    model, group = call.model, world()
    with recomputation.turned_off():
        found = checking.find_plan(call, group.size, attempt)
    answers = group.exchange(f"checks `{model.name}`", found.division if isinstance(found, Plan) else found)
    if len(set(answers)) > 1:
        found = next(
            (each for each in answers if isinstance(each, str)), "its check differs between the ranks"
        )
    return found


def _kind(call: Call, first: int) -> Hashable:
    """Returns the key of a call's result: its kind, and whether a rank might get fewer than two rows."""
    return call.kind(), tuple([size < 2 * world().size for size in call.leaves[first].shape[:2]])


def _has_one_row(call: Call, first: int) -> bool:
    dim, shape = call.model.row_dim, call.leaves[first].shape
    return dim is not None and dim < len(shape) and shape[dim] == 1


def _shortage_of_rows(call: Call, first: int) -> str:
    """Returns a plainer reason for a failed check, if the call has too few rows to share."""
    batch, dim = call.leaves[first], call.model.row_dim
    if batch.shape[0] == 1 or (batch.ndim == 1 and batch.is_floating_point()):  # the features of one sample
        return _SINGLE_ROW
    return _FEW_ROWS if dim is not None and dim < batch.ndim and batch.shape[dim] < 2 * world().size else ""


def _is_training(model: Model) -> bool:
    return bool(torch.is_grad_enabled()) and any(each.requires_grad for each in model.parameters)
