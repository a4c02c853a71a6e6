"""Makes activation checkpointing repeat a part of a call in the way that the part first ran."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

from .. import state
from ..patching import setting
from . import backward
from .interception import Interceptor


class _Now:
    """Holds what is running at present, as far as activation checkpointing needs to know."""

    interceptor: Interceptor | None = None  # of the split call that is running
    is_checking = False
    is_around_calls = False  # the checkpoint began outside any model


_now = _Now()


def patch(checkpoint: Any) -> None:
    """Patches the module `torch.utils.checkpoint`, below the function that the compiler knows by identity."""
    apply, steps = checkpoint.CheckpointFunction.apply, checkpoint._checkpoint_without_reentrant_generator

    def reentrant(function: Any, keeps_generators: bool, *args: Any) -> Any:
        if _now.is_checking:  # `torch.autograd.grad`, which a check uses, can't pass through this kind
            return function(*args)
        backward.note_nesting()
        with _around_calls():
            return apply(_repeatable(function), keeps_generators, *args)

    def without_reentry(function: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
        with _around_calls():
            yield from [None] if _now.is_checking else steps(_repeatable(function), *args, **kwargs)

    checkpoint.CheckpointFunction.apply = staticmethod(reentrant)
    checkpoint._checkpoint_without_reentrant_generator = without_reentry


def is_around_calls() -> bool:
    """Tells whether a module's call would be repeated during the backward pass, where none is split."""
    return _now.is_around_calls


def of(interceptor: Interceptor) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which checkpointed parts belong to the split call of `interceptor`."""
    return setting(_now, "interceptor", interceptor)


def turned_off() -> contextlib.AbstractContextManager[None]:
    """Returns a context in which checkpointed parts run as plain calls, as a check needs."""
    return setting(_now, "is_checking", True)


def _around_calls() -> contextlib.AbstractContextManager[None]:
    return setting(_now, "is_around_calls", state.is_in_step() or _now.is_around_calls)


def _repeatable(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `function` so that its recomputation makes the same exchanges and draws as its first run."""
    first = _now.interceptor
    if first is None:
        return function
    shared = copy.copy(first.shared)

    def run(*args: Any, **kwargs: Any) -> Any:
        if _now.interceptor is first:
            return function(*args, **kwargs)
        again = Interceptor(first.treatment, first.total, copy.copy(shared))
        with of(again), again:
            return function(*args, **kwargs)

    return run
