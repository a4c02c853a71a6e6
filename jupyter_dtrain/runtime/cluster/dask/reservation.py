"""In the scheduler: which workers and GPUs a job has. Travels as text.

All bookings are made on the scheduler's event loop, so two jobs never take the same GPU.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
import time
from collections import Counter
from typing import Any

from .placement import Gpu, Placement, Worker, describe, place
from .rpc import Forbidden, RpcConnection

_POST = "worker_service:WorkerService"
_SECONDS_TO_GROW, _SECONDS_TO_ADAPT = 30, 15 * 60


class Gone(Exception):
    """Its text completes "its agent …"."""


class NoRoom(Exception):
    """After its first line, advice."""


class Reservation:
    def __init__(self, scheduler: Any, job_id: str, order: dict[str, Any]) -> None:
        self._scheduler, self._order, self.job_id = scheduler, order, job_id
        self.seats: list[Placement] = []
        self.wanted = len(order["needs"])  # workers
        self._lines: dict[str, RpcConnection] = {}
        self._surveys: dict[str, asyncio.Future[list[Gpu]]] = {}
        self._short_since = math.inf
        self.adaptive = False

    def __enter__(self) -> None:
        from distributed import SchedulerPlugin

        plugin: Any = SchedulerPlugin()
        plugin.dtrain_booking = self
        plugin.remove_worker = self._lose
        plugin.valid_workers_downscaling = self._spare
        self._scheduler.add_plugin(plugin, name=f"dtrain-{self.job_id}")
        self._steer_scaling()

    def __exit__(self, *error: object) -> None:
        self._scheduler.remove_plugin(name=f"dtrain-{self.job_id}")
        self._steer_scaling()
        for line in self._lines.values():
            line.cut()

    # What the steward calls

    async def reserve(self) -> str:
        """What it still waits for."""
        self._scheduler.idle_since = None  # it counts only tasks, and may be set to close when idle
        needs, workers = self._order["needs"], await self._workers()
        if workers is None:
            return "asking the workers for their GPUs"
        holders = {gpu: each.job_id for each in self._all() for seat in each.seats for gpu in seat.gpus}
        hosted = self._order["hosted"]  # then the tasks are the scheduler's to place, and hold no GPU
        if seats := place(needs, workers, set() if hosted else set(holders)):
            self.seats = [Placement(seats[0].worker, ())] if hosted else seats
            return ""
        if place(needs, workers, set()):
            self._short_since = math.inf
            return f"waiting for GPUs that are in use by {', '.join(sorted(set(holders.values())))}"
        self._short_since = min(self._short_since, time.monotonic())
        patience = self._order["patience"] or (_SECONDS_TO_ADAPT if self.adaptive else _SECONDS_TO_GROW)
        wanted, present = describe(needs, workers)
        if self._order["patience"] == 0:
            raise NoRoom(
                f"the job needs {wanted}, and its private cluster has {present}\n"
                "Ask for less, or name a cluster with --address."
            )
        if time.monotonic() - self._short_since > patience:
            raise NoRoom(
                f"the job needs {wanted}, and after {patience:g} s the cluster still has {present}\n"
                "Ask for less, or add workers. --worker-wait gives them longer to join."
            )
        return f"waiting for {wanted}; the cluster has {present}"

    async def hosts(self) -> list[str]:
        return [seat.worker.host for seat in self.seats]

    async def call(self, node: int, function: str, *arguments: Any) -> Any:
        self._scheduler.idle_since = None
        seat = self.seats[node]
        address = seat.worker.address
        gone = Gone(f"went down with the Dask worker {seat.worker.label}")
        if address not in self._scheduler.workers:
            raise gone
        try:
            if address not in self._lines:
                terms = (self._order["needs"][node]["procs"], seat.gpus, self._order["hosted"])
                self._lines[address] = await _open(self._scheduler, address, *terms)
            return await self._lines[address].call("call", function, *arguments)
        except OSError:
            raise gone from None

    # What the scheduler calls

    def _lose(self, scheduler: Any, worker: str, **details: Any) -> None:
        if worker in self._lines:  # a machine that has lost power closes no connection
            self._lines[worker].cut()

    def _spare(self, scheduler: Any, workers: list[Any]) -> list[Any]:
        held = {seat.worker.address for seat in self.seats}
        return [each for each in workers if each.address not in held]

    def _adaptive_target(self, target_duration: Any = None) -> int:
        """An adaptive cluster asks this. Dask's own answer counts only tasks."""
        bookings = self._all()
        for each in bookings:
            each.adaptive = True
        return max([self._scheduler.adaptive_target(target_duration), *(each.wanted for each in bookings)])

    def _steer_scaling(self) -> None:
        answers = [each._adaptive_target for each in self._all()] or [self._scheduler.adaptive_target]
        self._scheduler.handlers["adaptive_target"] = answers[0]

    def _all(self) -> list[Reservation]:
        plugins = self._scheduler.plugins.values()
        return [each.dtrain_booking for each in plugins if hasattr(each, "dtrain_booking")]

    async def _workers(self) -> list[Worker] | None:
        """The least busy first. None while some have yet to name their GPUs."""
        if any(need["gpus"] for need in self._order["needs"]):
            for address in self._scheduler.workers.keys() - self._surveys.keys():
                self._surveys[address] = asyncio.ensure_future(survey(self._scheduler, address))
            if self._surveys and (await asyncio.wait(self._surveys.values(), timeout=0.5))[1]:
                return None
        agents = Counter(seat.worker.address for each in self._all() for seat in each.seats)
        present = [
            each for each in self._scheduler.workers.values() if each.status.name in ("running", "paused")
        ]
        present.sort(key=lambda each: (agents[each.address], len(each.processing), each.address))
        return [
            Worker(each.address, str(each.name), each.host, self._gpus_of(each.address)) for each in present
        ]

    def _gpus_of(self, address: str) -> list[Gpu]:
        return self._surveys[address].result() if address in self._surveys else []


async def survey(scheduler: Any, address: str) -> list[Gpu]:
    with contextlib.suppress(OSError, asyncio.TimeoutError):  # it has just left, or hangs
        line = await asyncio.wait_for(_open(scheduler, address), _SECONDS_TO_GROW)
        try:
            return list(await asyncio.wait_for(line.call("gpus"), _SECONDS_TO_GROW))
        finally:
            line.cut()
    return []


async def _open(scheduler: Any, address: str, *terms: Any) -> RpcConnection:
    try:
        return await RpcConnection.open(address, scheduler.connection_args, _POST, *terms, worker=True)
    except Forbidden:
        raise NoRoom(
            f"the worker {address} is set to run no client's code\n"
            "Ask its owner to take `run` out of distributed.worker.blocked-handlers."
        ) from None
