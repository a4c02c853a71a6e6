"""What one node of a job brings to the engine's cluster: its processes, with their cores and GPUs."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ...protocol.output_paths import OUTPUT_VARIABLE
from ...system.gpus import VISIBLE_VARIABLE, Gpus, named_in
from ..env import Peer
from .dask_nodes import ONE_THREAD, DaskProcess, write_identity
from .engine_process import EngineProcess
from .ray_nodes import RayNode


@dataclass(frozen=True)
class EngineNode:
    node: int
    address: str
    head: Peer
    cores: int
    workers: int | None  # as --procs asked
    folder: Path
    secret: str  # that the job's nodes share
    env: Mapping[str, str]


@dataclass(frozen=True)
class ProcessResources:
    name: str
    member: EngineProcess
    env: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class NodeResources:
    parts: list[ProcessResources]
    env: dict[str, str]  # for the parts and the driver


def ray_share(site: EngineNode) -> NodeResources:
    node = RayNode(
        str(site.folder),
        site.address,
        site.head.address,
        site.head.port,
        is_head=site.node == 0,
        cpus=site.workers or site.cores,
        gpus=len(_gpus(site.env)) if VISIBLE_VARIABLE in site.env else None,
        prints_tasks=True,
    )
    defaults = {
        "RAY_CHDIR_TO_TRIAL_DIR": "0",  # so that relative paths mean the same in Train's and Tune's workers
        "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",  # it prints every line twice
        "RAY_preload_python_modules": f"{__package__}.ray_worker",
        "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # it answers a cancel with a stack dump
    }
    env = {name: site.env.get(name, value) for name, value in defaults.items()}
    return NodeResources([ProcessResources("Ray node", node)], {**env, **node.environment(site.secret)})


def dask_share(site: EngineNode) -> NodeResources:
    identity = write_identity(site.folder / "identity.pem", site.secret)
    where = (site.address, site.head.address, site.head.port)
    scheduler = DaskProcess(str(site.folder / "scheduler"), *where, is_scheduler=True, identity=identity)
    parts = [ProcessResources("Dask scheduler", scheduler)] if site.node == 0 else []
    gpus = _gpus(site.env)
    count = site.workers or len(gpus) or _dask_processes(site.cores)
    threads = {name: site.env.get(name, value) for name, value in ONE_THREAD.items()}
    for number in range(count):
        own_gpus = gpus[number % len(gpus) :: count] if gpus else []
        worker = DaskProcess(
            str(site.folder / str(number)),
            *where,
            identity=identity,
            name=f"node-{site.node}-{number}",
            threads=max(1, len(range(number, site.cores, count))),
            resources={"GPU": len(own_gpus)} if gpus else {},
        )
        visible = {VISIBLE_VARIABLE: ",".join(own_gpus)} if gpus else {}
        parts.append(ProcessResources(f"Dask worker {number}", worker, {**threads, **visible}))
    host, _, port = scheduler.cluster_address.rpartition(":")
    as_on_oci = {"SCHEDULER_IP": host, "SCHEDULER_PORT": port, "OCI__SYNC_DIR": site.env[OUTPUT_VARIABLE]}
    return NodeResources(parts, {**scheduler.environment(), **as_on_oci})


def _gpus(env: Mapping[str, str]) -> list[str]:
    named = named_in(env)
    return [gpu.name for gpu in Gpus(env).visible()] if named is None else named


def _dask_processes(cores: int) -> int:
    """As many as `LocalCluster` would start."""
    if cores <= 4:
        return cores
    return next(count for count in range(math.ceil(math.sqrt(cores)), cores + 1) if cores % count == 0)
