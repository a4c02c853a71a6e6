"""Runs one call on this rank's rows, by a plan, and gives every rank the whole batch's result."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from .. import state
from ..group import OutOfStepError, to_bytes
from . import backward, compiling, drift, lazy, plans, recomputation, trees
from .checking import describe
from .holders import SavedContents
from .interception import Generators, Interceptor, NewPath, names_of
from .lazy import LazyTensor
from .models import Call
from .plans import ROW_COUNT, Plan
from .rows import Layout, Shares, enter, leave

_SMALL_OUTPUT = 256  # elements; on the CPU, an output of this size without rows is compared at every call


class OffPlan(Exception):
    """Says on every rank that a call has been undone, since it did something that its check did not see."""


class _Report(NamedTuple):
    """Holds what a rank tells the others after its part of a call, in one exchange."""

    rows: int
    transfers: int
    out_of_memory: Exception | None  # all ranks raise it, since the whole batch would not fit either
    inputs: drift.Digest
    deviations: list[str]  # each completes "it sometimes …"
    forms: list[Any]  # what must be equal on all ranks about each output
    without_rows: drift.Digest  # of the outputs that are for the whole batch
    parts: dict[int, bytes]  # the rank's rows of the outputs that are gathered now, if they are on the CPU


class SplitCall:
    """Runs one call on this rank's share of the rows, and joins the ranks' results."""

    def __init__(self, call: Call, plan: Plan, shares: Shares) -> None:
        self._call, self._plan, self._shares = call, plan, shares
        self._inputs = [self._own_input(index) for index in range(len(call.leaves))]
        self._outputs: list[tuple[Any, Any]] = []  # each with its layout
        self._deviations: list[str] = []
        self._error: Exception | None = None

    def run(self, *, is_checked: bool, compares: bool) -> Any:
        """Returns the output, and sets the model's state as a call on all rows would.

        `is_checked` says that the plan was made from this very call. `compares` asks for a comparison of
        the ranks' inputs.
        """
        call, changed = self._call, self._plan.changed.values()
        inputs = drift.digest(call.leaves[: call.argument_count]) if compares else []
        saved, generators = SavedContents(changed), Generators()
        saved.copy_elements(each for each in changed if isinstance(each, torch.Tensor))
        result = self._try_own_rows(is_checked)
        lazies = self._choose_lazy()
        report = self._report(inputs, lazies, compares)
        reports = self._exchange(report)
        if problem := self._problem(reports):
            saved.restore()
            generators.swap()
            raise next((each.out_of_memory for each in reports if each.out_of_memory), OffPlan(problem))
        if torch.is_grad_enabled() and (averager := call.model.averager()):
            backward.average_after([leaf for leaf, _ in self._outputs], averager)
        output, new_state = trees.with_leaves(result, self._whole_outputs(reports, lazies))
        for index, value in new_state.items():
            call.model.state[index].set(value)
        return output

    def _own_input(self, index: int) -> Any:
        """Returns this rank's rows of an input, or all of an input that has no rows."""
        leaf, dim, shares = self._call.leaves[index], self._plan.division[index], self._shares
        if dim is not None and isinstance(leaf, torch.Tensor):
            return lazy.own_rows(leaf, shares, Layout(dim))
        if dim is not None:
            return plans.select_rows(leaf, dim, range(shares.start, shares.start + shares.count))
        if index in self._plan.with_gradients:
            return enter(leaf.whole() if isinstance(leaf, LazyTensor) else leaf, shares.group)
        return leaf

    def _try_own_rows(self, is_checked: bool) -> Any:
        """Returns the result, or notes an error for the other ranks, since the loop may catch it."""
        try:
            result = self._run_own_rows(is_checked)
            self._read_outputs(result)
            return result
        except NewPath as function:
            deviation = f"calls `{function}`"
        except OutOfStepError:
            deviation = "combines its rows only for some of them"
        except Exception as error:
            self._error, deviation = (
                error.with_traceback(None),
                f"fails on a part of the batch ({describe(error)})",
            )
        self._outputs = []
        self._deviations.append(deviation)
        return None

    def _exchange(self, report: _Report) -> list[_Report]:
        exchange = functools.partial(self._shares.group.exchange, f"calls `{self._call.model.name}`", report)
        try:
            return exchange()
        except OutOfStepError:
            if not self._plan.treatment.row_reductions:
                raise
            return exchange()  # another rank was in a reduction, and has left the call with the same error

    def _total(self, own: Any, is_maximum: bool = False) -> Any:
        if self._plan.reads_values and not own.is_cpu:  # a GPU would wait for ever for a rank that skips this
            self._shares.group.exchange(f"adds up {own.numel()} numbers", None)
        return self._shares.total(own, is_maximum)

    def _run_own_rows(self, is_checked: bool) -> Any:
        """Runs the model on this rank's rows, and notes anything that its check did not see."""
        call, treatment, compiled = self._call, self._plan.treatment, compiling.frames_compiled()
        inputs = call.with_leaves(self._inputs)
        with self._own_generators() as shared, state.local_work(can_exchange=True):
            interceptor = Interceptor(treatment, self._total, shared)
            interceptor.known = self._plan.checked
            # The compiler calls functions of its own, and a checked call may be the first to use it.
            interceptor.stops_at_new = not (is_checked or call.model.is_compiled)
            stance = compiling.eagerly() if treatment.by_place else contextlib.nullcontext()
            with stance, recomputation.of(interceptor), interceptor:
                result = call.run(*inputs)
        # Compiled code shows none of its functions, but is compiled again when it takes another path.
        if compiled != compiling.frames_compiled():
            call.model.is_compiled = True
            self._deviations += [] if is_checked else ["takes another path"]
        if treatment.by_place or not call.model.is_compiled:
            self._deviations += [f"calls `{name}`" for name in names_of(interceptor.seen)]
        return result

    @contextlib.contextmanager
    def _own_generators(self) -> Iterator[Generators | None]:
        """Gives the rank its own random numbers, if each row needs some. Yields the states that all share."""
        if not self._plan.treatment.has_row_draws:
            yield None
            return
        shared = Generators()
        seed = _draw_seed() + self._shares.group.rank
        for generator in shared.generators:
            generator.manual_seed(seed)
        try:
            yield shared
        finally:
            shared.swap()
            _draw_seed()  # only now, so that the call draws from the shared states what its check drew

    def _read_outputs(self, result: Any) -> None:
        """Pairs the outputs with the plan's layouts, adjusted to this call's sizes."""
        leaves, outline = trees.flatten(result)
        if outline not in self._plan.outputs:
            self._deviations.append("returns something of another form")
        for leaf, layout in zip(leaves, self._plan.outputs.get(outline, ())):
            if isinstance(layout, Layout):
                repeats, rest = divmod(leaf.shape[layout.dim], self._shares.count)
                self._deviations += ["returns a tensor of another shape"] if rest else []
                layout = layout._replace(outer=max(1, repeats) if layout.outer > 1 else 1)
            self._outputs.append((leaf, layout))

    def _choose_lazy(self) -> set[int]:
        """Returns the indices of the outputs whose rows stay on their ranks.

        Only a model that is trained has any. Other models' outputs are often kept, and then used where the
        ranks can't exchange data.
        """
        model = self._call.model
        sizes = {
            index: lazy.size_in_bytes(leaf, self._shares)
            for index, (leaf, layout) in enumerate(self._outputs)
            if isinstance(layout, Layout)
        }
        if sum(sizes.values()) < lazy.SMALLEST_BYTES:
            return set()
        model.has_lazy_outputs |= torch.is_grad_enabled() and model.averager() is not None
        large = {index for index, size in sizes.items() if size * 16 >= lazy.SMALLEST_BYTES}
        return large if model.has_lazy_outputs else set()

    def _report(self, inputs: drift.Digest, lazies: set[int], compares: bool) -> _Report:
        """Returns what this rank tells the others about its part of the call."""
        shares = self._shares
        forms: list[Any] = []
        without_rows, parts = [], {}
        for index, (leaf, layout) in enumerate(self._outputs):
            if layout == ROW_COUNT:
                forms.append(leaf - shares.count)
            elif not isinstance(leaf, torch.Tensor):
                forms.append(leaf if type(leaf) in (bool, int, str) else None)
            else:
                shape = layout.resized(leaf.shape, shares.count, shares.rows) if layout else tuple(leaf.shape)
                forms.append((shape, str(leaf.dtype), leaf.requires_grad))
                if layout and leaf.is_cpu and index not in lazies:
                    parts[index] = to_bytes(leaf)
                elif not layout and (compares or (leaf.is_cpu and leaf.numel() <= _SMALL_OUTPUT)):
                    without_rows.append(leaf)
        error = self._error if isinstance(self._error, torch.cuda.OutOfMemoryError) else None
        digest = drift.digest(without_rows)
        return _Report(
            shares.rows, shares.group.transfers, error, inputs, self._deviations, forms, digest, parts
        )

    def _problem(self, reports: Sequence[_Report]) -> str:
        """Returns what makes the ranks' results unusable, if anything does."""
        if len({each.rows for each in reports}) > 1 or not drift.are_equal([each.inputs for each in reports]):
            raise OutOfStepError(f"they give `{self._call.model.name}` different batches")
        if len({each.transfers for each in reports}) > 1:
            raise OutOfStepError(
                f"only some of them have failed in `{self._call.model.name}`"
            ) from self._error
        if deviations := [deviation for each in reports for deviation in each.deviations]:
            return f"it sometimes {deviations[0]}, which a check on a few rows could not repeat"
        if any(each.forms != reports[0].forms for each in reports):
            return "the shape of its result depends on the other rows"
        if not drift.are_equal([each.without_rows for each in reports]):
            return "one of its results depends on which rows it is given"
        return ""

    def _whole_outputs(self, reports: Sequence[_Report], lazies: set[int]) -> Iterator[Any]:
        """Yields each output for the whole batch, gathered or as a lazy tensor."""
        # By id, so that an input that is returned, or a tensor that is returned twice, stays one object.
        wholes, shares = dict(zip(map(id, self._inputs), self._call.leaves)), self._shares
        for index, (leaf, layout) in enumerate(self._outputs):
            if not isinstance(leaf, torch.Tensor):
                yield shares.rows if layout == ROW_COUNT else leaf
                continue
            if id(leaf) in wholes:
                pass
            elif not layout:
                wholes[id(leaf)] = leave(leaf, shares.group, is_equal=True) if leaf.grad_fn else leaf
            elif index in lazies:
                wholes[id(leaf)] = LazyTensor.of(leaf, shares, layout)
            else:
                parts = [each.parts[index] for each in reports] if index in reports[0].parts else None
                wholes[id(leaf)] = shares.gather(leaf, layout, parts)
            yield wholes[id(leaf)]


def _draw_seed() -> int:
    return int(torch.randint(1 << 31, (), device="cpu"))
