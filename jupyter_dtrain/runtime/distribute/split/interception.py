"""Watches the torch functions in a split call, and handles those that concern the whole batch."""

from __future__ import annotations

import os
import sys
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from . import reductions
from .compiling import leave_untraced, uncompiled

_LIBRARY_FOLDERS = tuple(os.path.dirname(file) + os.sep for file in (torch.__file__, __file__))
# These can't mix rows. A model may call them only under autocast or checkpointing, which a check turns off.
_HARMLESS = {
    *("__get__", "__set__", "size", "dim", "numel", "is_floating_point", "empty", "_set_grad_enabled"),
    *("to", "type", "type_as", "float", "half", "bfloat16", "contiguous", "detach", "requires_grad_"),
}


class Operation(NamedTuple):
    """Identifies the uses of a function that are treated alike."""

    func: Any
    form: Hashable  # the first argument's number of dimensions, and those that the function is to act on
    place: Hashable = None  # the calling code, where the form does not tell two kinds of use apart

    @classmethod
    def of(cls, func: Any, args: Any, kwargs: dict[str, Any], by_place: bool) -> Operation:
        return cls(func, _form(args, kwargs), _calling_code() if by_place else None)


class Treatment(NamedTuple):
    """Says what to do about the operations in one kind of call."""

    row_reductions: frozenset[Operation] = frozenset()  # these combine rows, so all ranks take part
    shared_draws: frozenset[Operation] = frozenset()  # random numbers that are for the whole batch
    has_row_draws: bool = False  # random numbers for each row, as in dropout
    by_place: bool = False


class Generators:
    """Holds states of torch's default generators, on the CPU and on the GPU in use."""

    def __init__(self) -> None:
        self.generators = [torch.default_generator]
        if torch.cuda.is_initialized():
            self.generators.append(torch.cuda.default_generators[torch.cuda.current_device()])
        self.states = [each.get_state() for each in self.generators]

    def swap(self) -> None:
        """Puts the held states into the generators, and holds theirs instead."""
        states, self.states = self.states, [each.get_state() for each in self.generators]
        for generator, state in zip(self.generators, states):
            generator.set_state(state)


class NewPath(BaseException):
    """Ends a call at a function that its check did not see, before that function can change anything."""


class Interceptor(TorchFunctionMode):  # type: ignore[misc]
    """Applies a `Treatment`, and notes in `seen` which operations have run that are not in `known`."""

    def __init__(self, treatment: Treatment, total: reductions.Total, shared: Generators | None) -> None:
        super().__init__()
        self.treatment, self.total, self.shared = treatment, total, shared
        self.seen: set[Any] = set()
        self.known: set[Any] = set()
        self.stops_at_new = False
        treated = treatment.row_reductions | (treatment.shared_draws if shared else frozenset())
        self._forms: dict[Any, list[Hashable]] = {each.func: [] for each in treated}
        for each in treated:
            self._forms[each.func].append(each.form)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            if func in self._forms and _form(args, kwargs) in self._forms[func]:
                return _run_uncompiled(self, func, args, kwargs)
        else:
            if (use := use_of(func)) not in self.known:
                self.seen.add(use)
                if self.stops_at_new and (names := names_of([use])):
                    raise NewPath(names[0])
            if func in reductions.FUNCTIONS or func in self._forms:
                return _run_uncompiled(self, func, args, kwargs)
        return func(*args, **kwargs)

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs a function that may combine rows, or draw random numbers for the whole batch."""
        operation = Operation.of(func, args, kwargs, self.treatment.by_place)
        if reductions.is_reduction(func, args, kwargs):
            if operation not in self.known:
                self.seen.add(operation)
            if operation in self.treatment.row_reductions:
                return reductions.over_all_ranks(self.total, func, args, kwargs)
        if not (self.shared and operation in self.treatment.shared_draws):
            return func(*args, **kwargs)
        self.shared.swap()
        try:
            return func(*args, **kwargs)
        finally:
            self.shared.swap()


def use_of(func: Any) -> Hashable:
    """Returns a key for the function that a mode was given, with the calling line unless that is torch's."""
    frame = sys._getframe(2)
    file = frame.f_code.co_filename
    return (func,) if file.startswith(_LIBRARY_FOLDERS) else (func, file, frame.f_lineno)


def keep_mask_tests_local(masking_utils: Any) -> None:
    """Lets each rank test by itself whether an attention mask of transformers masks nothing.

    The test only decides whether to skip the mask, and would otherwise cost two exchanges.
    """
    original: Any = getattr(masking_utils, "fast_all", None)

    def fast_all(mask: Any) -> Any:
        with torch._C.DisableTorchFunction():
            return original(mask)

    if original:
        masking_utils.fast_all = fast_all


def names_of(seen: Iterable[Any]) -> list[str]:
    """Returns the names of the functions in `seen`, without those that can't mix rows."""
    return sorted({getattr(func, "__name__", str(func)) for func, *_ in seen} - _HARMLESS)


def _form(args: Any, kwargs: dict[str, Any]) -> Hashable:
    """Returns the first argument's number of dimensions, and the dimensions that the call acts on."""
    if not args or not isinstance(args[0], torch.Tensor):
        return None
    dims = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis"))
    if isinstance(dims, (tuple, list)):
        return args[0].ndim, tuple(dims)
    return args[0].ndim, dims if type(dims) is int and args[0].ndim else None


def _calling_code() -> Hashable:
    """Returns the innermost instruction on the stack that is neither torch's nor this package's."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARY_FOLDERS):
        frame = frame.f_back
    return frame.f_code, frame.f_lasti


_run_uncompiled = uncompiled(Interceptor.run)
leave_untraced(Interceptor.__torch_function__, use_of)
