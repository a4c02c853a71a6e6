"""Finds how a call can be split, by running it on a few rows, whole and in two parts, and comparing."""

from __future__ import annotations

import contextlib
import enum
import random
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .. import state
from . import differentiation, plans
from .classification import treatment_for
from .comparison import Comparison
from .differentiation import needs_gradient
from .holders import Entry
from .interception import Treatment, names_of
from .lazy import LazyTensor
from .models import Call
from .plans import Division, Plan
from .trials import DEPENDS_ON_OTHER_ROWS, Totals, Trial, Unsplittable
from .zeros import replaced, zeros_of

KEEPS_MORE = "it keeps something new at every call"
EQUAL_ROWS = "its rows are all equal, so that a check can't tell whether it mixes them"
_FAILS = "it fails on a part of the batch"
# What a trial on more rows may cost: the size of its largest tensor, and the torch kernels it runs.
_MOST_BYTES, _MOST_OPERATORS = 16 << 20, 20_000
_HALF_TYPES = {torch.float16, torch.bfloat16}


class Evidence(enum.IntEnum):
    """Says what a failed check shows about earlier calls of its kind. The highest of the ranks' counts."""

    EARLIER_CALLS = 0  # they ran the same lines, so they may have been wrong
    NONE = 1  # the model gives no finite numbers, or none at all
    ONLY_THIS_CALL = 2  # it takes a new path, which a split call would have shown, or the cause is rounding


class _FoundState(BaseException):
    """Restarts a check when the call sets something that was not yet known as the model's state."""


def find_plan(call: Call, ranks: int, attempt: int) -> Plan | str:
    """Returns how to split calls like this one, or else why they can't be. `attempt` picks the rows."""
    with state.local_work(can_exchange=True), _plain_precision(call):
        for _ in range(4):
            with contextlib.suppress(_FoundState):
                return _search(call, ranks, attempt)
            call.read_inputs()
    return KEEPS_MORE


def evidence_against(plan: Plan, call: Call, ranks: int) -> Evidence:
    """Returns what a failed check of `call` shows about the earlier calls that were split by `plan`."""
    try:
        with state.local_work(can_exchange=True), _plain_precision(call):
            trial = _Check(call, plan.division, ranks, attempt=0).run_whole()
    except Unsplittable:
        return Evidence.ONLY_THIS_CALL
    except Exception:
        return Evidence.NONE
    if names_of(trial.seen - plan.checked):
        return Evidence.ONLY_THIS_CALL
    if any(isinstance(each, torch.Tensor) and bool(each.isnan().any()) for each in trial.leaves):
        return Evidence.NONE
    return Evidence.ONLY_THIS_CALL if trial.dtypes & _HALF_TYPES else Evidence.EARLIER_CALLS


def is_inconclusive(reason: str) -> bool:
    """Tells whether a check has ended before it could compare anything."""
    return reason.startswith((_FAILS, EQUAL_ROWS))


def describe(error: BaseException) -> str:
    """Returns an error's type and first line."""
    line = str(error).partition("\n")[0][:200]
    return f"{type(error).__name__}: {line}"


def _search(call: Call, ranks: int, attempt: int) -> Plan | str:
    """Returns the plan of the first division that passes its check, or else the likeliest reason."""
    first = plans.first_batch(call)
    reasons, errors = [], []
    for division in plans.divisions(call, first) if first is not None else ():
        try:
            return _plan_for(call, division, ranks, attempt)
        except Unsplittable as refusal:
            reasons.append(str(refusal))
            if reasons[0] == EQUAL_ROWS:
                break
        except Exception as error:
            errors.append(f"{_FAILS} ({describe(error)})")
    return [*reasons, *errors, "it is given no tensor with rows"][0]


def _plan_for(call: Call, division: Division, ranks: int, attempt: int) -> Plan:
    """Checks a call as it is, and again without the zeros that may switch a part of the model off."""
    plan = _Check(call, division, ranks, attempt).plan()
    if zeros := zeros_of(call):
        # The model need not work with other values, as when they are flags.
        with contextlib.suppress(Exception), replaced(zeros):
            plan.outputs.update(_Check(call, division, ranks, attempt).plan().outputs)
    return plan


class _Check:
    """Checks whether one division of a call's inputs gives the same results as the whole call."""

    def __init__(self, call: Call, division: Division, ranks: int, attempt: int) -> None:
        self._call, self._division = call, division
        pairs = zip(call.leaves, division)
        self._batch_size = next(plans.sizes_of(leaf)[dim] for leaf, dim in pairs if dim is not None)
        # A single row is a case of its own, as after `squeeze()`, so it is tried only if a rank will get one.
        self._counts = (1, 2) if self._batch_size < 2 * ranks else (2, 3)
        self._rows = _choose_rows(self._batch_size, sum(self._counts), attempt)
        self._halves = self._rows[: self._counts[0]], self._rows[self._counts[0] :]
        self._parameters = [each for each in call.model.parameters if each.requires_grad]
        self._dims = [*division, *[None] * len(self._parameters)]  # of the inputs, then the parameters
        self._with_gradients = {
            index for index in range(call.argument_count) if needs_gradient(call.leaves[index])
        }
        self._whole, self._treatment, self._totals = Trial(), Treatment(), Totals()
        self._sizes: list[float] = []  # of the whole's outputs

    def plan(self) -> Plan:
        """Runs the trials and returns the plan, or raises `Unsplittable`."""
        whole = self._whole
        expected = self._differentiate(whole, self._rows)
        self._require_known_state()
        comparison = Comparison(whole, self._counts)
        parts = [Trial(), Trial()]
        gradients = [self._differentiate(part, rows) for part, rows in zip(parts, self._halves)]
        self._treatment, checked = treatment_for([whole, *parts])
        if self._treatment.row_reductions:
            parts.clear()  # which frees their outputs
            parts, gradients = self._differentiate_with_totals(comparison)
        layouts = comparison.layouts(parts)
        comparison.require_same_changes(parts)
        comparison.require_gradients(differentiation.combined(gradients, self._dims), expected)
        whole.leaves = parts[0].leaves = []
        self._look_further(parts[1], comparison, layouts)
        changed = {key: holder for key, (holder, _) in whole.changes.items()}
        outputs, reads_values = {whole.outline: layouts}, whole.reads_values
        return Plan(
            self._division, outputs, self._treatment, checked, self._with_gradients, changed, reads_values
        )

    def _look_further(self, part: Trial, comparison: Comparison, layouts: Sequence[Any]) -> None:
        """Runs trials for what the first ones can miss. It skips any in which the model raises an error."""
        with contextlib.suppress(Exception):
            self._replace_a_row(part, comparison, layouts)
        part.leaves = []
        with contextlib.suppress(Exception), torch.no_grad():
            self._add_rows(len(self._whole.operators) - len(part.operators), comparison, layouts)
        if self._treatment.row_reductions and self._whole.reads_values:
            with contextlib.suppress(Exception):
                self._repeat_a_row()

    def run_whole(self) -> Trial:
        """Runs the forward pass on all the chosen rows, and returns that trial."""
        self._whole.run(self._call, self._inputs(self._rows))
        return self._whole

    def _require_known_state(self) -> None:
        """Adds the entries that the call has set to the model's state, and restarts the check if any."""
        changes = self._whole.changes.values()
        new = [Entry(holder, key) for holder, keys in changes if isinstance(holder, dict) for key in keys]
        if new:
            self._call.model.add_state(new)
            raise _FoundState

    def _differentiate_with_totals(self, comparison: Comparison) -> tuple[list[Trial], list[Any]]:
        """Runs the parts again, each as if other ranks had added their rows to its reductions."""
        recorded = self._totals
        trial = Trial(self._treatment, recorded)
        of_totals = self._differentiate(trial, self._rows, by=recorded.own)
        # A running mean may be nothing but rounding, so the parts must match one made from the same totals.
        self._whole.changes, trial.leaves = {**self._whole.changes, **trial.changes}, []
        replayed = [Totals(recorded), Totals(recorded)]
        parts = [Trial(self._treatment, totals) for totals in replayed]
        gradients = [
            self._differentiate(part, rows, more=(totals.own, of_totals))
            for part, rows, totals in zip(parts, self._halves, replayed)
        ]
        for total, is_maximum, *own in zip(recorded.own, recorded.maxima, *(each.own for each in replayed)):
            comparison.require_total(total, own, is_maximum)
        return parts, gradients

    def _replace_a_row(self, part: Trial, comparison: Comparison, layouts: Sequence[Any]) -> None:
        """Requires that replacing one row changes no bit of the others' results, to show slight mixing."""
        rows = self._halves[1]
        other = self._replay([rows[0], self._rows[0], *rows[2:]], self._totals)
        if part.is_exact and other.operators == part.operators:
            kept = [0, *range(2, len(rows))]
            if not comparison.are_identical(part, other, layouts, kept):
                other.leaves = []
                again = self._replay(rows, self._totals)  # some of a GPU's kernels are not deterministic
                if comparison.are_identical(part, again, layouts, range(len(rows))):
                    raise Unsplittable(DEPENDS_ON_OTHER_ROWS)

    def _add_rows(self, operators_per_row: int, comparison: Comparison, layouts: Sequence[Any]) -> None:
        """Requires that a part's rows give the same results in as large a batch as is cheap to run."""
        own, few = self._halves[1], len(self._rows)
        affordable = min(
            _MOST_BYTES * few // self._whole.largest, _MOST_OPERATORS // max(1, operators_per_row)
        )
        rows = sorted({*range(min(self._batch_size, affordable)), *own})
        if len(rows) > 2 * few:
            totals = Totals()
            large = Trial(self._treatment, totals)
            large.run(self._call, self._inputs(rows))
            part = self._replay(own, totals)
            if large.outline == part.outline == self._whole.outline:
                comparison.require_same_rows(large, len(rows), [*map(rows.index, own)], part, layouts)

    def _repeat_a_row(self) -> None:
        """Requires that a rank takes part in every reduction even if its rows are all alike."""
        self._replay([self._rows[0]] * self._counts[1], self._totals)

    def _replay(self, rows: Sequence[int], totals: Totals) -> Trial:
        """Runs the forward pass on some rows, with an earlier trial's totals for its reductions."""
        trial = Trial(self._treatment, Totals(totals))
        trial.run(self._call, self._inputs(rows))
        return trial

    def _differentiate(
        self, trial: Trial, rows: Sequence[int], by: Any = None, more: Any = ((), ())
    ) -> list[Any]:
        """Runs a trial and its backward pass, and returns samples of the inputs' and parameters' gradients.

        If `by` has tensors, it returns their gradients instead. `more` has tensors beside the outputs for the
        backward pass to start from, and their gradients.
        """
        inputs = self._inputs(rows)
        targets = [*inputs, *self._parameters] if by is None else by
        found: list[Any] = []

        def run_backward() -> None:
            if trial is self._whole:
                self._require_different_rows(inputs)
                differentiation.require_known_leaves(trial, targets)
                self._sizes = differentiation.sizes_of(trial.leaves)
            elif trial.outline != self._whole.outline:
                raise Unsplittable("the form of what it returns depends on its rows")
            whole = self._whole.leaves if len(rows) < len(self._rows) else None
            starts = differentiation.starts(trial.leaves, self._sizes, zip(*more), whole)
            found.extend(differentiation.gradients(starts, targets))

        trial.run(self._call, inputs, run_backward)
        if by is not None:
            return found
        self._with_gradients |= {index for index in range(len(inputs)) if found[index] is not None}
        differentiation.require_dense(self._parameters, found[len(inputs) :], self._call.model.sparse)
        return list(map(differentiation.sample, found, targets, self._dims))

    def _inputs(self, rows: Sequence[int]) -> list[Any]:
        """Returns the call's inputs for some of its rows, detached from the code's autograd graph."""
        inputs = []
        for index, (leaf, dim) in enumerate(zip(self._call.leaves, self._division)):
            if isinstance(leaf, LazyTensor) and (index < self._call.argument_count or dim is not None):
                leaf = leaf.whole()
            part = leaf if dim is None else plans.select_rows(leaf, dim, rows)
            inputs.append(part.detach().requires_grad_() if needs_gradient(leaf) else part)
        return inputs

    def _require_different_rows(self, inputs: Sequence[Any]) -> None:
        pairs = zip(inputs, self._division)
        batches = [(each, dim) for each, dim in pairs if dim is not None and isinstance(each, torch.Tensor)]
        if all(bool((each == each.narrow(dim, 0, 1)).all()) for each, dim in batches):
            raise Unsplittable(EQUAL_ROWS)


def _choose_rows(rows: int, count: int, attempt: int) -> list[int]:
    """Returns `count` indices from all over the batch, in ascending order as a packed sequence needs."""
    if attempt and rows >= count:
        return sorted(random.Random(attempt).sample(range(rows), count))
    return [round(index * (rows - 1) / (count - 1)) for index in range(count)]


@contextlib.contextmanager
def _plain_precision(call: Call) -> Iterator[None]:
    """Turns off inference mode. To reduce rounding, it also turns off TF32 and autocast where it can."""
    tensors = [each for each in (*call.leaves, *call.model.parameters) if isinstance(each, torch.Tensor)]
    is_needed = any(each.dtype in _HALF_TYPES for each in tensors)
    has_gradients = torch.is_grad_enabled()
    with contextlib.ExitStack() as stack:
        for device in {each.device.type for each in tensors} & {"cpu", "cuda"}:
            is_on = is_needed and torch.is_autocast_enabled(device)
            stack.enter_context(torch.autocast(device, enabled=is_on, cache_enabled=False))
        with contextlib.suppress(RuntimeError):  # if the code has used torch's newer settings for this
            if torch.cuda.is_initialized() and torch.backends.cudnn.allow_tf32:
                torch.backends.cudnn.allow_tf32 = False
                stack.callback(setattr, torch.backends.cudnn, "allow_tf32", True)
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(has_gradients))
        yield
