"""Defines how a rank and its children talk to their agent: by variables, and over a Unix socket."""

from __future__ import annotations

import json
import os
import signal
import socket
import threading
from pathlib import Path
from typing import Any, NamedTuple

CHANNEL_VARIABLE = "DTRAIN_CHANNEL"
NO_NCCL_VARIABLE = "DTRAIN_NO_NCCL"  # set where ranks share a GPU or have MIG slices, which NCCL refuses
REPEATS_VARIABLE = "DTRAIN_REPEATS"  # set in a distributed job's ranks but rank 0, whose effects they repeat
UNMUTE = "\ufdd0"  # a noncharacter; once a rank that repeats has printed it, its output is logged
LONGEST_REPORT = 1 << 20

DUMP_SIGNAL = signal.SIGURG  # asks for a stack dump; little else uses it, and by default it is ignored

# Names in the folder of the channel's socket:
CHECKPOINT_SOCKET = "checkpoints"
CHECKPOINTS_IN_USE = "checkpoints-in-use"  # an empty file, made once any node has written a checkpoint
RANKS_STOPPING = "ranks-stopping"  # an empty file, made just before the ranks get SIGTERM
TRAININGS_BEGUN = "trainings-begun"  # rank 0's list of the trainings that libraries have begun
STACKS_FOLDER = "stacks"  # for each process: PID (a socket), PID.json (its threads' ids) and PID.dump

STOPPING, LAST_CHANCE = b"s", b"k"  # the agent's requests: with its SIGTERM, and before its SIGKILL
SECONDS_TO_SAVE = 120  # how long a stopping job waits for a save that has begun
SECONDS_TO_BEGIN = 0.5  # how long the main thread gets to begin a save, before another thread saves

_connections: dict[int, tuple[socket.socket, threading.Lock]] = {}  # by process: a fork needs its own


class SaverFiles(NamedTuple):
    """Names the files by which the agent and a `ResultSaver` talk, since a signal may interrupt a report."""

    requests: Path  # a pipe from the agent
    busy: Path  # exists during the save

    @classmethod
    def beside(cls, crash_dump: Path) -> SaverFiles:
        return cls(crash_dump.with_suffix(".requests"), crash_dump.with_suffix(".saving"))

    def ask(self, request: bytes) -> bool:
        """Sends a request, and returns whether a saver is listening."""
        try:
            with open(os.open(self.requests, os.O_WRONLY | os.O_NONBLOCK), "wb", buffering=0) as pipe:
                return bool(pipe.write(request))
        except OSError:
            return False


def beside_channel(name: str) -> Path:
    return Path(os.environ.get(CHANNEL_VARIABLE, "/channel")).with_name(name)


def in_job() -> bool:
    """Tells whether there is an agent to report to. A Ray or Dask task may be on a machine that has none."""
    return os.path.exists(os.environ.get(CHANNEL_VARIABLE, ""))


def is_repeating() -> bool:
    return REPEATS_VARIABLE in os.environ


def report(kind: str, **fields: Any) -> None:
    if kind == "metrics" and is_repeating():
        return
    connection, lock = _connection()
    rank = int(os.environ.get("DTRAIN_RANK", 0))
    line = json.dumps({"kind": kind, "rank": rank, **fields}).encode() + b"\n"
    with lock:
        connection.sendall(line)


def flush() -> None:
    """Returns once the agent has handled all that this process has reported."""
    report("flush")
    _connection()[0].recv(1)


def _connection() -> tuple[socket.socket, threading.Lock]:
    if os.getpid() not in _connections:
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(None)  # override any default timeout that the user's code has set
        connection.connect(os.environ[CHANNEL_VARIABLE])
        _connections.setdefault(os.getpid(), (connection, threading.Lock()))
    return _connections[os.getpid()]
