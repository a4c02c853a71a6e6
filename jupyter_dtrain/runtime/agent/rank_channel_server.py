"""Receives the ranks' reports on a Unix socket. `protocol/rank_channel.py` is the other end."""

from __future__ import annotations

import contextlib
import json
import socket
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..protocol.rank_channel import LONGEST_REPORT
from ..system.processes import in_background


class RankChannelServer:
    def __init__(self, path: Path, handle: Callable[[dict[str, Any]], None]) -> None:
        self.path, self._handle = path, handle
        self._readers: list[threading.Thread] = []
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(path))
        self._listener.listen(128)
        in_background(self._accept)

    def close(self) -> None:
        """Handles the last reports of the processes that have ended, and closes the socket."""
        for reader in self._readers:
            reader.join(timeout=5)
        self._listener.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                reader = in_background(self._read, self._listener.accept()[0])
                self._readers = [*(other for other in self._readers if other.is_alive()), reader]

    def _read(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError), connection, connection.makefile("rb") as lines:
            while line := lines.readline(LONGEST_REPORT):
                try:
                    message = json.loads(line)
                    kind = message["kind"]
                except (ValueError, TypeError):  # too long, or cut short by the sender's death
                    continue
                if kind == "flush":
                    connection.sendall(b"\n")
                else:
                    self._handle(message)
