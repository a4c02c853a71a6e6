"""Tells from the stack whether all ranks make the running call, so that they can wait for each other in it.

A library's use of its own cache is no such call: one rank fills the cache, and the others find it filled.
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

from ...system.import_hooks import when_imported
from ...system.module_locations import OUR_PACKAGE, is_local, is_standard
from .. import state
from ..agreement import replacing

# Modules that manage a cache or temporary files, even in a folder that the code has named.
_MANAGERS = (
    *("importlib", "_frozen_importlib", "tempfile", "filelock", "joblib.memory", "datasets.load"),
    *("datasets.builder", "huggingface_hub.file_download", "huggingface_hub._snapshot_download"),
    *("torch._dynamo", "torch._inductor", "torch.utils.cpp_extension", "wandb", "mlflow"),
)
_PASS_THROUGH = (str(__package__), replacing.__name__, f"{OUR_PACKAGE}.runtime.rank.ipython_stub", "IPython.")
_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM)

_open_calls: list[None] = []  # one item for each call in progress that the ranks have already agreed on
_locks: set[int] = set()  # the ids of the file locks that this rank holds


def start() -> None:
    when_imported("filelock", _watch_locks)


def may_wait() -> bool:
    """Tells whether the ranks are in step, and this one is neither within a turn nor holding a lock."""
    return state.is_in_step() and not (_open_calls or _locks)


@contextlib.contextmanager
def as_one_call() -> Iterator[None]:
    _open_calls.append(None)
    try:
        yield
    finally:
        _open_calls.pop()


def is_asked_for(place: str | None = None, *, by_any_library: bool = False) -> bool:
    """Tells whether the user's code made the running call, itself or by giving `place` to a library."""
    if not may_wait():
        return False
    library = None  # the outermost frame of a library
    for frame in _stack():
        module, file = str(frame.f_globals.get("__name__")), frame.f_code.co_filename
        if module.startswith(_PASS_THROUGH):
            continue
        if module.startswith((OUR_PACKAGE, *_MANAGERS)):
            return False
        if module == "__main__" or _is_local(module, file):
            return not library or by_any_library or bool(place and _names(_arguments_of(library), place))
        if not is_standard(file):
            library = frame
    return False


def is_irregular() -> bool:
    """Tells whether a signal handler or a finaliser is running, which each rank enters at another line."""
    handlers = [getattr(each, "func", each) for each in map(signal.getsignal, _SIGNALS)]
    codes = [getattr(each, "__code__", None) for each in (*handlers, weakref.finalize.__call__)]
    return any(frame.f_code in codes or frame.f_code.co_name == "__del__" for frame in _stack())


_is_local = functools.lru_cache(4096)(is_local)


def _stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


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
    """Notes the locks that are held. A rank that waited with one would wait for ranks that wait for it."""

    def noting(method: Any) -> Any:
        @functools.wraps(method)
        def wrapper(lock: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                return method(lock, *args, **kwargs)
            finally:
                if state.is_in_step():
                    (_locks.add if getattr(lock, "is_locked", False) else _locks.discard)(id(lock))

        return wrapper

    with contextlib.suppress(AttributeError):
        base = filelock.BaseFileLock
        base.acquire, base.release = noting(base.acquire), noting(base.release)
