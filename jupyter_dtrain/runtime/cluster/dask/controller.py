"""Runs the controller on a Dask scheduler's machine. Its standard input is a socket to the scheduler."""

from __future__ import annotations

import contextlib
import itertools
import os
import pickle
import socket
import sys
import threading
import time
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from ...protocol.launch import Launch
from ...system.processes import in_background
from ..controller import JobController, NodeLost, Unsatisfiable
from .controller_host import SIZE_BYTES, frame
from .job_folder import SchedulerJobFolder

_ERRORS = {"lost": NodeLost, "no room": Unsatisfiable, "error": RuntimeError}
_NO_SCHEDULER = ("lost", "went down with the Dask scheduler")


class SchedulerClient:
    """Calls the job's `Reservation` in the scheduler, from any thread."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection, self._incoming = connection, connection.makefile("rb")
        self._numbers, self._lock = itertools.count(), threading.Lock()
        self._waiting: dict[int, Future[tuple[str, Any]]] | None = {}  # None once the scheduler is gone
        self.first_message = self._read()
        in_background(self._listen, self._waiting)

    def call(self, method: str, *arguments: Any) -> Any:
        reply: Future[tuple[str, Any]] = Future()
        with self._lock, contextlib.suppress(OSError):
            if self._waiting is None:
                reply.set_result(_NO_SCHEDULER)
            else:
                number = next(self._numbers)
                self._waiting[number] = reply
                self._connection.sendall(frame((number, method, arguments)))
        kind, value = reply.result()
        if kind:
            raise _ERRORS[kind](value)
        return value

    def _listen(self, waiting: dict[int, Future[tuple[str, Any]]]) -> None:
        with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):
            while True:
                number, kind, value = self._read()
                waiting.pop(number).set_result((kind, value))
        with self._lock:
            self._waiting = None
        for reply in waiting.values():
            reply.set_result(_NO_SCHEDULER)

    def _read(self) -> Any:
        return pickle.loads(self._incoming.read(int.from_bytes(self._incoming.read(SIZE_BYTES), "big")))


class DaskNodes:
    """A `NodeProvider` whose machines are Dask workers."""

    def __init__(self, scheduler: SchedulerClient, folder: SchedulerJobFolder) -> None:
        self._scheduler, self._folder = scheduler, folder

    def reserve(self) -> str:
        try:
            waiting_for: str = self._scheduler.call("reserve")
        except NodeLost:
            raise Unsatisfiable("the Dask scheduler went down while the job waited for workers") from None
        if waiting_for:
            time.sleep(0.2)
        else:
            self._hosts: list[str] = self._scheduler.call("hosts")
            self._folder.running.touch()
        return waiting_for

    def host(self, node: int) -> str:
        return self._hosts[node]

    def call(self, node: int, function: str, *arguments: Any) -> Any:
        return self._scheduler.call("call", node, function, *arguments)


def main(path: str) -> None:
    folder, scheduler = SchedulerJobFolder(Path(path)), SchedulerClient(socket.socket(fileno=0))
    (request, env), launch = scheduler.first_message, Launch.read(folder.path / "launch.json")
    controller = JobController(launch, folder.path, folder.path / "bundle", request, env)
    controller.add_checkpoint()
    succeeded = controller.run(DaskNodes(scheduler, folder))
    problem = controller.finish()
    folder.end("succeeded" if succeeded else "cancelled" if folder.stop.exists() else "failed")
    if problem:
        print(f"its output could not be saved to --staging: {problem}", file=sys.stderr, flush=True)
    os._exit(bool(problem))  # Python's own exit would wait for the socket that a thread is reading
