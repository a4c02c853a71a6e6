"""Copies what a node's tasks and actors print, from the files that Ray gives them, to our own output.

Ray's way, through the driver, drops the last lines, and repeats the rest if nodes share a machine.
"""

from __future__ import annotations

import os
import re
import sys
from pathlib import Path

_LOG = re.compile(r"worker-.*-(\d+)\.(out|err)")
_FOR_RAY_ITSELF = re.compile(
    rb"^(:(job_id|task_name|actor_name|task_attempt_start|task_attempt_end):.*|.*__ray_tqdm_magic_token__.*)\n",
    re.MULTILINE,
)
_CHUNK_BYTES = 1 << 20


class TaskOutput:
    def __init__(self, logs: Path) -> None:
        self._logs = logs
        self._files: dict[str, _Log] = {}

    def relay(self) -> None:
        for name in os.listdir(self._logs) if self._logs.is_dir() else ():
            if name not in self._files and (match := _LOG.fullmatch(name)):
                self._files[name] = _Log(self._logs / name, int(match[1]))
        for log in self._files.values():
            log.relay()

    def finish(self) -> None:
        self.relay()
        for log in self._files.values():
            log.end_line()


class _Log:
    def __init__(self, path: Path, writer: int) -> None:
        self._path, self._writer = path, writer
        self._offset = 0
        self._unfinished = b""
        self._ended = False

    def relay(self) -> None:
        if self._ended:
            return
        self._ended = not _is_alive(self._writer)
        size = self._path.stat().st_size
        while self._offset < size:
            with self._path.open("rb") as file:
                file.seek(self._offset)
                data = file.read(_CHUNK_BYTES)
            self._offset += len(data)
            lines, newline, self._unfinished = (self._unfinished + data).rpartition(b"\n")
            _write(_FOR_RAY_ITSELF.sub(b"", lines + newline))
        if self._ended:
            self.end_line()

    def end_line(self) -> None:
        if self._unfinished:
            _write(self._unfinished + b"\n")
            self._unfinished = b""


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
