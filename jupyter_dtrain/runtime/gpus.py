"""Reads the load of a node's own GPUs. In another process, since a driver in trouble hangs its caller."""

from __future__ import annotations

import contextlib
import shutil
import subprocess
from collections.abc import Mapping
from typing import Any

_QUERY = ("--query-gpu=index,uuid,utilization.gpu,memory.used,memory.total", "--format=csv,noheader,nounits")
_PATIENCE = 10  # seconds


class Gpus:
    def __init__(self, env: Mapping[str, str]) -> None:
        """`env` is that of the ranks."""
        chosen = env.get("CUDA_VISIBLE_DEVICES")
        self._names = None if chosen is None else [name.strip() for name in chosen.split(",") if name.strip()]
        self._program = None if self._names == [] else shutil.which("nvidia-smi")
        self._process: subprocess.Popen[str] | None = None

    def read(self) -> list[dict[str, Any]]:
        """For each its id, its load from 0 to 1, and its memory and limit in bytes. A figure may be None."""
        rows = [[cell.strip() for cell in line.split(",")] for line in self._query().splitlines()]
        return [
            {
                "id": uuid,
                "load": _figure(load, 0.01),
                "memory": _figure(used, 1 << 20),
                "limit": _figure(total, 1 << 20),
            }
            for index, uuid, load, used, total in (row for row in rows if len(row) == 5)
            if self._names is None or any(name == index or uuid.startswith(name) for name in self._names)
        ]

    def close(self) -> None:
        self._program = None
        if self._process:
            self._process.kill()

    def _query(self) -> str:
        program = self._program
        if not program or (self._process and self._process.poll() is None):  # even SIGKILL has not ended it
            return ""
        with contextlib.suppress(OSError, ValueError):
            process = self._process = subprocess.Popen(
                [program, *_QUERY], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
            )
            try:
                return process.communicate(timeout=_PATIENCE)[0]
            except subprocess.TimeoutExpired:
                process.kill()
        return ""


def _figure(text: str, unit: float) -> float | None:
    """Some GPUs say [N/A]."""
    return int(text) * unit if text.isdecimal() else None
