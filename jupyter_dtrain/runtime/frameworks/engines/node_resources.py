"""Decides which Ray or Dask processes one node runs, and shares its cores and GPUs among them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ...protocol.output_paths import OUTPUT_VARIABLE
from ...system.files import write_atomically
from ...system.gpus import VISIBLE_VARIABLE, Gpus, named_in
from ..env import Peer
from .engine_process import DASK_SECRET_VARIABLE, ONE_THREAD, DaskProcess, EngineProcess, RayNode


@dataclass(frozen=True)
class EngineNode:
    number: int
    address: str
    head: Peer
    cores: int
    workers: int | None  # from --procs
    folder: Path
    secret: str  # the same on all of the job's nodes
    env: Mapping[str, str]
    identity: str = ""  # Dask's TLS key and certificate; an export has none


@dataclass(frozen=True)
class ProcessResources:
    label: str  # for error messages
    process: EngineProcess
    env: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class NodeResources:
    processes: list[ProcessResources]
    env: dict[str, str]  # for all of the processes, and for the driver


def ray_resources(node: EngineNode) -> NodeResources:
    """Returns one Ray node, which offers all of the cores and GPUs."""
    process = RayNode(
        str(node.folder),
        node.address,
        node.head.address,
        node.head.port,
        is_head=node.number == 0,
        cpus=node.workers or node.cores,
        gpus=len(_gpus(node.env)) if VISIBLE_VARIABLE in node.env else None,
        prints_tasks=True,
    )
    defaults = {
        "RAY_CHDIR_TO_TRIAL_DIR": "0",  # so that relative paths mean the same in Train's and Tune's workers
        "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",  # Train's patch prints every line twice
        "RAY_preload_python_modules": f"{__package__}.ray_worker",
        "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # the handler prints a stack dump on a cancel
    }
    env = {name: node.env.get(name, value) for name, value in defaults.items()}
    return NodeResources([ProcessResources("Ray node", process)], {**env, **process.environment(node.secret)})


def dask_resources(node: EngineNode) -> NodeResources:
    """Returns the node's Dask workers, with the scheduler on node 0, and writes their TLS identity."""
    identity = node.folder / "identity.pem"
    if node.identity:
        write_atomically(identity, node.identity)
    secret = {} if node.identity else {DASK_SECRET_VARIABLE: node.secret}
    addresses = (node.address, node.head.address, node.head.port)
    scheduler = DaskProcess(
        str(node.folder / "scheduler"), *addresses, is_scheduler=True, identity=str(identity)
    )
    processes = [ProcessResources("Dask scheduler", scheduler, secret)] if node.number == 0 else []
    gpus = _gpus(node.env)
    count = node.workers or len(gpus) or _default_dask_workers(node.cores)
    threads = {name: node.env.get(name, value) for name, value in ONE_THREAD.items()}
    for number in range(count):
        own_gpus = gpus[number % len(gpus) :: count] if gpus else []
        worker = DaskProcess(
            str(node.folder / str(number)),
            *addresses,
            identity=str(identity),
            name=f"node-{node.number}-{number}",
            threads=max(1, len(range(number, node.cores, count))),
            resources={"GPU": len(own_gpus)} if gpus else {},
        )
        visible = {VISIBLE_VARIABLE: ",".join(own_gpus)} if gpus else {}
        processes.append(ProcessResources(f"Dask worker {number}", worker, {**threads, **visible, **secret}))
    host, _, port = scheduler.cluster_address.rpartition(":")
    as_on_oci = {"SCHEDULER_IP": host, "SCHEDULER_PORT": port, "OCI__SYNC_DIR": node.env[OUTPUT_VARIABLE]}
    return NodeResources(processes, {**scheduler.environment(), **as_on_oci})


def _gpus(env: Mapping[str, str]) -> list[str]:
    named = named_in(env)
    return [gpu.name for gpu in Gpus(env).visible()] if named is None else named


def _default_dask_workers(cores: int) -> int:
    """Returns the number of workers that `LocalCluster` would start."""
    if cores <= 4:
        return cores
    return next(count for count in range(math.ceil(math.sqrt(cores)), cores + 1) if cores % count == 0)
