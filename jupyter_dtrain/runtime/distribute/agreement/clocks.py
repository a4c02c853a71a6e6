"""Gives every rank the time of rank 0 when the user's own code reads a clock, and likewise a new UUID."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from datetime import datetime
from types import FrameType
from typing import Any

from ...system.import_hooks import when_imported
from .. import state
from . import callers
from .replacing import Replacement, is_compiling, set_method

_CLOCKS = ("time", "monotonic", "perf_counter", "process_time")
# Each function, and the position of the argument without which it reads the clock.
_FUNCTIONS = {
    "time": {
        **dict.fromkeys([*_CLOCKS, *(f"{name}_ns" for name in _CLOCKS)], 0),
        "localtime": 0,
        "gmtime": 0,
        "ctime": 0,
        "asctime": 0,
        "strftime": 1,
    },
    "timeit": {"default_timer": 0},
    "uuid": {"uuid4": 0},
}


def start() -> None:
    for module in _FUNCTIONS:
        when_imported(module, _replace_functions)
    for name in ("now", "utcnow"):  # `today` calls `time.time`
        set_method(datetime, name, _ClassMethod(vars(datetime)[name], datetime))
    when_imported("torch._dynamo", _keep_from_compiler)


def _replace_functions(module: Any) -> None:
    for name, position in _FUNCTIONS[module.__name__].items():
        if not isinstance(getattr(module, name), Replacement):
            Replacement(module.__name__, name, functools.partial(_call, position))


def _call(position: int, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    answer = function(*args, **kwargs)
    if is_compiling() or (len(args) > position and args[position] is not None):
        return answer
    return _agreed(answer, sys._getframe(1).f_back)


class _ClassMethod:
    """Stands in for a class method such as `datetime.now`, and is pickled by name as that one is."""

    def __init__(self, original: Any, cls: type) -> None:
        self._original, self.__self__, self.__name__ = original, cls, original.__name__

    def __get__(self, _: object, cls: type) -> _ClassMethod:
        is_inherited = issubclass(cls, self.__self__)  # another class may keep it as an attribute
        return _ClassMethod(self._original, cls) if is_inherited else self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        answer = self._original(self.__self__, *args, **kwargs)
        return answer if is_compiling() else _agreed(answer, sys._getframe().f_back)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.__self__, self.__name__)


def _agreed(answer: Any, caller: FrameType | None) -> Any:
    is_users = caller and callers.is_users_scope(caller.f_globals)
    if not (is_users and state.is_in_step() and callers.is_regular(caller)):
        return answer
    return _exchange(answer)


def _exchange(answer: Any) -> Any:
    from ..group import world

    return world().exchange("reads the clock", answer)[0]


def _keep_from_compiler(dynamo: Any) -> None:
    """Keeps torch.compile from compiling the exchange anew for each time that a compiled function reads."""
    global _exchange
    _exchange = dynamo.disable(_exchange)
