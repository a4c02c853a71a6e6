"""Copies what a node's tasks and actors print from Ray's log files to this process's output.

Ray's own forwarding, through the driver, drops the last lines, and repeats the rest if nodes share a machine.
"""

from __future__ import annotations

import contextlib
import os
import re
import sys
from pathlib import Path
from typing import BinaryIO

_LOG = re.compile(r"worker-.*-(\d+)\.(out|err)")
_FOR_RAY_ITSELF = re.compile(
    rb"^(:(job_id|task_name|actor_name|task_attempt_start|task_attempt_end):.*|.*__ray_tqdm_magic_token__.*)\n",
    re.MULTILINE,
)
_CHUNK_BYTES = 1 << 20


class TaskOutput:
    def __init__(self, logs: Path) -> None:
        self._logs = logs
        self._seen: set[str] = set()
        self._open: list[_Log] = []

    def relay(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._logs = self._logs.resolve()  # each new worker removes and recreates `session_latest`
            self._open_new_files()
        for log in self._open:
            log.relay()
        self._open = [log for log in self._open if not log.file.closed]

    def finish(self) -> None:
        self.relay()
        for log in self._open:
            log.close()

    def _open_new_files(self) -> None:
        for name in os.listdir(self._logs):
            if (match := _LOG.fullmatch(name)) and name not in self._seen:
                self._open.append(_Log((self._logs / name).open("rb", buffering=0), int(match[1])))
                self._seen.add(name)


class _Log:
    def __init__(self, file: BinaryIO, writer: int) -> None:
        self.file, self._writer = file, writer
        self._unfinished = b""

    def relay(self) -> None:
        is_complete = not _is_alive(self._writer)
        size = os.fstat(self.file.fileno()).st_size  # a fast-growing log must not delay the others
        while self.file.tell() < size and (data := self.file.read(_CHUNK_BYTES)):
            lines, newline, self._unfinished = (self._unfinished + data).rpartition(b"\n")
            _write(_FOR_RAY_ITSELF.sub(b"", lines + newline))
        if is_complete:
            self.close()

    def close(self) -> None:
        self.file.close()
        if self._unfinished:
            _write(self._unfinished + b"\n")


def _write(data: bytes) -> None:
    if data:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()


def _is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True
