"""Runs the user's handler of SIGTERM on all ranks at the same line: just before the next call of a model.

A handler that sets a flag would otherwise end the ranks' loops at different steps. One that saves a
checkpoint would wait for a rank that is in a collective, where no handler runs.
"""

from __future__ import annotations

import _thread
import os
import signal
import sys
import time
from types import FrameType
from typing import Any

from ...system.module_locations import OUR_PACKAGE
from .. import callers, state
from ..patching import Call, wrap

_LONGEST_WAIT = 2  # seconds for the next call of a model; the ranks are killed after ten by default


class _Signals:
    """Holds the user's handler, and counts the signals that this rank has received and handled."""

    handler: Any = None  # the user's latest
    process = thread = 0
    received = handled = 0  # a rank may handle a signal before it gets its own, or without ever getting one
    is_resent = False
    last_call = -float("inf")


_signals = _Signals()


def start() -> None:
    _signals.process, _signals.thread = os.getpid(), _thread.get_ident()
    wrap(signal, "signal", _set_handler)
    wrap(signal, "getsignal", _hide_ours)


def handle_together() -> None:
    """Runs the user's handler on this rank if any rank has got the signal. All ranks must call this."""
    if _signals.handler:
        from ..group import world

        _signals.last_call = time.monotonic()
        try:
            counts = world().exchange("calls a model", _signals.received)
        except ConnectionError:  # a rank is gone, but this one may still save
            _resend(_signals.received)
            raise
        _resend(max(counts))


def _set_handler(call: Call) -> Any:
    """Handles `signal.signal`. It keeps the user's handler of SIGTERM, and installs ours in its place."""
    handler = call.argument(1, "handler")
    is_ours = str(getattr(handler, "__module__", "")).startswith(OUR_PACKAGE)  # the code puts ours back
    if call.argument(0, "signalnum") != signal.SIGTERM or not callable(handler) or is_ours:
        return _hide_ours(call)
    if not (state.is_in_step() and callers.is_users_scope(sys._getframe(2).f_globals)):
        return _hide_ours(call)
    previous = _hide_ours(call.replacing(1, "handler", _on_sigterm))
    _signals.handler = handler
    return previous


def _hide_ours(call: Call) -> Any:
    """Makes a call that returns a handler, and returns the user's in place of ours."""
    return _signals.handler if (found := call()) is _on_sigterm else found


def _on_sigterm(number: int, frame: FrameType | None) -> None:
    """Delays the user's handler if a model was called recently, and otherwise runs it at once."""
    if not _signals.is_resent and os.getpid() == _signals.process:
        _signals.received += 1
        if _signals.received <= _signals.handled:
            return
        if time.monotonic() - _signals.last_call < _LONGEST_WAIT:
            _thread.start_new_thread(_resend_later, (_signals.received,))
            return
        _signals.handled = _signals.received
    _signals.is_resent = False
    _signals.handler(number, frame)


def _resend_later(count: int) -> None:
    time.sleep(_LONGEST_WAIT)
    _resend(count)


def _resend(count: int) -> None:
    """Signals the cell's thread to run the user's handler, unless it has handled `count` signals already."""
    if _signals.handled < count:
        _signals.handled, _signals.is_resent = count, True
        signal.pthread_kill(_signals.thread, signal.SIGTERM)
