"""Saves a rank's results once, however its code ends: normally, by an exception, or by being stopped."""

from __future__ import annotations

import _thread
import gc
import os
import signal
import stat
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ..graph.introspection import kinds_of
from ..protocol.rank_channel import LAST_CHANCE, SECONDS_TO_BEGIN, SaverFiles

_INTERRUPT = signal.SIGVTALRM  # makes the main thread save; hardly anything else uses this signal

# Classes of writers, by package and name. Each comes before the writers that it may write into.
_NEED_A_TRAILER = (  # their files can't be read without the trailer that `close` writes
    *("pyarrow.ParquetWriter", "tarfile.TarFile", "zipfile._ZipWriteFile", "zipfile.ZipFile"),
    *("gzip.GzipFile", "bz2.BZ2File", "lzma.LZMAFile"),
)
_WRITERS = (
    *("logging.Handler", "torch.SummaryWriter", "h5py.File", "_io._TextIOBase"),
    *_NEED_A_TRAILER,
    "_io._IOBase",
)


class ResultSaver:
    def __init__(self, write: Callable[[bool], object], files: SaverFiles) -> None:
        """Sets up the saver. `write` is told whether the code was cut short."""
        self._write, self._files, self._process = write, files, os.getpid()
        self._lock = _thread.RLock()  # a signal handler may interrupt the lock's holder
        self._saver: int | None = None  # the thread that has begun the save
        self._must_stop = False
        self._is_cut_short = False  # after a failure or a stop, Python's exit may never flush open files

    def watch_for_stop(self) -> None:
        os.mkfifo(self._files.requests)
        requests = os.open(self._files.requests, os.O_RDWR)
        signal.signal(signal.SIGTERM, self._on_sigterm)
        signal.signal(_INTERRUPT, lambda number, frame: self.try_to_save())
        os.register_at_fork(after_in_child=self._restore_sigterm)
        _thread.start_new_thread(self._listen, (requests,))

    def announce(self) -> None:
        """Tells the agent to wait for a save that is about to begin."""
        with suppress(OSError):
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
        with suppress(ValueError):  # not in the main thread
            self._restore_sigterm()

    def try_to_save(self) -> None:
        """Saves after a failure or a stop. Errors are dropped, so that they can't hide the real cause."""
        self._is_cut_short = True
        with suppress(Exception):
            self.save()

    def _write_all(self) -> None:
        if self._is_cut_short:  # flush first, since the process may not live through the save
            _flush_open_files()
        try:
            self._write(self._is_cut_short)
        finally:
            if self._is_cut_short or self._must_stop:
                _flush_open_files(is_final=True)

    def _on_sigterm(self, number: int, frame: object) -> None:
        if not self._handles_sigterm():  # the code's own handler has chained to this handler
            return
        self._must_stop = True
        # If this interrupts the save itself, `save` ends the process once it is done.
        if not (self._saver == _thread.get_ident() and self._files.busy.exists()):
            self.try_to_save()
            _end_by_sigterm()

    def _listen(self, requests: int) -> None:
        """Saves from this thread if the main thread is in native code, and so runs no signal handler."""
        signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals())
        with suppress(OSError):  # the code has closed our pipe
            while request := os.read(requests, 1):
                if request == LAST_CHANCE:
                    self.announce()
                    os.kill(self._process, _INTERRUPT)
                elif self._handles_sigterm():
                    self._must_stop = True
                else:  # leave the grace period to the code's own handler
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
    """Ends the process as an unhandled SIGTERM would, from any thread."""
    import ctypes

    ctypes.CDLL(None).signal(signal.SIGTERM, ctypes.c_void_p(signal.SIG_DFL))
    os.kill(os.getpid(), signal.SIGTERM)


def _flush_open_files(is_final: bool = False) -> None:
    """Flushes every open writer, since a signal ends the process without unwinding.

    If `is_final`, nothing more will be written, so it also closes compressed files and archives.
    """
    for kind, writer in _writers():
        with suppress(Exception):  # the writer is closed, or was interrupted in the middle of a write
            if kind in _NEED_A_TRAILER:
                if is_final:
                    writer.close()
            elif not (kind.startswith("_io.") and _may_block(writer)):
                writer.flush()


def _may_block(file: Any) -> bool:
    """Tells whether the file is a pipe, a socket or a device, whose reader may have stopped."""
    try:
        return not stat.S_ISREG(os.fstat(file.fileno()).st_mode)
    except OSError:  # the file writes into another object, such as a zip file
        return False


def _writers() -> list[tuple[str, Any]]:
    objects = gc.get_objects()
    kinds = {}
    for cls in {id(type(each)): type(each) for each in objects}.values():  # a class may be unhashable
        if kind := next(filter(_WRITERS.__contains__, kinds_of(cls)), None):
            kinds[id(cls)] = kind
    found = [(kinds[id(type(each))], each) for each in objects if id(type(each)) in kinds]
    return sorted(found, key=lambda pair: _WRITERS.index(pair[0]))
