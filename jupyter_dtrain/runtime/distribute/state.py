"""Tells whether the running code is in step with the other ranks, so that it may exchange data with them."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator


class _State:
    """Holds what decides whether the running code is in step."""

    thread: int | None = None  # the one thread that runs the same code on all ranks
    local_work: tuple[bool, ...] = ()  # for each open block, whether it can exchange


_state = _State()
_on_stop: list[Callable[[], object]] = []


def start() -> None:
    """Marks the calling thread as the one that is in step. No thread of a forked child is."""
    _state.thread = threading.get_ident()
    os.register_at_fork(after_in_child=lambda: setattr(_state, "thread", None))


def stop() -> None:
    """Runs the actions of `on_stop`, and then lets each rank go on by itself."""
    with local_work(can_exchange=True):
        while _on_stop:
            _on_stop.pop()()
    _state.thread = None


def on_stop(action: Callable[[], object]) -> None:
    """Registers an action for the end of distribution. The last one registered runs first."""
    _on_stop.append(action)


def is_in_step() -> bool:
    """Tells whether all ranks run this same line. Other threads, children and `local_work` do not."""
    return _state.thread == threading.get_ident() and not _state.local_work


def can_exchange() -> bool:
    """Tells whether all ranks would take part in an exchange here, as they do inside a split call."""
    return _state.thread == threading.get_ident() and all(_state.local_work)


@contextlib.contextmanager
def local_work(*, can_exchange: bool = False) -> Iterator[None]:
    """Marks code that differs between ranks, such as loading one rank's samples.

    `can_exchange` says that all ranks still make the same exchanges inside it.
    """
    if _state.thread != threading.get_ident():
        yield
        return
    outer = _state.local_work
    _state.local_work = (*outer, can_exchange)
    try:
        yield
    finally:
        _state.local_work = outer
