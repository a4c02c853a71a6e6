"""Tells whose code is calling, and whether every rank is sure to make the same call."""

from __future__ import annotations

import functools
import signal
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from ...system.module_locations import OUR_PACKAGE, is_local

# These call the user's functions at times of their own, or on one rank only.
_IRREGULAR = (
    *("tqdm.", "rich.", "fastprogress.", "logging.", "weakref.", "sched.", "IPython.", "matplotlib."),
    *(f"{OUR_PACKAGE}.runtime.changes.", f"{OUR_PACKAGE}.runtime.diagnostics."),
)
_EXPECTED = (type(None), StopIteration, ImportError, OSError)  # what ordinary code catches, and then goes on
_get_handler = sys.modules["_signal"].getsignal  # `signal.getsignal` is twenty times as slow
_SIGNALS = list(map(int, signal.valid_signals()))


def is_users_scope(scope: dict[str, Any]) -> bool:
    """Tells whether these are the globals of the notebook, or of one of the user's modules."""
    return _is_users_module(str(scope.get("__name__")), str(scope.get("__file__")))


@functools.cache
def _is_users_module(name: str, file: str) -> bool:
    return name in ("__main__", "__mp_main__") or is_local(name, file)


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def is_regular(frame: FrameType | None) -> bool:
    """Tells whether no failure, finaliser, signal handler or progress bar has led to this frame."""
    if not isinstance(sys.exc_info()[1], _EXPECTED):  # as in a `finally`, when one rank is out of memory
        return False
    handlers = [_code_of(each) for each in map(_get_handler, _SIGNALS) if callable(each)]
    for each in stack(frame):
        code = each.f_code
        if code.co_name == "__del__" or any(code is handler for handler in handlers):
            return False
        # A progress bar takes each item from the user's iterable, whatever the time.
        if code.co_name not in ("__iter__", "track") and f"{module_of(each)}.".startswith(_IRREGULAR):
            return False
    return True


def _code_of(handler: Any) -> object:
    handler = getattr(handler, "func", handler)
    return getattr(handler, "__code__", None) or getattr(handler.__call__, "__code__", None)
