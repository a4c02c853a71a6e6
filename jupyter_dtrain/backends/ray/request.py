"""Works out what a job asks of a Ray cluster. It runs in the kernel, so uses neither Ray nor the network."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from ...errors import Refused
from ...runtime.protocol.launch import Node
from ...runtime.system.machine import usable_cores
from ...spec import Pool
from ...wording import counted
from ..base import NodeLayout, PlanInput, Request
from ..cluster import staging_problems
from ..host import visible_gpus

PREFIX = "dtrain-"
_MAX_PRIVATE_NODES = 16


def build(
    job_id: str,
    plan_input: PlanInput,
    start_timeout: float,
    *,
    off_head: bool = False,
    inherited: Iterable[str] = (),
    patience: float = 3,
) -> Request:
    """Returns the job's request. `inherited` names secrets that the nodes have in their environment already.

    `patience` is how many seconds the cluster may be too small for the job, as it is while nodes join.
    A later attempt has `start_timeout` instead: the job did fit, and a lost node may be replaced.
    """
    Refused.raise_for(staging_problems(plan_input.spec.staging))
    return {
        "submission_id": PREFIX + job_id,
        "nodes": [] if plan_input.launch.attached else needs_of(plan_input.pools),
        "off_head": off_head,
        "staging": plan_input.spec.staging,
        "_inherited": list(inherited),
        "_patience": start_timeout if plan_input.launch.attempt else patience,
    }


def notes_on_shape(plan_input: PlanInput) -> tuple[str, ...]:
    """Returns a note if the shape flags have no effect, on a cluster that was not made for the job."""
    if plan_input.launch.attached and needs_of(plan_input.pools) != [{}]:
        return ("The cell is a driver on the whole cluster, so its shape flags reserve nothing.",)
    return ()


def needs_of(pools: Sequence[Pool]) -> list[dict[str, Any]]:
    """Returns what each node asks for: any of CPU, memory, GPU and accelerator_type."""
    return [_needs(pool) for pool in pools for _ in range(pool.replicas)]


def _needs(pool: Pool) -> dict[str, Any]:
    gpus = pool.accelerator.gpus if pool.accelerator else 0
    needs = {
        "CPU": pool.cpus and pool.cpus.request,
        "memory": pool.memory and int(pool.memory.request),
        "GPU": gpus,
        "accelerator_type": gpus and pool.accelerator and pool.accelerator.type.replace("gpu", ""),
    }
    return {key: amount for key, amount in needs.items() if amount}


def with_cores(layout: NodeLayout, pools: Sequence[Pool]) -> NodeLayout:
    """Limits each node's threads to what --cpus gives, since machines are shared."""
    limits = [
        math.ceil(pool.cpus.limit) if pool.cpus else None for pool in pools for _ in range(pool.replicas)
    ]
    nodes: list[Node] = [replace(node, cores=cores) for node, cores in zip(layout.nodes, limits, strict=True)]
    return replace(layout, nodes=tuple(nodes))


def private_nodes(pools: Sequence[Pool]) -> list[dict[str, Any]]:
    """Returns each private cluster node's share of this machine's cores and GPUs."""
    nodes = needs_of(pools)
    if len(nodes) > _MAX_PRIVATE_NODES:
        raise Refused(
            f"A private cluster has at most {_MAX_PRIVATE_NODES} nodes. Name a real one with --address."
        )
    wanted = sum(node.get("GPU", 0) for node in nodes)
    if wanted > len(gpus := visible_gpus() if wanted else []):
        raise Refused(
            f"--accelerator: the job needs {counted(wanted, 'GPU')}, and this machine has {len(gpus)}.\n"
            "Name a cluster with --address, or try the job on the CPU with --backend local."
        )
    share, procs = usable_cores() // len(nodes), [pool.procs for pool in pools for _ in range(pool.replicas)]
    return [
        {
            "cpus": math.ceil(node.get("CPU") or max(1, share, count or 1)),
            "gpus": [gpus.pop(0) for _ in range(node.get("GPU", 0))],
        }
        for node, count in zip(nodes, procs, strict=True)
    ]
