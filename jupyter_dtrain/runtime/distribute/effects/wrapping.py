"""Replaces a module's function or a class's method by one that hands each call to a handler."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from .. import state
from ..agreement.replacing import Replacement

_LAZY = state.__name__.replace(".state", ".split.lazy")  # imported only once the code has imported torch


class Call:
    """Holds a call, whose arguments can be read and replaced whether given by position or by name."""

    def __init__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._function, self.args, self.kwargs = function, args, kwargs

    def __call__(self) -> Any:
        return self._function(*self.args, **self.kwargs)

    def with_whole_tensors(self) -> Call:
        """Returns the call with its models' outputs gathered, which needs all ranks. One may then make it."""
        if state.is_in_step() and (lazy := sys.modules.get(_LAZY)):
            return Call(self._function, *lazy.all_whole((self.args, self.kwargs)))
        return self

    def argument(self, index: int, name: str, default: Any = None) -> Any:
        return self.args[index] if index < len(self.args) else self.kwargs.get(name, default)

    def replacing(self, index: int, name: str, value: object) -> Call:
        if index < len(self.args):
            return Call(self._function, (*self.args[:index], value, *self.args[index + 1 :]), self.kwargs)
        return Call(self._function, self.args, {**self.kwargs, name: value})


Handler = Callable[[Call], Any]


def wrap(owner: Any, name: str, handler: Handler, *aliases: Any) -> None:
    """Replaces the function, if this version has it, also in those `aliases` that have it under that name."""
    if (original := getattr(owner, name, None)) is None:
        return

    def handle(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return handler(Call(function, args, kwargs))

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return handler(Call(original, args, kwargs))

    is_builtin = inspect.isbuiltin(original) and inspect.ismodule(owner)
    replacement = Replacement(owner.__name__, name, handle) if is_builtin else wrapper
    setattr(owner, name, replacement)
    # A value from the kernel refers to the function by the module that defines it.
    for each in (sys.modules.get(getattr(original, "__module__", "")), *aliases):
        if getattr(each, name, None) is original:
            setattr(each, name, replacement)
