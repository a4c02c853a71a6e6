"""Gives every rank the answer of rank 0 when the user's own code reads a clock or makes a UUID."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from datetime import datetime
from types import FrameType
from typing import Any

from ...system.import_hooks import when_imported
from ...system.module_locations import OUR_PACKAGE
from .. import callers, state
from ..patching import Replacement, is_compiling, set_method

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
# These call the user's functions at times of their own, or on one rank only.
_TIMED_CALLERS = (
    *("tqdm.", "rich.", "fastprogress.", "logging.", "weakref.", "sched.", "IPython.", "matplotlib."),
    *(f"{OUR_PACKAGE}.runtime.changes.", f"{OUR_PACKAGE}.runtime.diagnostics."),
)
_EXPECTED = (type(None), StopIteration, ImportError, OSError)  # what ordinary code catches, and then goes on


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
    """Calls a function of `_FUNCTIONS`, and returns rank 0's answer unless a time was passed to it."""
    answer = function(*args, **kwargs)
    if is_compiling() or (len(args) > position and args[position] is not None):
        return answer
    return _agreed(answer, sys._getframe(1).f_back)


class _ClassMethod:
    """Replaces a class method such as `datetime.now`, and is pickled by name like the original."""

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
    """Returns rank 0's answer if the caller is the user's code on all ranks, and otherwise this rank's."""
    is_users = caller and callers.is_users_scope(caller.f_globals)
    return _exchange(answer) if is_users and state.is_in_step() and _all_ranks_reach(caller) else answer


def _all_ranks_reach(frame: FrameType | None) -> bool:
    """Tells whether no failure, interrupt or timed callback has led to this frame."""
    if not isinstance(sys.exc_info()[1], _EXPECTED) or callers.is_interrupt():
        return False
    # These two functions of a progress bar read the user's iterable, which they do on every rank.
    frames = (each for each in callers.stack(frame) if each.f_code.co_name not in ("__iter__", "track"))
    return not any(f"{callers.module_of(each)}.".startswith(_TIMED_CALLERS) for each in frames)


def _exchange(answer: Any) -> Any:
    from ..group import world

    return world().exchange("reads the clock", answer)[0]


def _keep_from_compiler(dynamo: Any) -> None:
    """Keeps torch.compile from compiling the exchange again for each reading of the clock."""
    global _exchange
    _exchange = dynamo.disable(_exchange)
