"""Runs in a rank: tells the agent of each moment at which the rank is between two checkpoint saves.

The rank waits for each answer, so that the agent sees the folder as it is at that moment.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import socket
import sys
import threading
import time
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from ..protocol.rank_channel import CHECKPOINT_SOCKET, CHECKPOINTS_IN_USE, beside_channel
from ..system.import_hooks import when_imported
from ..system.module_locations import is_local
from .process_groups import ranks_on_this_node, spawned_group

_SECONDS_FOR_A_STEP = 1  # how long the agent has to answer
# After a burst, reporting steps takes at most `_SHARE` of a rank's time, but pauses at most `_LONGEST_GAP` s.
_SHARE, _BURST_SECONDS, _LONGEST_GAP = 0.01, 0.5, 5
_MOST_COUNTERS = 100
_SAVING_MODULES = ("checkpoint", "serialization", "saving")  # parts of the names of libraries' modules
_KERAS_CALLBACKS = ("keras.src.callbacks", "tf_keras.src.callbacks")


class _StepReporter:
    def __init__(self) -> None:
        self.process: int | None = None  # the rank's pid; its forks don't report steps
        self.folder = ""
        self._optimisers: weakref.WeakKeyDictionary[Any, list[int]] = weakref.WeakKeyDictionary()
        self._optimiser_count = self._batches = 0
        self._reports: dict[str, tuple[int, float]] = {}  # by set of metrics: restarts and last step
        self._quiet_until = 0.0

    def count_optimiser(self, optimiser: Any, *_: object) -> None:
        if sys.modules["torch"].compiler.is_compiling():
            return
        with contextlib.suppress(TypeError):  # the optimiser is unhashable
            if optimiser not in self._optimisers:
                self._optimisers[optimiser] = [self._optimiser_count, 0]
                self._optimiser_count += 1
            self._optimisers[optimiser][1] += 1
            number, steps = self._optimisers[optimiser]
            self._send(f"optimiser {number}", steps, is_reported=False)

    def count_batch(self) -> None:
        self._batches += 1
        self._send("keras", self._batches, is_reported=False)

    def count_report(self, names: Iterable[str], step: float) -> None:
        """Reports a step of `dtrain.log`. Each set of metrics has its own counter, as units may differ."""
        key = str(hash(tuple(sorted(names))))  # all ranks have one hash seed
        if key in self._reports or len(self._reports) < _MOST_COUNTERS:
            restarts, last = self._reports.get(key, (0, step))
            self._reports[key] = restarts + (step < last), step
            self._send(f"report {key} {self._reports[key][0]}", step, is_reported=True)

    def _send(self, counter: str, value: float, *, is_reported: bool) -> None:
        started = time.monotonic()
        if started < self._quiet_until or not (rank := identity()):
            return
        if not (os.path.exists(self.folder) or beside_channel(CHECKPOINTS_IN_USE).exists()):
            return
        _ask(
            {"kind": "step", "counter": counter, "value": value, "is_reported": is_reported, **rank}
            | {"is_saving": bool(_background_work()), "deadline": started + _SECONDS_FOR_A_STEP},
            timeout=_SECONDS_FOR_A_STEP,
        )
        now = time.monotonic()
        until = max(self._quiet_until, started - _BURST_SECONDS / _SHARE) + (now - started) / _SHARE
        self._quiet_until = min(until, now + _LONGEST_GAP)


_steps = _StepReporter()
_thread = threading.local()


def start(folder: Path, *, is_rank: bool = False) -> None:
    """Makes this process report its training steps, if it is a rank or may become one."""
    if is_rank:
        _steps.process = os.getpid()
    if not _steps.folder and (is_rank or "DTRAIN_SPAWNS_RANKS" in os.environ):
        _steps.folder = str(folder)
        when_imported("torch", _watch_optimisers)
        for module in _KERAS_CALLBACKS:
            when_imported(module, _watch_batches)


def note_report(names: Iterable[str], step: float) -> None:
    if abs(step) < float("inf"):
        _steps.count_report(names, step)


def note_new_folder() -> None:
    """Returns once the agent watches the folder, so that it misses no write."""
    _ask({"kind": "scan"}, timeout=_SECONDS_FOR_A_STEP)


@contextlib.contextmanager
def block(*, awaits_commit: bool = True) -> Iterator[None]:
    """Tells the agent where a save begins and ends. A nested block counts as part of the outer one."""
    if getattr(_thread, "is_in_block", False) or not (rank := identity()):
        yield
        return
    _ask({"kind": "enter", **rank})
    before, raised, _thread.is_in_block = _background_work(), True, True
    try:
        yield
        raised = False
    finally:
        _thread.is_in_block = False
        is_saving = bool(_background_work() - before)
        _ask({"kind": "leave", "raised": raised, "is_saving": is_saving, "waits": awaits_commit, **rank})


def _watch_optimisers(torch: Any) -> None:
    with contextlib.suppress(AttributeError, KeyError):  # an old torch lacks `is_compiling` or the step hook
        if torch.compiler.is_compiling:
            sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(_after_step)


def _after_step(optimiser: Any, *_: object) -> None:
    _steps.count_optimiser(optimiser)


def _watch_batches(callbacks: Any) -> None:
    """Counts the batches of Keras's `fit`, since its optimisers step inside compiled code."""
    with contextlib.suppress(AttributeError):
        begin = callbacks.CallbackList.on_train_batch_begin

        @functools.wraps(begin)
        def counting(*args: Any, **kwargs: Any) -> Any:
            _steps.count_batch()
            return begin(*args, **kwargs)

        callbacks.CallbackList.on_train_batch_begin = counting


def identity() -> dict[str, Any] | None:
    """Returns the fields that tell the agent which rank this process is, or None if it is not a rank."""
    if group := spawned_group():
        ranks = list(ranks_on_this_node(group))
        return {"rank": group.get_rank(), "ranks": ranks, "world_size": group.get_world_size()}
    if os.getpid() != _steps.process:
        return None
    rank = int(os.environ["DTRAIN_RANK"])
    if "DTRAIN_SPAWNS_RANKS" in os.environ:  # the code has spawned no ranks so far
        return {"rank": rank, "ranks": [rank], "world_size": int(os.environ["DTRAIN_WORLD_SIZE"])}
    return {"rank": rank}


def _background_work() -> set[int]:
    """Returns the ids of this process's other threads, and of its children, that may be saving."""
    threads = sys._current_frames()
    del threads[threading.get_ident()]
    found = {thread for thread, frame in threads.items() if _may_be_saving(frame)}
    if processes := sys.modules.get("multiprocessing.process"):  # a data loader's workers are daemons
        found.update(child.pid for child in processes.active_children() if not child.daemon)
    return found


def _may_be_saving(frame: FrameType | None) -> bool:
    """Tells whether a thread is in the user's code, or in a library's code for saving."""
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if not module.startswith(__name__.partition(".")[0]) and (
            module in ("__main__", "__mp_main__")
            or any(part in module for part in _SAVING_MODULES)
            or is_local(module, frame.f_code.co_filename)
        ):
            return True
        frame = frame.f_back
    return False


def _ask(request: dict[str, Any], timeout: float | None = None) -> None:
    """Sends the agent a request and waits. Each has its own connection, so a signal handler can ask too."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(timeout)
        connection.connect(str(beside_channel(CHECKPOINT_SOCKET)))
        connection.sendall(json.dumps(request).encode() + b'\n{"kind": "flush"}\n')
        connection.recv(1)
