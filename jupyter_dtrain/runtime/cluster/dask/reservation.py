"""Reserves a job's workers and GPUs in the scheduler, and calls functions on those workers. Sent as text.

All reservations are made on the scheduler's event loop, so two jobs never take the same GPU.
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

_WORKER_SERVICE = "worker_service:WorkerService"
_SECONDS_TO_GROW, _SECONDS_TO_ADAPT = 30, 15 * 60


class WorkerLost(Exception):
    """Raised when a node's worker is gone. The text completes "its agent …"."""


class NoRoom(Exception):
    """Raised when the cluster can't run the job. Lines after the first are advice."""


class Reservation:
    """Holds one job's workers. Other jobs, possibly of other jupyter-dtrain releases, read this object.

    So its public attributes, `_adaptive_target` and the plugin's `dtrain_booking` must keep their names.
    """

    def __init__(self, scheduler: Any, request: dict[str, Any]) -> None:
        self._scheduler, self._request, self.job_id = scheduler, request, request["id"]
        self.seats: list[Placement] = []
        self.wanted = len(request["needs"])  # number of workers
        self._connections: dict[str, RpcConnection] = {}
        self._gpu_queries: dict[str, asyncio.Future[list[Gpu]]] = {}
        self._short_since = math.inf
        self.adaptive = False

    def __enter__(self) -> None:
        from distributed import SchedulerPlugin

        plugin: Any = SchedulerPlugin()
        plugin.dtrain_booking = self
        plugin.remove_worker = self._on_worker_lost
        plugin.valid_workers_downscaling = self._closable_workers
        self._scheduler.add_plugin(plugin, name=f"dtrain-{self.job_id}")
        self._hook_scaling()

    def __exit__(self, *error: object) -> None:
        self._scheduler.remove_plugin(name=f"dtrain-{self.job_id}")
        self._hook_scaling()
        for connection in self._connections.values():
            connection.abort()

    # What the controller calls

    async def reserve(self) -> str:
        """Returns what the job is waiting for, or "" once each node has a worker."""
        self._scheduler.idle_since = None  # Dask counts only tasks, and may close an idle scheduler
        needs, workers = self._request["needs"], await self._workers()
        if workers is None:
            return "asking the workers for their GPUs"
        holders = {
            gpu: each.job_id for each in self._all() for placement in each.seats for gpu in placement.gpus
        }
        attached = self._request["hosted"]  # then the scheduler places the tasks, and they hold no GPU
        if placements := place(needs, workers, set() if attached else set(holders)):
            self.seats = [Placement(placements[0].worker, ())] if attached else placements
            return ""
        if place(needs, workers, set()):
            self._short_since = math.inf
            return f"waiting for GPUs that are in use by {', '.join(sorted(set(holders.values())))}"
        self._short_since = min(self._short_since, time.monotonic())
        patience = self._request["patience"] or (_SECONDS_TO_ADAPT if self.adaptive else _SECONDS_TO_GROW)
        wanted, present = describe(needs, workers)
        if self._request["patience"] == 0:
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
        return [placement.worker.host for placement in self.seats]

    async def call(self, node: int, function: str, *arguments: Any) -> Any:
        self._scheduler.idle_since = None
        placement = self.seats[node]
        address = placement.worker.address
        lost = WorkerLost(f"went down with the Dask worker {placement.worker.label}")
        if address not in self._scheduler.workers:
            raise lost
        try:
            if address not in self._connections:
                settings = (self._request["needs"][node]["procs"], placement.gpus, self._request["hosted"])
                self._connections[address] = await _open(self._scheduler, address, *settings)
            return await self._connections[address].call("call", function, *arguments)
        except OSError:
            raise lost from None

    # What the scheduler calls

    def _on_worker_lost(self, scheduler: Any, worker: str, **details: Any) -> None:
        if worker in self._connections:  # a machine that has lost power closes no connection
            self._connections[worker].abort()

    def _closable_workers(self, scheduler: Any, workers: list[Any]) -> list[Any]:
        held = {placement.worker.address for placement in self.seats}
        return [each for each in workers if each.address not in held]

    def _adaptive_target(self, target_duration: Any = None) -> int:
        """Tells an adaptive cluster how many workers are wanted. Dask's own answer counts only tasks."""
        reservations = self._all()
        for each in reservations:
            each.adaptive = True
        return max(
            [self._scheduler.adaptive_target(target_duration), *(each.wanted for each in reservations)]
        )

    def _hook_scaling(self) -> None:
        answers = [each._adaptive_target for each in self._all()] or [self._scheduler.adaptive_target]
        self._scheduler.handlers["adaptive_target"] = answers[0]

    def _all(self) -> list[Reservation]:
        plugins = self._scheduler.plugins.values()
        return [each.dtrain_booking for each in plugins if hasattr(each, "dtrain_booking")]

    async def _workers(self) -> list[Worker] | None:
        """Returns the workers, the least busy first, or None while some have yet to list their GPUs."""
        if any(need["gpus"] for need in self._request["needs"]):
            for address in self._scheduler.workers.keys() - self._gpu_queries.keys():
                self._gpu_queries[address] = asyncio.ensure_future(query_gpus(self._scheduler, address))
            if self._gpu_queries and (await asyncio.wait(self._gpu_queries.values(), timeout=0.5))[1]:
                return None
        agents = Counter(placement.worker.address for each in self._all() for placement in each.seats)
        present = [
            each for each in self._scheduler.workers.values() if each.status.name in ("running", "paused")
        ]
        present.sort(key=lambda each: (agents[each.address], len(each.processing), each.address))
        return [
            Worker(each.address, str(each.name), each.host, self._gpus_of(each.address)) for each in present
        ]

    def _gpus_of(self, address: str) -> list[Gpu]:
        return self._gpu_queries[address].result() if address in self._gpu_queries else []


async def query_gpus(scheduler: Any, address: str) -> list[Gpu]:
    with contextlib.suppress(OSError, asyncio.TimeoutError):  # the worker has just left, or hangs
        connection = await asyncio.wait_for(_open(scheduler, address), _SECONDS_TO_GROW)
        try:
            return list(await asyncio.wait_for(connection.call("gpus"), _SECONDS_TO_GROW))
        finally:
            connection.abort()
    return []


async def _open(scheduler: Any, address: str, *arguments: Any) -> RpcConnection:
    try:
        return await RpcConnection.open(
            address, scheduler.connection_args, _WORKER_SERVICE, *arguments, worker=True
        )
    except Forbidden:
        raise NoRoom(
            f"the worker {address} is set to run no client's code\n"
            "Ask its owner to take `run` out of distributed.worker.blocked-handlers."
        ) from None
