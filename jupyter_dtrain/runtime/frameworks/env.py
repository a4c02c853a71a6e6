"""Builds the environment variables by which each framework's ranks find each other."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass

from ..protocol.launch import DISTRIBUTED_VARIABLE, ENGINES, JAX_DEVICES_VARIABLE, NODES_VARIABLE, Launch
from ..protocol.rank_channel import NO_NCCL_VARIABLE
from ..system.network import host_and_port

_TENSORFLOW_TASKS = {
    "primary": "chief",
    "worker": "worker",
    "parameter-server": "ps",
    "evaluator": "evaluator",
}


@dataclass(frozen=True)
class Peer:
    address: str
    port: int  # reserved on that node for the framework

    def __str__(self) -> str:
        return host_and_port(self.address, self.port)


@dataclass(frozen=True)
class RankInfo:
    """Describes one rank's position in the job."""

    launch: Launch
    peers: Sequence[Peer]
    node: int
    local_rank: int

    @property
    def rank(self) -> int:
        return self.launch.ranks_of(self.node)[self.local_rank]

    @property
    def local_size(self) -> int:
        return self.launch.nodes[self.node].procs


def rank_variables(info: RankInfo) -> dict[str, str]:
    values = {
        "DTRAIN_FRAMEWORK": info.launch.framework,
        "DTRAIN_RANK": info.rank,
        "DTRAIN_LOCAL_RANK": info.local_rank,
        "DTRAIN_WORLD_SIZE": info.launch.world_size,
        "DTRAIN_ROLE": info.launch.nodes[info.node].role,
        **_VARIABLES[info.launch.framework](info),
    }
    if info.launch.distributed:
        values[DISTRIBUTED_VARIABLE] = 1
    mixes_devices = info.launch.distributed and len({bool(node.gpus) for node in info.launch.nodes}) > 1
    if mixes_devices or any(node.procs > node.gpus > 0 for node in info.launch.nodes):
        values[NO_NCCL_VARIABLE] = 1
    return {name: str(value) for name, value in values.items()}


def _none(info: RankInfo) -> dict[str, object]:
    if info.launch.hide_rank_variables:
        return {}
    return {"RANK": info.rank, "LOCAL_RANK": info.local_rank, "WORLD_SIZE": info.launch.world_size}


def _torch(info: RankInfo) -> dict[str, object]:
    launch = info.launch
    of_node = {
        "MASTER_ADDR": info.peers[0].address,
        "MASTER_PORT": info.peers[0].port,
        "NODE_RANK": info.node,
        "NNODES": len(launch.nodes),
        "GROUP_RANK": info.node,
        "GROUP_WORLD_SIZE": len(launch.nodes),
    }
    if launch.spawns_ranks:  # launchers take LOCAL_RANK as a sign that they have already run
        method = "fork" if launch.forks_ranks else "spawn"
        return {**of_node, "RANK": info.rank, "WORLD_SIZE": launch.world_size, "DTRAIN_SPAWNS_RANKS": method}
    return {
        **of_node,
        **_none(info),
        "LOCAL_WORLD_SIZE": info.local_size,
        NODES_VARIABLE: " ".join(f"{node.procs}:{node.gpus}" for node in launch.nodes if node.procs),
        "ROLE_NAME": "default",
        "ROLE_RANK": info.rank,
        "ROLE_WORLD_SIZE": launch.world_size,
        "TORCHELASTIC_RUN_ID": launch.job_id,
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
        "TORCHELASTIC_USE_AGENT_STORE": False,
    }


def _tensorflow(info: RankInfo) -> dict[str, object]:
    tasks = [_TENSORFLOW_TASKS[node.role] for node in info.launch.nodes]
    cluster: dict[str, list[str]] = {}
    for task, peer in zip(tasks, info.peers):
        if task != "evaluator":  # an evaluator runs no server, so a coordinator would wait for ever
            cluster.setdefault(task, []).append(str(peer))
    own = {"type": tasks[info.node], "index": tasks[: info.node].count(tasks[info.node])}
    return {"TF_CONFIG": json.dumps({"cluster": cluster, "task": own})}


def _jax(info: RankInfo) -> dict[str, object]:
    gpus = info.launch.nodes[info.node].gpus or info.local_size
    each = max(1, gpus // info.local_size)
    first = info.local_rank * each % gpus
    return {
        "JAX_COORDINATOR_ADDRESS": info.peers[0],
        "LOCAL_WORLD_SIZE": info.local_size,
        JAX_DEVICES_VARIABLE: ",".join(map(str, range(first, first + each))),
        **_none(info),
    }


def _driver(info: RankInfo) -> dict[str, object]:
    return {"DTRAIN_ATTACHED": int(info.launch.attached)}


_VARIABLES = {
    "none": _none,
    "torch": _torch,
    "tensorflow": _tensorflow,
    "jax": _jax,
    "mpi": _torch,  # MPI code often uses torch.distributed too; the launcher adds MPI's variables
    **dict.fromkeys(ENGINES, _driver),
}
