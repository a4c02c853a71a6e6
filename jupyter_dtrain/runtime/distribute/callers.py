"""Tells from the stack whose code is calling, and whether all ranks make the call and so may wait in it.

Not all ranks make the calls that fill a library's cache: one fills it, and the others find it filled.
"""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import sys
import weakref
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

from ..system.import_hooks import when_imported
from ..system.module_locations import OUR_PACKAGE, is_local, is_standard
from . import patching, state

# Modules that manage a cache or temporary files, even in a folder that the code has named.
_MANAGERS = (
    *("importlib", "_frozen_importlib", "tempfile", "filelock", "joblib.memory", "datasets.load"),
    *("datasets.builder", "huggingface_hub.file_download", "huggingface_hub._snapshot_download"),
    *("torch._dynamo", "torch._inductor", "torch.utils.cpp_extension", "wandb", "mlflow"),
)
# Modules that only forward a call, and so don't count as its caller.
_PASS_THROUGH = (
    *(__name__, patching.__name__, f"{__package__}.effects"),
    *(f"{OUR_PACKAGE}.runtime.rank.ipython_stub", "IPython."),
)
_FAILURES = ("OutOfMemoryError", "OutOfStepError")  # by name, since their modules import torch
_SIGNALS = list(map(int, signal.valid_signals()))
_get_handler = sys.modules["_signal"].getsignal  # `signal.getsignal` is twenty times as slow

_open_calls: list[None] = []  # one item for each call in progress that the ranks have already agreed on
_locks: set[int] = set()  # the ids of the file locks that this rank holds


def start() -> None:
    when_imported("filelock", _watch_locks)


def may_wait() -> bool:
    """Tells whether the ranks are in step, and this one is neither within a turn nor holding a lock."""
    return state.is_in_step() and not (_open_calls or _locks)


@contextlib.contextmanager
def as_one_call() -> Iterator[None]:
    """Marks a call that the ranks have agreed on, so that the calls inside it don't wait for them again."""
    _open_calls.append(None)
    try:
        yield
    finally:
        _open_calls.pop()


def is_asked_for(place: str | None = None, *, by_any_library: bool = False) -> bool:
    """Tells whether the user's code made the running call, itself or by giving the path `place` to a library.

    With `by_any_library`, the library need not have been given the path.
    """
    if not may_wait():
        return False
    library = None  # the outermost frame of a library
    for frame in stack(sys._getframe()):
        module = module_of(frame)
        if module.startswith(_PASS_THROUGH):
            continue
        if module.startswith((OUR_PACKAGE, *_MANAGERS)):
            return False
        if is_users_scope(frame.f_globals):
            return not library or by_any_library or bool(place and _names(_arguments_of(library), place))
        if not is_standard(frame.f_code.co_filename):
            library = frame
    return False


def is_interrupt() -> bool:
    """Tells whether a signal, a finaliser or an error of this rank alone led to the running code."""
    error = sys.exc_info()[1]  # a `finally` that saves must not wait for a rank that is elsewhere, or gone
    if isinstance(error, (MemoryError, ConnectionError)) or type(error).__name__ in _FAILURES:
        return True
    handlers = (each for each in map(_get_handler, _SIGNALS) if callable(each))
    codes = {id(_code_of(each)) for each in (*handlers, weakref.finalize.__call__)}
    return any(id(it.f_code) in codes or it.f_code.co_name == "__del__" for it in stack(sys._getframe()))


def is_users_scope(scope: dict[str, Any]) -> bool:
    """Tells whether these are the globals of the notebook, or of one of the user's modules."""
    return _is_users_module(str(scope.get("__name__")), str(scope.get("__file__")))


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


@functools.cache
def _is_users_module(name: str, file: str) -> bool:
    return name in ("__main__", "__mp_main__") or is_local(name, file)


def _code_of(handler: Any) -> object:
    handler = getattr(handler, "func", handler)
    return getattr(handler, "__code__", None) or getattr(handler.__call__, "__code__", None)


def _arguments_of(frame: FrameType) -> Iterator[object]:
    """Yields a frame's variables, the content of its `*args` and `**kwargs`, and the attributes of `self`."""
    for name, value in list(frame.f_locals.items()):
        yield value
        members = getattr(value, "__dict__", None) if name == "self" else value
        if type(members) is dict or type(members) is tuple:
            yield from list(members.values() if isinstance(members, dict) else members)[:100]


def _names(values: Iterable[object], place: str) -> bool:
    """Tells whether one of the values is the path of `place`, of a folder above it, or of a file in it."""
    for value in values:
        if issubclass(type(value), (str, os.PathLike)):
            with contextlib.suppress(TypeError, ValueError, OSError):  # the text is not a path
                named = os.path.realpath(os.path.expanduser(os.fsdecode(value)))  # type: ignore[arg-type]
                if named != "/" and (place.startswith(named) or named.startswith(place + "/")):
                    return True
    return False


def _watch_locks(filelock: Any) -> None:
    """Notes the file locks that are held, since waiting for other ranks while holding one would deadlock."""

    def note(call: patching.Call) -> Any:
        try:
            return call()
        finally:
            if state.is_in_step():
                (_locks.add if getattr(call.args[0], "is_locked", False) else _locks.discard)(
                    id(call.args[0])
                )

    for name in ("acquire", "release"):
        patching.wrap(getattr(filelock, "BaseFileLock", None), name, note)
