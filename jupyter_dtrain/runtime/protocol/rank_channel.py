"""How a rank and its children report metrics, figures and failures to their agent: a Unix socket."""

from __future__ import annotations

import json
import os
import socket
import threading
from pathlib import Path
from typing import Any, NamedTuple

CHANNEL_VARIABLE = "DTRAIN_CHANNEL"
LONGEST_REPORT = 1 << 20

# Names in the folder of the channel's socket:
CHECKPOINT_SOCKET = "checkpoints"
CHECKPOINTS_IN_USE = "checkpoints-in-use"  # an empty file, made once any node has written a checkpoint
STACKS_FOLDER = "stacks"  # for each process: PID (a socket), PID.json (its threads' ids) and PID.dump

STOPPING, LAST_CHANCE = b"s", b"k"  # what the agent says with its SIGTERM, and before its SIGKILL
SECONDS_TO_SAVE = 120  # that a job which is being stopped waits for a save that has begun
SECONDS_TO_BEGIN = 0.5  # for the main thread, before a save goes ahead without it

_connections: dict[int, tuple[socket.socket, threading.Lock]] = {}  # by process: a fork needs its own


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


def beside_channel(name: str) -> Path:
    return Path(os.environ.get(CHANNEL_VARIABLE, "/channel")).with_name(name)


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
