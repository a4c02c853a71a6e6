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

from . import reductions, trees
from .compiling import eagerly
from .holders import Reachable, SavedContents, global_generators, has_elements
from .interception import Generators, Operation, Treatment, use_of
from .lazy import LazyTensor
from .models import Call, reachable_from

_NEED_WHOLE_GRADIENTS = {torch.Tensor.backward, torch.Tensor.register_hook, torch.Tensor.retain_grad}
_CONSTANT = 0.9  # as a uniform number, it keeps what dropout and its kin may drop


class Unsplittable(BaseException):
    """Carries the reason why a call can't be split, past any `except Exception` in the model."""


class Trial(TorchFunctionMode):  # type: ignore[misc]
    """Records one run. With `total`, the treatment's row reductions are computed through that."""

    def __init__(self, treatment: Treatment | None = None, total: reductions.Total | None = None) -> None:
        super().__init__()
        self._treatment, self._total = treatment or Treatment(), total
        self.operation = Operation(None, None)  # the one that is running
        self.seen: set[Any] = set()
        self.reductions: dict[Operation, list[Any]] = defaultdict(list)  # each use's shapes, in and out
        self.draws: dict[Operation, list[Any]] = defaultdict(list)  # each use's shape
        self.own_generators: set[Operation] = set()
        self.dtypes: set[Any] = set()
        self.allocated: set[int] = set()  # the addresses of new tensors
        self.first_node = 0  # the number of the first autograd node
        self.leaves: list[Any] = []
        self.outline: Any = None
        self.changes: dict[int, tuple[Any, Any]] = {}

    def run(self, call: Call, leaves: Sequence[Any], then: Callable[[], None]) -> None:
        """Runs the call on `leaves`, and calls `then` before the changes are undone."""
        holders = [*reachable_from(call.module).holders.values(), *global_generators()]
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
                self.leaves, self.outline = trees.flatten(result)
                then()
            self.changes = saved.changes()
            if saved_inputs.changes().keys() - self.changes.keys():
                raise Unsplittable("it changes one of its arguments in place, such as a cache")
        finally:
            saved_inputs.restore()
            saved.restore()
            generators.swap()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _NEED_WHOLE_GRADIENTS:
            raise Unsplittable(f"it calls `{func.__name__}` on a tensor that would have only one rank's rows")
        operation = self.operation = Operation.of(func, args, kwargs, by_place=True)
        self.seen.add(use_of(func))
        if not reductions.is_reduction(func, args, kwargs):
            return func(*args, **kwargs)
        treated = operation if self._treatment.by_place else operation._replace(place=None)
        if self._total and treated in self._treatment.row_reductions:
            return reductions.over_all_ranks(self._total, func, args, kwargs)
        if func is F.batch_norm and args[0].numel() == args[0].shape[1]:  # torch refuses a single value
            result = reductions.over_all_ranks(lambda own: own * 2, func, args, kwargs)
        else:
            result = func(*args, **kwargs)
        self.reductions[operation].append((args[0].shape, reductions.combined_shape(func, args[0], result)))
        return result


class _Dispatcher(TorchDispatchMode):  # type: ignore[misc]
    """Sees every kernel that a trial runs: it saves what will be overwritten, and replaces random numbers."""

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
        with torch._C.DisableTorchFunction():
            result = self._dispatch(func, args, kwargs or {})
        if isinstance(result, torch.Tensor):
            self._trial.dtypes.add(result.dtype)
            if has_elements(result) and not func._schema.returns[0].alias_info:
                self._trial.allocated.add(result.untyped_storage().data_ptr())
        return result

    def _dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        parameters = func._schema.arguments
        named = {**{each.name: value for each, value in zip(parameters, args)}, **kwargs}
        for each in parameters if func._schema.is_mutable else ():
            if each.alias_info and each.alias_info.is_write:
                self._save(trees.flatten(named.get(each.name))[0])
        _check_indices(func, named)

        def run(**others: Any) -> Any:
            values = {**named, **{name: others[name] for name in others.keys() & named.keys()}}
            return func(*list(values.values())[: len(args)], **{name: values[name] for name in kwargs})

        is_random = torch.Tag.nondeterministic_seeded in func.tags
        if False in (named.get("train"), named.get("training")) or "dropout_state" in func.__name__:
            return run()
        if any(each.name in ("dropout", "dropout_p") for each in parameters):  # fused attention, or an RNN
            if is_random and (named.get("dropout") or named.get("dropout_p")):
                self._trial.draws[self._trial.operation].append(args[0].shape)
            return run(dropout=0.0, dropout_p=0.0)
        return self._draw(func, named, lambda: run(generator=None)) if is_random else run()

    def _save(self, tensors: Sequence[Any]) -> None:
        for tensor in tensors:
            if isinstance(tensor, torch.Tensor) and has_elements(tensor):
                for contents, holder in self._by_memory.get(tensor.untyped_storage().data_ptr(), ()):
                    contents.copy_elements([holder])

    def _draw(self, func: Any, named: dict[str, Any], run: Callable[[], Any]) -> Any:
        generators, name = Generators(), func.overloadpacket.__name__
        result = run()
        first = result[0] if isinstance(result, tuple) else result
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
        is_whole = name.startswith(("randint", "random")) or not first.is_floating_point()
        return first.fill_(named.get("low", named.get("from", 0)) if is_whole else _CONSTANT)


def _check_indices(func: Any, named: dict[str, Any]) -> None:
    """Raises for an index that is out of range, as a graph's edges are for a few rows.

    A GPU's own check would leave it unusable.
    """
    tensor, index = named.get("self"), named.get("index", named.get("indices"))
    if not isinstance(tensor, torch.Tensor) or not tensor.ndim:
        return
    for dim, each in enumerate(index) if isinstance(index, (list, tuple)) else [(named.get("dim"), index)]:
        if isinstance(each, torch.Tensor) and each.dtype == torch.bool:
            return
        if (
            isinstance(each, torch.Tensor)
            and each.numel()
            and dim is not None
            and each.max() >= tensor.shape[dim]
        ):
            raise IndexError(f"an index of {func.__name__} is out of range")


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
