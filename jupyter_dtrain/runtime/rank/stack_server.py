"""Runs in each rank: a thread that sleeps until the agent connects, and then sends the other threads' stacks.

The thread can't run while native code holds the GIL. But no Python code runs then either, so faulthandler can
safely read all stacks from a signal handler. The signal goes to this thread, so that it interrupts no system
call of the user's.
"""

from __future__ import annotations

import _thread
import contextlib
import faulthandler
import json
import os
import queue
import signal
import socket
import sys
from types import FrameType

from ..frameworks.process_groups import spawned_group
from ..protocol.rank_channel import DUMP_SIGNAL, STACKS_FOLDER, beside_channel
from . import child_startup


def start() -> None:
    """Starts the server in this rank, and in its descendants if the code spawns its own ranks."""
    if "DTRAIN_SPAWNS_RANKS" not in os.environ:
        _start()
        return
    child_startup.enable()
    start_with_children()


def start_with_children() -> None:
    """Starts the server in this process, and in each child that it forks before it becomes a rank."""

    def start_in_child() -> None:
        if not _rank_in_group():  # a rank forks only helpers, such as a DataLoader's workers
            _start()

    _start()
    os.register_at_fork(after_in_child=start_in_child)


def _start() -> None:
    # Ignore errors, since the job can run without a stack server.
    with contextlib.suppress(OSError, RuntimeError):
        path = beside_channel(STACKS_FOLDER) / str(os.getpid())
        path.unlink(missing_ok=True)
        listener = socket.create_server(str(path), family=socket.AF_UNIX)
        listener.settimeout(None)
        dump = os.open(path.with_suffix(".dump"), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        faulthandler.register(DUMP_SIGNAL, dump)
        started: queue.SimpleQueue[int] = queue.SimpleQueue()
        # Bypass `threading`, so that code which counts or joins its threads never sees this one.
        _thread.start_new_thread(_serve, (listener, _thread.get_ident(), started))
        receiver = started.get()
        path.with_suffix(".json").write_text(json.dumps({"main": _thread.get_ident(), "receiver": receiver}))


def _serve(listener: socket.socket, main: int, started: queue.SimpleQueue[int]) -> None:
    # Linux delivers a signal that is sent to a thread's own id to that thread.
    started.put(_thread.get_native_id() if sys.platform == "linux" else os.getpid())
    signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - {DUMP_SIGNAL})
    with contextlib.suppress(OSError):  # the code has closed our socket
        while True:
            with listener.accept()[0] as agent, contextlib.suppress(OSError):
                answer = {"threads": _threads(main), **_rank_in_group()}
                agent.sendall(json.dumps(answer).encode() + b"\n")


def _threads(main: int) -> list[list[tuple[str, int, str]]]:
    """Returns the frames of every other thread, the main thread first."""
    innermost = sys._current_frames()
    del innermost[_thread.get_ident()]
    return [_frames(innermost.pop(main, None)), *map(_frames, innermost.values())]


def _frames(frame: FrameType | None) -> list[tuple[str, int, str]]:
    frames = []
    while frame:
        frames.append((frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return frames[::-1]


def _rank_in_group() -> dict[str, int]:
    """Returns this process's rank and world size, if the code has spawned ranks and formed their group."""
    with contextlib.suppress(Exception):  # torch is only half imported
        if group := spawned_group():
            return {"rank": group.get_rank(), "world_size": group.get_world_size()}
    return {}
