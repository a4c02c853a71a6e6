"""How a rank and its children report metrics, figures and failures to their agent: a Unix socket."""

from __future__ import annotations

import json
import os
import socket
import threading
from typing import Any

CHANNEL_VARIABLE = "DTRAIN_CHANNEL"
LONGEST_REPORT = 1 << 20

_connections: dict[int, tuple[socket.socket, threading.Lock]] = {}  # by process: a fork needs its own


def in_job() -> bool:
    """Whether there is an agent to hear. A task of Ray's or Dask's may be on a machine that has none."""
    return os.path.exists(os.environ.get(CHANNEL_VARIABLE, ""))


def report(kind: str, **fields: Any) -> None:
    connection, lock = _connection()
    rank = int(os.environ.get("DTRAIN_RANK", 0))
    line = json.dumps({"kind": kind, "rank": rank, **fields}).encode() + b"\n"
    with lock:
        connection.sendall(line)


def flush() -> None:
    """Return once the agent has handled all that this process has reported."""
    report("flush")
    _connection()[0].recv(1)


def _connection() -> tuple[socket.socket, threading.Lock]:
    if os.getpid() not in _connections:
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(None)  # whatever default the user's code has set
        connection.connect(os.environ[CHANNEL_VARIABLE])
        _connections.setdefault(os.getpid(), (connection, threading.Lock()))
    return _connections[os.getpid()]
