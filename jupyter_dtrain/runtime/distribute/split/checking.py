"""Finds how a call can be split, by running it on a few rows, whole and in two parts, and comparing."""

from __future__ import annotations

import contextlib
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from .. import state
from . import plans
from .comparison import DEPENDS_ON_OTHER_ROWS, Comparison, typical_size
from .holders import Entry
from .interception import Operation, Treatment
from .lazy import LazyTensor
from .models import Call
from .plans import Division, Plan
from .trials import Trial, Unsplittable

KEEPS_MORE = "it keeps something new at every call"
EQUAL_ROWS = "its rows are all equal, so that a check can't tell whether it mixes them"
_SCALE = 2  # of the parts' gradients, as between real ranks: it shows a backward step that isn't linear
_GRADIENT_SAMPLES = 4096


class _FoundState(BaseException):
    """Raised when a call sets something that was not yet known as the model's state."""


def find_plan(call: Call, ranks: int, attempt: int) -> Plan | str:
    """Returns how to split calls like this one, or else why they can't be. `attempt` picks the rows."""
    with state.local_work(can_exchange=True), _plain_precision(call):
        for _ in range(4):
            with contextlib.suppress(_FoundState):
                return _search(call, ranks, attempt)
            call.read_inputs()
    return KEEPS_MORE


def _search(call: Call, ranks: int, attempt: int) -> Plan | str:
    first = plans.first_batch(call)
    reasons, errors = [], []
    for division in plans.divisions(call, first) if first is not None else ():
        try:
            return _Check(call, division, ranks, attempt).plan()
        except Unsplittable as refusal:
            reasons.append(str(refusal))
            if reasons[0] == EQUAL_ROWS:
                break
        except Exception as error:
            line = str(error).partition("\n")[0][:200]
            errors.append(f"it fails on a part of the batch ({type(error).__name__}: {line})")
    return [*reasons, *errors, "it is given no tensor with rows"][0]


class _Check:
    def __init__(self, call: Call, division: Division, ranks: int, attempt: int) -> None:
        self._call, self._division = call, division
        rows = next(plans.sizes_of(leaf)[dim] for leaf, dim in zip(call.leaves, division) if dim is not None)
        # A single row is a case of its own, as after `squeeze()`, so it is tried only if a rank will get one.
        self._counts = (1, 2) if rows < 2 * ranks else (2, 3)
        self._rows = _choose_rows(rows, sum(self._counts), attempt)
        self._parameters = [each for each in call.model.parameters if each.requires_grad]
        self._whole = Trial()
        self._sizes: list[float] = []  # of the whole's outputs
        self._derived: set[int] = set()

    def plan(self) -> Plan:
        whole = self._whole
        expected = self._run(whole, self._rows)
        new = [
            Entry(holder, key)
            for holder, keys in whole.changes.values()
            if isinstance(holder, dict)
            for key in keys
        ]
        if new:
            self._call.model.add_state(new)
            raise _FoundState
        comparison = Comparison(
            whole, self._counts, any(each.is_cuda for each in self._call.model.parameters)
        )
        parts, halves = [Trial(), Trial()], (self._rows[: self._counts[0]], self._rows[self._counts[0] :])
        gradients = [self._run(part, rows) for part, rows in zip(parts, halves)]
        trials = [whole, *parts]
        treatment = _treatment(trials)
        if treatment.row_reductions:
            parts, gradients = self._run_with_totals(treatment, halves, comparison)
        outputs = {whole.outline: comparison.layouts(parts)}
        comparison.require_same_changes(parts)
        dims = [*self._division, *[None] * len(self._parameters)]
        joined = [sum(each) if dim is None else _join(each, dim) for dim, *each in zip(dims, *gradients)]
        comparison.require_gradients([each / _SCALE for each in joined], expected)
        operations = {each for trial in trials for each in trial.reductions}
        checked = {each if treatment.by_place else each._replace(place=None) for each in operations}
        checked = checked.union(*(trial.seen for trial in trials))
        changed = {key: holder for key, (holder, _) in whole.changes.items()}
        return Plan(self._division, outputs, treatment, checked, self._derived, changed)

    def _run_with_totals(self, treatment: Treatment, halves: Any, comparison: Comparison) -> Any:
        """Runs the parts again, each as if other ranks had added their rows to its reductions."""
        totals: list[Any] = []
        maxima: list[bool] = []

        def record(own: Any, is_maximum: bool = False) -> Any:
            totals.append(own.clone())
            maxima.append(is_maximum)
            return totals[-1].clone()

        of_totals = self._run(Trial(treatment, record), self._rows, by=totals)
        parts, gradients, shares = [], [], []
        for rows in halves:
            owns: list[Any] = []

            def replay(own: Any, is_maximum: bool = False, owns: list[Any] = owns) -> Any:
                if len(owns) == len(totals) or own.shape != totals[len(owns)].shape:
                    raise Unsplittable(DEPENDS_ON_OTHER_ROWS)
                owns.append(own)
                total = totals[len(owns) - 1]
                return total.detach().requires_grad_(total.requires_grad).clone()

            parts.append(Trial(treatment, replay))
            gradients.append(self._run(parts[-1], rows, more=(owns, of_totals)))
            shares.append(owns)
        if any(len(each) != len(totals) for each in shares):
            raise Unsplittable(DEPENDS_ON_OTHER_ROWS)
        for total, is_maximum, *own in zip(totals, maxima, *shares):
            comparison.require_total(total, own, is_maximum)
        return parts, gradients

    def _run(self, trial: Trial, rows: Sequence[int], by: Any = None, more: Any = ((), ())) -> list[Any]:
        """Runs a trial. Returns the gradients of `by`, or else of the inputs and parameters.

        `more` has tensors beside the outputs for the backward pass to start from, and their gradients.
        """
        inputs = [self._input(index, rows) for index in range(len(self._division))]
        found: list[Any] = []

        def derive() -> None:
            if trial is self._whole:
                self._inspect(inputs)
            elif trial.outline != self._whole.outline:
                raise Unsplittable("the form of what it returns depends on its rows")
            is_part = len(rows) < len(self._rows)
            starts = [*self._starts(trial, is_part), *zip(*more)]
            starts = [
                (out, gradient * (_SCALE if is_part else 1))
                for out, gradient in starts
                if _is_derived(out) and gradient is not None
            ]
            targets = [*inputs, *self._parameters] if by is None else by
            wanted = [each for each in targets if _is_derived(each)]
            gradients = {}
            if starts and wanted:
                outputs, given = zip(*starts)
                gradients = dict(
                    zip(map(id, wanted), torch.autograd.grad(outputs, wanted, given, allow_unused=True))
                )
            found.extend(gradients.get(id(each)) for each in targets)

        trial.run(self._call, inputs, derive)
        if by is not None:
            return found
        self._derived |= {index for index in range(len(inputs)) if found[index] is not None}
        sparse = set(map(id, self._call.model.sparse))
        for parameter, gradient in zip(self._parameters, found[len(inputs) :]):
            if gradient is not None and gradient.is_sparse and id(parameter) not in sparse:
                raise Unsplittable("it has a sparse gradient that does not come from an embedding layer")
        dims = [*self._division, *[None] * len(self._parameters)]
        return [_sample(*each) for each in zip(found, [*inputs, *self._parameters], dims)]

    def _input(self, index: int, rows: Sequence[int]) -> Any:
        leaf, dim = self._call.leaves[index], self._division[index]
        if isinstance(leaf, LazyTensor) and (index < self._call.argument_count or dim is not None):
            leaf = leaf.whole()
        part = leaf if dim is None else plans.select_rows(leaf, dim, rows)
        return part.detach().requires_grad_() if _is_derived(leaf) else part

    def _starts(self, trial: Trial, is_part: bool) -> Iterator[tuple[Any, Any]]:
        """Yields each output with a gradient made from its own values, which so is the same for any part."""
        for leaf, whole, size in zip(trial.leaves, self._whole.leaves, self._sizes):
            if _is_derived(leaf):
                gradient = (leaf.detach() / (size or 1)).nan_to_num().tanh() + 0.5
                yield leaf, gradient / 2 if is_part and leaf.shape == whole.shape else gradient

    def _inspect(self, inputs: Sequence[Any]) -> None:
        """Notes the sizes of the whole's outputs, and refuses what no comparison would show."""
        leaves = self._whole.leaves
        self._sizes = [typical_size(each) if _is_derived(each) else 0 for each in leaves]
        batches = [(each, dim) for each, dim in zip(inputs, self._division) if dim is not None]
        if all(
            bool((each == each.narrow(dim, 0, 1)).all())
            for each, dim in batches
            if isinstance(each, torch.Tensor)
        ):
            raise Unsplittable(EQUAL_ROWS)
        known, seen = set(map(id, [*inputs, *self._parameters])), set()
        pending = [each.grad_fn for each in leaves if isinstance(each, torch.Tensor)]
        while pending:
            node = pending.pop()
            if node is not None and node not in seen:
                seen.add(node)
                if type(node).__name__ == "AccumulateGrad":
                    is_new = node.variable.untyped_storage().data_ptr() in self._whole.allocated
                    is_foreign = not is_new and id(node.variable) not in known
                else:
                    is_foreign = node._sequence_nr() < self._whole.first_node
                if is_foreign:
                    raise Unsplittable("it trains a tensor that is neither its parameter nor an argument")
                pending += [each for each, _ in node.next_functions]


def _treatment(trials: Sequence[Trial]) -> Treatment:
    """Tells from how shapes differ between the trials which operations concern the whole batch."""

    def combines_rows(whole: Any, *parts: Any) -> bool:
        is_other_input = any(part[0] != whole[0] for part in parts) or not whole[0].numel()
        return is_other_input and all(part[1] == whole[1] for part in parts)

    reductions = _classify([each.reductions for each in trials], combines_rows)
    draws = _classify([each.draws for each in trials], lambda *shapes: len(set(shapes)) == 1)
    row_draws = {each for each, answers in draws.items() if False in answers}
    if row_draws & trials[0].own_generators:
        raise Unsplittable("it draws random numbers for each row from a generator of its own")
    if not row_draws:
        draws = {}  # all ranks then simply draw the same numbers
    if any(len(answers) > 1 for answers in [*reductions.values(), *draws.values()]):
        raise Unsplittable("one line of it works now on each row and now on the whole batch")
    found = [{each for each in kind if True in kind[each]} for kind in (reductions, draws)]
    coarse = [frozenset(each._replace(place=None) for each in treated) for treated in found]
    by_place = any(
        each._replace(place=None) in treated
        for kind, treated in zip((reductions, draws), coarse)
        for each in kind
        if False in kind[each]
    )
    row_reductions, shared_draws = map(frozenset, found) if by_place else coarse
    return Treatment(row_reductions, shared_draws, bool(row_draws), by_place)


def _classify(
    uses: Sequence[dict[Operation, list[Any]]], ask: Callable[..., bool]
) -> dict[Operation, set[bool]]:
    """Returns the answers for each operation's uses, or False if more rows make more uses."""
    answers: dict[Operation, set[bool]] = defaultdict(set)
    for operation in {each for trial in uses for each in trial}:
        lists = [trial.get(operation, []) for trial in uses]
        answers[operation] = set(map(ask, *lists)) if len(set(map(len, lists))) == 1 else {False}
    return answers


def _choose_rows(rows: int, count: int, attempt: int) -> list[int]:
    """Returns rows in their order, which a packed sequence needs, and from all over the batch."""
    if attempt and rows >= count:
        return sorted(random.Random(attempt).sample(range(rows), count))
    return [round(index * (rows - 1) / (count - 1)) for index in range(count)]


def _is_derived(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not isinstance(value, LazyTensor) and value.requires_grad


def _sample(gradient: Any, of: Any, dim: int | None) -> Any:
    """Returns a gradient, or for one without rows a sample of it, with zeros if there is none."""
    if not _is_derived(of):
        return torch.zeros(0, device="cpu")
    if dim is not None:
        return (torch.zeros_like(of) if gradient is None else gradient).detach().cpu()
    step = of.numel() // _GRADIENT_SAMPLES | 1
    if gradient is None:
        return torch.zeros(len(range(0, of.numel(), step)), device="cpu")
    return (
        gradient.detach()
        .to_dense()
        .reshape(-1)[::step]
        .to("cpu", torch.promote_types(of.dtype, torch.float32), copy=True)
    )


def _join(parts: Sequence[Any], dim: int) -> Any:
    return torch.cat(list(parts), dim) if parts[0].numel() else parts[0]


@contextlib.contextmanager
def _plain_precision(call: Call) -> Iterator[None]:
    """Turns autocast off where the call can do without, for a stricter comparison, and inference mode too."""
    tensors = [each for each in (*call.leaves, *call.model.parameters) if isinstance(each, torch.Tensor)]
    is_needed = any(each.dtype in (torch.float16, torch.bfloat16) for each in tensors)
    has_gradients = torch.is_grad_enabled()
    with contextlib.ExitStack() as stack:
        for device in {each.device.type for each in tensors} & {"cpu", "cuda"}:
            is_on = is_needed and torch.is_autocast_enabled(device)
            stack.enter_context(torch.autocast(device, enabled=is_on, cache_enabled=False))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(has_gradients))
        yield
