"""Reserves a job's machines on a Ray cluster, as a placement group with one actor in each bundle."""

from __future__ import annotations

import os
import shutil
import socket
import subprocess
import time
from pathlib import Path
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ....wording import counted
from .. import node_ops
from ..controller import NodeLost, Unsatisfiable
from . import capacity

_HEAD = "node:__internal_head__"
_SECONDS_TO_AUTOSCALE = 30  # an autoscaler that can add nodes starts doing so within this time
_SECONDS_TO_ANSWER = 5  # how long `report` is retried while an actor is unavailable


def _actor_class() -> Any:
    """Returns the actor's class. A local class is pickled by value, so the machines need nothing of ours."""
    source = Path(node_ops.__file__).read_text(encoding="utf-8")

    class DTrainNode:
        def describe(self, has_gpus: bool, measures: bool) -> dict[str, Any]:
            os.environ.pop("OMP_NUM_THREADS", None)  # Ray sets it for one process, not several ranks
            if not has_gpus:
                os.environ["CUDA_VISIBLE_DEVICES"] = ""
            self._node_ops: dict[str, Any] = {"__name__": "node_ops"}
            exec(source, self._node_ops)
            address, node = ray.util.get_node_ip_address(), ray.get_runtime_context().get_node_id()
            name = f"{socket.gethostname()} ({address}, Ray node {node[:8]})"
            about = {"id": node, "address": address, "name": name, "variables": list(os.environ)}
            return {**about, "gpu_memory": self.gpu_memory() if measures else []}

        def gpu_memory(self) -> list[int]:
            """Returns the MiB of each of this actor's GPUs that the driver knows."""
            if not shutil.which("nvidia-smi"):
                return []
            query = ["nvidia-smi", "--query-gpu=index,uuid,memory.total", "--format=csv,noheader,nounits"]
            listed = subprocess.run(query, capture_output=True, text=True, timeout=60).stdout
            own = set(os.environ.get("CUDA_VISIBLE_DEVICES", "").split(","))
            rows = [line.split(", ") for line in listed.splitlines()]
            return [int(row[-1]) for row in rows if own & set(row[:2]) and row[-1].isdecimal()]

        def call(self, function: str, *arguments: Any) -> Any:
            return self._node_ops[function](*arguments)

    return ray.remote(DTrainNode)


class RayNodes:
    """A `NodeProvider` whose machines are Ray actors. Ray releases them when this process ends."""

    def __init__(self, request: dict[str, Any], is_retry: bool) -> None:
        ray.init(log_to_driver=False, logging_level="ERROR")
        self._request, self._is_retry = request, is_retry
        self._actors: list[Any] = []
        self._descriptions: list[Any] = []
        self._machines: list[dict[str, Any]] = []
        self._could_fit_at = time.monotonic()
        self._unfit: set[str] = set()  # nodes whose GPUs turned out to be the smaller model
        self._place()

    def reserve(self) -> str:
        if not self._actors:
            if not self._group.wait(1):
                return self._why_waiting()
            self._start_actors()
        if ray.wait(self._descriptions, num_returns=len(self._actors), timeout=0.5)[1]:
            return "starting its nodes"
        try:
            self._machines = ray.get(self._descriptions)
        except ray.exceptions.RayError as error:
            cause = " ".join(str(error).split())[-500:]
            raise Unsatisfiable(f"Ray could not start a worker for the job\n{cause}") from None
        if unfit := {
            machine["id"]
            for machine, needs in zip(self._machines, self._request["nodes"])
            if any(memory < capacity.least_gpu_memory(needs) for memory in machine["gpu_memory"])
        }:
            self._unfit |= unfit
            return self._place_again()
        for machine in self._machines:
            if missing := [name for name in self._request["_inherited"] if name not in machine["variables"]]:
                raise Unsatisfiable(
                    f"{machine['name']} has no variable {', '.join(missing)}\nCheck --secret."
                )
        return ""

    def host(self, node: int) -> str:
        return str(self._machines[node]["address"])

    def call(self, node: int, function: str, *arguments: Any) -> Any:
        name, limit = self._machines[node]["name"], time.monotonic() + _SECONDS_TO_ANSWER
        while True:
            try:
                return ray.get(self._actors[node].call.remote(function, *arguments))
            except ray.exceptions.RayTaskError as error:
                raise error.cause from None
            except ray.exceptions.RayError as error:
                is_unavailable = isinstance(error, ray.exceptions.ActorUnavailableError)
                if not (is_unavailable and function == "report" and time.monotonic() < limit):
                    raise NodeLost(f"went down with its Ray worker on {name}\n{error}") from None
                time.sleep(0.5)

    def _place(self) -> None:
        self._bundles, options = self._suitable_bundles(), {}
        heads = [node for node in ray.nodes() if node["Alive"] and _HEAD in node["Resources"]]
        spared = {
            node["NodeID"] for node in heads if self._request["off_head"] and node["Resources"].get("CPU")
        }
        avoided = [
            spared | self._unfit if capacity.least_gpu_memory(needs) else spared
            for needs in self._request["nodes"]
        ]
        if any(avoided):
            options["bundle_label_selector"] = [
                {"ray.io/node-id": f"!in({','.join(sorted(ids))})"} if ids else {} for ids in avoided
            ]
        name = f"{self._request['submission_id']}-{os.urandom(2).hex()}"  # a removed group may linger
        self._group = placement_group(self._bundles, "SPREAD", name, **options)

    def _place_again(self) -> str:
        remove_placement_group(self._group)  # this also ends the group's actors
        self._actors, self._descriptions, self._could_fit_at = [], [], time.monotonic()
        self._place()
        return "choosing its nodes"

    def _suitable_bundles(self) -> list[capacity.Resources]:
        available = self._available()
        return [capacity.bundle_for(needs, available) for needs in self._request["nodes"]]

    def _start_actors(self) -> None:
        actor_class = _actor_class()
        for number, bundle in enumerate(self._bundles):
            place = PlacementGroupSchedulingStrategy(self._group, number)
            share = {"num_cpus": bundle["CPU"], "num_gpus": bundle.get("GPU", 0)}
            measures = bool(capacity.least_gpu_memory(self._request["nodes"][number]))
            self._actors.append(actor_class.options(**share, scheduling_strategy=place).remote())
            self._descriptions.append(self._actors[-1].describe.remote("GPU" in bundle, measures))

    def _available(self) -> list[capacity.Resources]:
        machines = [
            capacity.without_model(node["Resources"]) if node["NodeID"] in self._unfit else node["Resources"]
            for node in ray.nodes()
            if node["Alive"]
        ]
        return [each for each in machines if not (self._request["off_head"] and _HEAD in each)]

    def _why_waiting(self) -> str:
        if self._suitable_bundles() != self._bundles:  # a new node has another name for its GPUs
            return self._place_again()
        machines, wanted, now = self._available(), capacity.describe(self._bundles), time.monotonic()
        if capacity.fits(self._bundles, machines):
            self._could_fit_at = now
            return f"waiting for {wanted} to be free"
        grows = capacity.may_grow(ray._private.worker.global_worker.gcs_client, self._group.id.hex())
        if grows:
            self._could_fit_at = now
        elif now - self._could_fit_at > max(
            self._request["_patience"], _SECONDS_TO_AUTOSCALE * (grows is None)
        ):
            raise Unsatisfiable(self._refusal(wanted, machines))
        return f"waiting for the cluster to grow to {wanted}"

    def _refusal(self, wanted: str, machines: list[capacity.Resources]) -> str:
        available = capacity.describe(machines, {key for bundle in self._bundles for key in bundle})
        sizes = f"it needs {wanted}, and the cluster has {available}"
        if self._unfit:
            sizes += f". The GPUs of {counted(len(self._unfit), 'node')} have less memory than was asked for"
        if self._is_retry:
            return (
                f"the cluster did not replace what it lost within {self._request['_patience']:g} s: {sizes}\n"
                "Wait longer with --start-timeout, or add nodes to the cluster."
            )
        return (
            f"the cluster can never run this job: {sizes}\n"
            "Ask for less with --nodes, --cpus, --memory or --accelerator, or add nodes to the cluster."
        )
