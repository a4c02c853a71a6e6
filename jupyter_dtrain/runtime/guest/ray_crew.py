"""A job's machines on a Ray cluster: a placement group, with one actor in each bundle."""

from __future__ import annotations

import os
import socket
import threading
import time
from pathlib import Path
from typing import Any

import ray
from ray.util.placement_group import placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from . import ray_room, station
from .ray_asks import Asks
from .steward import Lost, Unsatisfiable

_HEAD = "node:__internal_head__"
_AUTOSCALERS_ROUNDS = 30  # seconds in which one that can add nodes will have begun to
_SECONDS_OF_DOUBT = 5  # for a machine that doesn't answer


def _attendant() -> Any:
    """A local class travels by value, so the machines need nothing of ours."""
    source = Path(station.__file__).read_text(encoding="utf-8")

    class DTrainNode:
        def introduce(self, has_gpus: bool) -> dict[str, Any]:
            os.environ.pop("OMP_NUM_THREADS", None)  # Ray's is for one process, and the agent has several
            if not has_gpus:
                os.environ["CUDA_VISIBLE_DEVICES"] = ""
            self._station: dict[str, Any] = {"__name__": "station"}
            exec(source, self._station)
            address, node = ray.util.get_node_ip_address(), ray.get_runtime_context().get_node_id()
            name = f"{socket.gethostname()} ({address}, Ray node {node[:8]})"
            return {"address": address, "name": name, "variables": list(os.environ)}

        def call(self, function: str, *arguments: Any) -> Any:
            return self._station[function](*arguments)

    return ray.remote(DTrainNode)


class RayCrew:
    """Ray releases all of it when this process ends."""

    def __init__(self, order: dict[str, Any], stop: threading.Event, asks: Asks) -> None:
        ray.init(log_to_driver=False, logging_level="ERROR")
        self._order, self.told_to_stop, self.last_ask = order, stop.is_set, asks.latest
        self._actors: list[Any] = []
        self._introductions: list[Any] = []
        self._machines: list[dict[str, Any]] = []
        self._hopeful_at = time.monotonic()
        self._bundles = [ray_room.bundle_for(needs, self._offered()) for needs in order["nodes"]]
        heads = [node for node in ray.nodes() if node["Alive"] and _HEAD in node["Resources"]]
        options: dict[str, Any] = {}
        if order["off_head"] and heads and heads[0]["Resources"].get("CPU"):
            elsewhere = {"ray.io/node-id": f"!{heads[0]['NodeID']}"}
            options["bundle_label_selector"] = [elsewhere] * len(self._bundles)
        self._group = placement_group(self._bundles, "SPREAD", order["submission_id"], **options)

    def reserve(self) -> str:
        if not self._actors:
            if not self._group.wait(1):
                return self._why_waiting()
            self._start_actors()
        if ray.wait(self._introductions, num_returns=len(self._actors), timeout=0.5)[1]:
            return "starting its nodes"
        try:
            self._machines = ray.get(self._introductions)
        except ray.exceptions.RayError as error:
            cause = " ".join(str(error).split())[-500:]
            raise Unsatisfiable(f"Ray could not start a worker for the job\n{cause}") from None
        for machine in self._machines:
            if lacking := [name for name in self._order["_inherited"] if name not in machine["variables"]]:
                raise Unsatisfiable(
                    f"{machine['name']} has no variable {', '.join(lacking)}\nCheck --secret."
                )
        return ""

    def host(self, node: int) -> str:
        return str(self._machines[node]["address"])

    def call(self, node: int, function: str, *arguments: Any) -> Any:
        name, limit = self._machines[node]["name"], time.monotonic() + _SECONDS_OF_DOUBT
        while True:
            try:
                return ray.get(self._actors[node].call.remote(function, *arguments))
            except ray.exceptions.RayTaskError as error:
                raise error.cause from None
            except ray.exceptions.RayError as error:
                doubtful = isinstance(error, ray.exceptions.ActorUnavailableError)
                if not (doubtful and function == "report" and time.monotonic() < limit):
                    raise Lost(f"went down with its Ray worker on {name}\n{error}") from None
                time.sleep(0.5)

    def _start_actors(self) -> None:
        attendant = _attendant()
        for number, bundle in enumerate(self._bundles):
            place = PlacementGroupSchedulingStrategy(self._group, number)
            share = {"num_cpus": bundle["CPU"], "num_gpus": bundle.get("GPU", 0)}
            self._actors.append(attendant.options(**share, scheduling_strategy=place).remote())
            self._introductions.append(self._actors[-1].introduce.remote("GPU" in bundle))

    def _offered(self) -> list[ray_room.Resources]:
        machines = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        return [each for each in machines if not (self._order["off_head"] and _HEAD in each)]

    def _why_waiting(self) -> str:
        machines, wanted, now = self._offered(), ray_room.describe(self._bundles), time.monotonic()
        if ray_room.fits(self._bundles, machines):
            self._hopeful_at = now
            return f"waiting for {wanted} to be free"
        grows = ray_room.may_grow(ray._private.worker.global_worker.gcs_client, self._group.id.hex())
        if grows:
            self._hopeful_at = now
        elif now - self._hopeful_at > max(self._order["_patience"], _AUTOSCALERS_ROUNDS * (grows is None)):
            offered = ray_room.describe(machines, {key for bundle in self._bundles for key in bundle})
            raise Unsatisfiable(
                f"the cluster can never run this job: it needs {wanted}, and the cluster has {offered}\n"
                "Ask for less with --nodes, --cpus, --memory or --accelerator, or add nodes to the cluster."
            )
        return f"waiting for the cluster to grow to {wanted}"
