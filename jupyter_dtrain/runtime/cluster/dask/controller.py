"""The steward's process on a Dask scheduler's machine. Its standard input is a socket to the scheduler."""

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
from ..controller import JobController, Lost, Unsatisfiable
from ..spool_uploader import SpoolUploader
from .controller_host import SIZE_BYTES, frame
from .job_folder import SchedulerJobFolder

_ERRORS = {"lost": Lost, "no room": Unsatisfiable, "error": RuntimeError}
_NO_SCHEDULER = ("lost", "went down with the Dask scheduler")


class Scheduler:
    """Calls the job's `Booking`, from any thread."""

    def __init__(self, link: socket.socket) -> None:
        self._link, self._incoming = link, link.makefile("rb")
        self._numbers, self._lock = itertools.count(), threading.Lock()
        self._waiting: dict[int, Future[tuple[str, Any]]] | None = {}  # None once the scheduler is gone
        self.greeting = self._read()
        in_background(self._listen, self._waiting)

    def call(self, method: str, *arguments: Any) -> Any:
        reply: Future[tuple[str, Any]] = Future()
        with self._lock, contextlib.suppress(OSError):
            if self._waiting is None:
                reply.set_result(_NO_SCHEDULER)
            else:
                number = next(self._numbers)
                self._waiting[number] = reply
                self._link.sendall(frame((number, method, arguments)))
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
    def __init__(self, scheduler: Scheduler, depot: SchedulerJobFolder) -> None:
        self._scheduler, self._depot = scheduler, depot

    def reserve(self) -> str:
        try:
            waiting_for: str = self._scheduler.call("reserve")
        except Lost:
            raise Unsatisfiable("the Dask scheduler went down while the job waited for workers") from None
        if waiting_for:
            time.sleep(0.2)
        else:
            self._hosts: list[str] = self._scheduler.call("hosts")
            self._depot.running.touch()
        return waiting_for

    def host(self, node: int) -> str:
        return self._hosts[node]

    def call(self, node: int, function: str, *arguments: Any) -> Any:
        if function == "report" and self._depot.kill.exists():
            self._scheduler.call("call", node, "stop", arguments[0], True)
        return self._scheduler.call("call", node, function, *arguments)

    def last_ask(self) -> str:
        return self._depot.last_ask()

    def told_to_stop(self) -> bool:
        return self._depot.stop.exists()


def main(folder: str) -> None:
    depot, scheduler = SchedulerJobFolder(Path(folder)), Scheduler(socket.socket(fileno=0))
    env, staging = scheduler.greeting
    courier = staging and SpoolUploader(depot.folder / "bundle", depot.parcels, staging, env)
    launch = Launch.read(depot.folder / "launch.json")
    succeeded = JobController(launch, depot.luggage, depot.parcels, DaskNodes(scheduler, depot), env).run()
    depot.end("succeeded" if succeeded else "cancelled" if depot.stop.exists() else "failed")
    if problem := courier and courier.finish():
        print(f"its output could not be saved to --staging: {problem}", file=sys.stderr, flush=True)
    os._exit(bool(problem))  # Python's own exit would wait for the socket that a thread is reading
