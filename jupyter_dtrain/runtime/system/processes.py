"""Starts an agent's child processes: each in its own session, known to the reaper, with a masked log."""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from ..protocol.events import EventWriter
from ..protocol.rank_channel import UNMUTE
from . import reaper
from .log_masking import Masker, read_masked

_LONGEST_SCRATCH = 60  # characters; the folder holds Unix sockets, whose paths fit about 100 bytes
_LAST_OUTPUT = 32 << 10  # characters; a C++ error is followed by its stack, often twice
_SECONDS_TO_DRAIN = 1  # another process may keep the pipe open


class Processes:
    def __init__(self, events: EventWriter, masker: Masker, on_exit: Callable[[], None]) -> None:
        self._events, self._masker, self._on_exit = events, masker, on_exit
        self._mark = os.urandom(8).hex()
        self._readers: dict[subprocess.Popen[bytes], threading.Thread] = {}
        self._last_output: dict[subprocess.Popen[bytes], str] = {}
        self.muted: set[subprocess.Popen[bytes]] = set()  # processes whose output is not logged
        short = len(tempfile.gettempdir()) <= _LONGEST_SCRATCH
        self.scratch = Path(tempfile.mkdtemp(prefix="dtrain-", dir=None if short else "/tmp"))
        mark = f"{reaper.MARK_VARIABLE}={self._mark}"
        self._reaper = subprocess.Popen(
            [sys.executable, "-I", "-S", reaper.__file__, mark, self.scratch],
            stdin=subprocess.PIPE,
            env={name: value for name, value in os.environ.items() if not name.startswith("DTRAIN_")},
            bufsize=0,
            start_new_session=True,
        )

    def start(
        self,
        command: Sequence[str],
        cwd: Path,
        env: Mapping[str, str],
        rank: int | None = None,
        descriptors: Sequence[int] = (),
        is_muted: bool = False,
    ) -> subprocess.Popen[bytes]:
        process = subprocess.Popen(
            command,
            cwd=cwd,
            env={**env, reaper.MARK_VARIABLE: self._mark},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,  # one pipe keeps stdout and stderr in order
            pass_fds=descriptors,
            start_new_session=True,
        )
        self._tell_reaper(f"+{process.pid}")
        if is_muted:
            self.muted.add(process)
        self._readers[process] = in_background(self._log_output, process, rank)
        in_background(self._wait_for, process)
        return process

    def last_output(self, process: subprocess.Popen[bytes]) -> str:
        """Returns the end of what the process has printed, masked."""
        self._readers[process].join(timeout=_SECONDS_TO_DRAIN)
        return self._last_output.get(process, "")

    def close(self) -> None:
        """Kills the processes that are left, and logs their last output."""
        assert self._reaper.stdin
        self._reaper.stdin.close()
        if self._reaper.wait() != 0:
            reaper.kill_marked(f"{reaper.MARK_VARIABLE}={self._mark}")
        for reader in self._readers.values():
            reader.join(timeout=5)  # a process that escaped the reaper may still hold the pipe

    def _log_output(self, process: subprocess.Popen[bytes], rank: int | None) -> None:
        assert process.stdout
        with process.stdout:
            for text in read_masked(process.stdout.fileno(), self._masker):
                self._last_output[process] = (self._last_output.get(process, "") + text)[-_LAST_OUTPUT:]
                if process in self.muted and UNMUTE in text:
                    self.muted.discard(process)
                    text = text.partition(UNMUTE)[2]
                if text and process not in self.muted:
                    self._events.write("log", rank=rank, text=text)

    def _wait_for(self, process: subprocess.Popen[bytes]) -> None:
        process.wait()
        if not send_signal(process, 0):
            self._tell_reaper(f"-{process.pid}")
        self._on_exit()

    def _tell_reaper(self, line: str) -> None:
        assert self._reaper.stdin
        with contextlib.suppress(OSError, ValueError):
            self._reaper.stdin.write(f"{line}\n".encode())


def send_signal(process: subprocess.Popen[bytes], number: int) -> bool:
    """Signals the process's group. Returns False if no process of the group is left."""
    try:
        os.killpg(process.pid, number)
    except OSError:
        return False
    return True


def in_background(function: Callable[..., object], *args: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=args, daemon=True)
    thread.start()
    return thread


def accept_forever(listener: socket.socket, serve: Callable[[socket.socket], object]) -> None:
    """Serves each connection in its own thread, until the listener fails."""
    with contextlib.suppress(OSError):
        while True:
            in_background(serve, listener.accept()[0])
