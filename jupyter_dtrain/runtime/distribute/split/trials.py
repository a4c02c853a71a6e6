"""Runs a call on a few rows, with constants for its random numbers, and undoes all that the run changed."""

from __future__ import annotations

import contextlib
import io
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from . import guards, reductions, trees
from .compiling import eagerly
from .holders import Reachable, SavedContents, global_holders, has_elements
from .interception import Generators, Operation, Treatment, use_of
from .lazy import LazyTensor
from .models import Call, reachable_from

DEPENDS_ON_OTHER_ROWS = "its result for a row depends on the other rows, or on their number"
_UNEVEN_REDUCTIONS = "it combines its rows only for some of them, or depending on their number"
_NEED_WHOLE_GRADIENTS = {"backward", "register_hook", "retain_grad"}
# After these torch kernels, a row's place in a tensor, and so its rounding, may depend on the other rows.
_REORDERING = {
    "sort",
    "topk",
    "nonzero",
    "masked_select",
    "_unique2",
    "_pack_padded_sequence",
    "bincount",
    "histc",
}
_MAY_PAIR_ROWS = ("conv", "fft")  # on a GPU, these may transform two rows as one of complex numbers
_CONSTANT = 0.9  # as a uniform number, it makes dropout and similar layers keep everything


class Unsplittable(BaseException):
    """Carries the reason why a call can't be split, past any `except Exception` in the model."""


class Totals:
    """Stands for the other ranks in a trial's reductions, with the totals of a trial on more rows."""

    def __init__(self, earlier: Totals | None = None) -> None:
        self._values = earlier.own if earlier else None
        self.own: list[Any] = []  # the trial's part of each total
        self.maxima: list[bool] = []

    def __call__(self, own: Any, is_maximum: bool = False) -> Any:
        self.own.append(own.clone())
        self.maxima.append(is_maximum)
        total = self.own[-1]
        if self._values is not None:
            if len(self.own) > len(self._values) or own.shape != self._values[len(self.own) - 1].shape:
                raise Unsplittable(_UNEVEN_REDUCTIONS)
            value = self._values[len(self.own) - 1]
            total = value.detach().requires_grad_(value.requires_grad)
        return total.clone()

    def require_all_used(self) -> None:
        if self._values is not None and len(self.own) < len(self._values):
            raise Unsplittable(_UNEVEN_REDUCTIONS)


class Trial(TorchFunctionMode):  # type: ignore[misc]
    """Runs a call once, and records what it does. With `totals`, reductions over rows use those."""

    def __init__(self, treatment: Treatment | None = None, totals: Totals | None = None) -> None:
        super().__init__()
        self._treatment, self._totals = treatment or Treatment(), totals or Totals()
        self.operation = Operation(None, None)  # the one that is running
        self.seen: set[Any] = set()
        self.reductions: dict[Operation, list[Any]] = defaultdict(list)  # each use's shapes, in and out
        self.draws: dict[Operation, list[Any]] = defaultdict(list)  # each use's shape
        self.own_generators: set[Operation] = set()
        self.for_one_rank: set[Operation] = set()  # the reductions that can't be computed from parts
        self.operators: list[Any] = []  # of the forward pass, each with its result's shape
        self.writes: list[Any] = []  # into the model's tensors, each with its arguments' shapes
        self.is_forward = self.is_exact = True  # it is exact if no row's rounding depends on another row
        self.reads_values = self.is_on_gpu = False
        self.largest = 1  # the most bytes of a new tensor
        self.dtypes: set[Any] = set()
        self.allocated: set[int] = set()  # the addresses of new tensors
        self.first_node = 0  # the number of the first autograd node
        self.leaves: list[Any] = []
        self.outline: Any = None
        self.changes: dict[int, tuple[Any, Any]] = {}

    def run(self, call: Call, leaves: Sequence[Any], then: Callable[[], None] = lambda: None) -> None:
        """Runs the call on `leaves`, and calls `then` before the changes are undone."""
        holders = [*reachable_from(call.module).holders.values(), *global_holders()]
        saved, generators = SavedContents(holders), Generators()
        saved.copy_elements(call.module.buffers())  # batch norm's kernel does not declare that it writes
        arguments, state = call.with_leaves(leaves)
        copies = [new for new, old in zip(leaves, call.leaves) if new is not old and not _is_alias(new, old)]
        given = Reachable([*trees.containers(arguments), *copies]).holders.values()
        saved_inputs = SavedContents(given)
        try:
            with _without_output(), eagerly(), _Dispatcher(self, [(saved, holders), (saved_inputs, given)]):
                self.first_node = torch._C._autograd._get_sequence_nr()
                with self:
                    result = call.run(arguments, state)
                self._totals.require_all_used()
                self.leaves, self.outline = trees.flatten(result)
                self.is_forward = False
                then()
            self.leaves = [each.detach() if type(each) is torch.Tensor else each for each in self.leaves]
            self.changes = saved.changes()
            if saved_inputs.changes().keys() - self.changes.keys():
                raise Unsplittable("it changes one of its arguments in place, such as a cache")
        finally:
            saved_inputs.restore()
            saved.restore()
            generators.swap()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        self.reads_values |= name in ("tolist", "numpy")
        if name in _NEED_WHOLE_GRADIENTS:
            raise Unsplittable(f"it calls `{name}` on a tensor that would have only one rank's rows")
        operation = self.operation = Operation.of(func, args, kwargs, by_place=True)
        self.seen.add(use_of(func))
        if not reductions.is_reduction(func, args, kwargs):
            return func(*args, **kwargs)
        treated = operation if self._treatment.by_place else operation._replace(place=None)
        if treated in self._treatment.row_reductions:
            return reductions.over_all_ranks(self._totals, func, args, kwargs)
        if not reductions.can_be_spread(func, args, kwargs):
            self.for_one_rank.add(operation)
        if func is F.batch_norm and args[0].numel() == args[0].shape[1]:  # torch refuses a single value
            result = reductions.over_all_ranks(lambda own: own * 2, func, args, kwargs)
        else:
            result = func(*args, **kwargs)
        self.reductions[operation].append(reductions.shapes_of(func, args, _first(result)))
        return result


class _Dispatcher(TorchDispatchMode):  # type: ignore[misc]
    """Watches a trial's torch kernels. It saves what they will overwrite, and replaces random numbers."""

    def __init__(self, trial: Trial, saved: Sequence[tuple[SavedContents, Any]]) -> None:
        super().__init__()
        self._trial = trial
        self._by_memory: dict[int, list[tuple[SavedContents, Any]]] = defaultdict(list)
        for contents, holders in saved:
            for holder in holders:
                if isinstance(holder, torch.Tensor) and has_elements(holder):
                    self._by_memory[holder.untyped_storage().data_ptr()].append((contents, holder))

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import its compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        named = {**{each.name: value for each, value in zip(func._schema.arguments, args)}, **kwargs}
        with torch._C.DisableTorchFunction():
            if func._schema.is_mutable:
                self._save_overwritten(func, named)
            guards.require_valid(func.overloadpacket.__name__, named)
            result = self._dispatch(func, args, kwargs, named)
            if self._trial.is_forward:
                self._record(func, named, _first(result))
        return result

    def _record(self, func: Any, named: dict[str, Any], result: Any) -> None:
        """Notes a torch kernel of the forward pass, and what it shows about rounding and branching."""
        trial, name = self._trial, func.overloadpacket.__name__
        masks = [each for each in named["indices"] if each is not None] if name == "index" else []
        reorders = name in _REORDERING or any(each.dtype == torch.bool for each in masks)
        trial.reads_values |= reorders or name in ("_local_scalar_dense", "is_nonzero", "equal")
        trial.is_exact &= not reorders
        if isinstance(result, torch.Tensor):
            trial.dtypes.add(result.dtype)
            trial.is_on_gpu |= result.is_cuda
            trial.is_exact &= not (result.is_cuda and any(word in name for word in _MAY_PAIR_ROWS))
            if has_elements(result):
                trial.operators.append((func, result.shape))
                if not func._schema.returns[0].alias_info:
                    trial.allocated.add(result.untyped_storage().data_ptr())
                    trial.largest = max(trial.largest, result.numel() * result.element_size())

    def _dispatch(self, func: Any, args: Any, kwargs: dict[str, Any], named: dict[str, Any]) -> Any:
        """Runs a torch kernel, without dropout and with constants for its random numbers."""

        def run(**others: Any) -> Any:
            values = {**named, **{name: others[name] for name in others.keys() & named.keys()}}
            return func(*list(values.values())[: len(args)], **{name: values[name] for name in kwargs})

        if (
            func.overloadpacket.__name__ in ("sort", "topk")
            and args[0].numel() > 1
            and (args[0] == _CONSTANT).all()
        ):
            return run(self=_shuffled_like(args[0], named.get("dim", -1)))
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        if False in (named.get("train"), named.get("training")) or "dropout_state" in func.__name__:
            return run()
        if any(each.name in ("dropout", "dropout_p") for each in func._schema.arguments):  # attention, an RNN
            if is_random and (named.get("dropout") or named.get("dropout_p")):
                self._trial.draws[self._trial.operation].append(args[0].shape)
            return run(dropout=0.0, dropout_p=0.0)
        return self._draw(func, named, lambda: run(generator=None)) if is_random else run()

    def _save_overwritten(self, func: Any, named: dict[str, Any]) -> None:
        names = [each.name for each in func._schema.arguments if each.alias_info and each.alias_info.is_write]
        for tensor in _ordinary_tensors([named.get(name) for name in names]):
            for contents, holder in self._by_memory.get(tensor.untyped_storage().data_ptr(), ()):
                contents.copy_elements([holder])
                if tensor.numel() and self._trial.is_forward:
                    self._trial.writes.append([each.shape for each in _ordinary_tensors(named)])

    def _draw(self, func: Any, named: dict[str, Any], run: Callable[[], Any]) -> Any:
        """Notes a draw of random numbers, and returns constants instead, unless it may choose a branch."""
        generators, name = Generators(), func.overloadpacket.__name__
        result = run()
        first = _first(result)
        self._trial.draws[self._trial.operation].append(first.shape)
        if named.get("generator") is not None:
            self._trial.own_generators.add(self._trial.operation)
        if name == "randperm" or (first.ndim == 0 or first.shape == (1,)):
            return result  # it may choose a branch, which should be the one that the real call takes
        generators.swap()
        if name == "native_dropout":
            return first.copy_(named["input"]), result[1].fill_(True)
        if name.startswith("bernoulli"):
            return first.fill_(1)
        is_integer = name.startswith(("randint", "random")) or not first.is_floating_point()
        return first.fill_(named.get("low", named.get("from", 0)) if is_integer else _CONSTANT)


def _shuffled_like(constants: Any, dim: int) -> Any:
    """Returns numbers that are out of order along `dim`. Sorting constants would hide a shuffle of rows."""
    size = constants.shape[dim]
    ramp = torch.linspace(0, _CONSTANT, size, dtype=constants.dtype, device=constants.device).roll(1)
    return (constants.movedim(dim, -1) * 0 + ramp).movedim(-1, dim).contiguous()


def _first(result: Any) -> Any:
    return result[0] if isinstance(result, tuple) and result else result


def _ordinary_tensors(value: Any) -> list[Any]:
    return [each for each in trees.flatten(value)[0] if isinstance(each, torch.Tensor) and has_elements(each)]


def _is_alias(new: Any, old: Any) -> bool:
    """Tells whether a trial's input is the real one, apart from its gradient."""
    return isinstance(new, LazyTensor) or (
        isinstance(new, torch.Tensor) and new.shape == old.shape and new.is_set_to(old)
    )


@contextlib.contextmanager
def _without_output() -> Iterator[None]:
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
