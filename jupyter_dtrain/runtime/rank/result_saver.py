"""Saves a rank's work once, however its code ends: normally, by an exception, or on being stopped."""

from __future__ import annotations

import _thread
import contextlib
import os
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from . import open_files

STOPPING, LAST_CHANCE = b"s", b"k"  # what the agent says with its SIGTERM, and before its SIGKILL
SECONDS_TO_SAVE = 120  # that a job which is being stopped waits for a save that has begun
SECONDS_TO_BEGIN = 0.5  # for the main thread, before a save goes ahead without it

_INTERRUPT = signal.SIGVTALRM  # hardly anything else uses it


class SaverFiles(NamedTuple):
    """How the agent and the saver talk. The channel won't do, since a signal may interrupt a report."""

    requests: Path  # a pipe from the agent
    busy: Path  # exists during the save

    @classmethod
    def beside(cls, crash_dump: Path) -> SaverFiles:
        return cls(crash_dump.with_suffix(".requests"), crash_dump.with_suffix(".saving"))

    def ask(self, request: bytes) -> bool:
        """Returns whether a saver is listening."""
        try:
            with open(os.open(self.requests, os.O_WRONLY | os.O_NONBLOCK), "wb", buffering=0) as pipe:
                return bool(pipe.write(request))
        except OSError:
            return False


class ResultSaver:
    def __init__(self, write: Callable[[], object], files: SaverFiles) -> None:
        self._write, self._files, self._process = write, files, os.getpid()
        self._lock = _thread.RLock()  # a handler may interrupt its holder
        self._saver: int | None = None  # the thread that has begun
        self._must_stop = False
        self._is_cut_short = False  # so Python's own exit may never flush the open files

    def watch_for_stop(self) -> None:
        os.mkfifo(self._files.requests)
        requests = os.open(self._files.requests, os.O_RDWR)
        signal.signal(signal.SIGTERM, self._on_sigterm)
        signal.signal(_INTERRUPT, lambda number, frame: self.try_to_save())
        os.register_at_fork(after_in_child=self._restore_sigterm)
        _thread.start_new_thread(self._listen, (requests,))

    def announce(self) -> None:
        """Has the agent wait for a save that is about to begin."""
        with contextlib.suppress(OSError):
            if self._saver is None:
                self._files.busy.touch()

    def save(self) -> None:
        if self._saver == _thread.get_ident():  # a signal has come during the save, or after it
            return
        with self._lock:
            try:
                if self._saver is None:
                    self.announce()
                    self._saver = _thread.get_ident()
                    self._write_all()
            finally:
                self._files.busy.unlink(missing_ok=True)
                self._files.requests.unlink(missing_ok=True)
        if self._must_stop:
            _end_by_sigterm()
        with contextlib.suppress(ValueError):  # not in the main thread
            self._restore_sigterm()

    def try_to_save(self) -> None:
        """The job has failed or is being stopped, and that is the news that must get through."""
        self._is_cut_short = True
        with contextlib.suppress(Exception):
            self.save()

    def _write_all(self) -> None:
        if self._is_cut_short:  # first, since the process may not live through the save
            open_files.flush()
        try:
            self._write()
        finally:
            if self._is_cut_short or self._must_stop:
                open_files.flush(is_final=True)

    def _on_sigterm(self, number: int, frame: object) -> None:
        if not self._handles_sigterm():  # the code's own handler has called the one that it replaced
            return
        self._must_stop = True
        if not (self._saver == _thread.get_ident() and self._files.busy.exists()):  # else it ends after that
            self.try_to_save()
            _end_by_sigterm()

    def _listen(self, requests: int) -> None:
        """Saves in the main thread's stead, while that waits in native code and so runs no handler."""
        signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals())
        with contextlib.suppress(OSError):  # the code has closed our pipe
            while request := os.read(requests, 1):
                if request == LAST_CHANCE:
                    self.announce()
                    os.kill(self._process, _INTERRUPT)
                elif self._handles_sigterm():
                    self._must_stop = True
                else:  # the code's own handler has the grace period to end it
                    continue
                time.sleep(SECONDS_TO_BEGIN)
                self.try_to_save()
                if self._must_stop:
                    _end_by_sigterm()

    def _handles_sigterm(self) -> bool:
        return signal.getsignal(signal.SIGTERM) == self._on_sigterm

    def _restore_sigterm(self) -> None:
        if self._handles_sigterm():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _end_by_sigterm() -> None:
    """Ends the process as the signal would have, from any thread."""
    import ctypes

    ctypes.CDLL(None).signal(signal.SIGTERM, ctypes.c_void_p(signal.SIG_DFL))
    os.kill(os.getpid(), signal.SIGTERM)
