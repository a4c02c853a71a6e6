"""The parts of `unittest.mock`'s objects that pickle can't rebuild."""

from __future__ import annotations

from types import FunctionType
from typing import Any

from ..reduction import Reduction, add_attributes, then
from ..sender import Sender


def reduce_call(sender: Sender, call: Any) -> Reduction:
    """Sends the record of a call. A half-made one would recurse in its `__getattr__`."""
    return then(_call, (type(call), tuple(call)), add_attributes, vars(call))


def is_autospecced(function: FunctionType) -> bool:
    return "_checksig_" in function.__globals__ and "mock" in vars(function)


def reduce_autospecced(sender: Sender, function: FunctionType) -> Reduction:
    """Sends what `autospec=True` made. It has no source, and only calls its mock."""
    return then(_caller_of_mock, (function.__name__,), add_attributes, vars(function))


def _call(cls: Any, parts: tuple[Any, ...]) -> Any:
    return tuple.__new__(cls, parts)


def _caller_of_mock(name: str) -> Any:
    def call(*args: Any, **keywords: Any) -> Any:
        return vars(call)["mock"](*args, **keywords)

    call.__name__ = call.__qualname__ = name
    return call
