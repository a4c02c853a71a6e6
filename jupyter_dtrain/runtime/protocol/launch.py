"""Defines `launch.json`, which tells every agent the job's nodes, framework and limits. It has no secret."""

from __future__ import annotations

import json
import os
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

TOKEN_VARIABLE = "DTRAIN_TOKEN"
IDENTITY_VARIABLE = "DTRAIN_DASK_IDENTITY"  # the TLS key and certificate of the job's own Dask cluster
JOB_VARIABLE = "DTRAIN_JOB_ID"
RETRIES_VARIABLE = "DTRAIN_JOB_RETRIES"
SECRETS_VARIABLE = "DTRAIN_SECRETS"  # the names of the job's secrets, separated by spaces
NODES_VARIABLE = "DTRAIN_NODES"  # for torch ranks: each node's PROCS:GPUS, separated by spaces
JAX_DEVICES_VARIABLE = "DTRAIN_JAX_DEVICES"  # which of the node's devices belong to a rank
DISTRIBUTED_VARIABLE = "DTRAIN_DISTRIBUTED"  # set in the ranks of a job that starts distributed
ENGINES = ("ray", "dask")  # frameworks with a cluster of their own, whose driver is the job's one rank
STOP_FILE = "stop"  # in the output folder; its presence stops the job, as SIGTERM to an agent does
KILL_FILE = "kill"  # in the output folder; on Ray and Dask, its presence kills the agents
STACK_REQUESTS = "stack-requests"  # in the output folder; each new file in it requests the ranks' stacks
TIMEOUT_REQUEST = "timeout"  # the stack request that agents make by themselves at a timeout
CHECKPOINTS = "checkpoints"  # in a bundle: what every node finds in `checkpoint_dir()`
# In the follower's `out`. The first says that the checkpoint can't be fetched, and a cancel renames it.
UNFETCHED, ABANDONED = "unfetched", "abandoned"
FINISHED = "finished\n"  # starts a rank's crash dump once its code has ended and its results are saved
ROOT = "work/job/files"  # in a node's folder: the job's copy of the bundle's files
SHIPPED_PACKAGES = "packages"  # in a bundle: wheels and source folders that no index has
# Fields left out while empty, since a retry of an older job runs that release's agent, which lacks them.
_OMITTED_IF_EMPTY = {
    *("elsewhere", "forks_ranks", "gpus", "accelerators", "main_framework"),
    *("is_output", "unmasked_names", "optional_names", "distributed"),
}
_STORED_KEYS = {"attached": "hosted", "rendezvous": "roll_call"}  # fields that have another name in the file


@dataclass(frozen=True)
class Node:
    role: str = "primary"
    procs: int = 1  # the number of ranks; under an engine, only node 0 has a rank
    cores: int | None = None  # None means all of the machine's cores
    env: dict[str, str] = field(default_factory=dict)
    workers: int | None = None  # an engine's worker processes; None: as many as suit the node
    gpus: int = 0  # the number of GPUs requested, which must all work


@dataclass(frozen=True)
class Limits:
    """Holds a job's time limits and intervals, in seconds."""

    stop_grace: float = 10  # between SIGTERM and SIGKILL
    heartbeat: float = 60  # how long a peer may be silent before it counts as lost
    rendezvous: float = 1800  # how long all nodes have to connect and be ready
    stall: float = 300  # how long a job may make no progress before the ranks' stacks are shown
    usage: float = 10  # between two readings of a node's load


@dataclass(frozen=True)
class Packages:
    pins: dict[str, str] = field(default_factory=dict)  # the kernel's versions, by distribution
    install_pins: bool = True  # if false, the pins are only compared with the node's versions
    asked: tuple[str, ...] = ()  # lines of a requirements file, which are never relaxed
    keep: tuple[str, ...] = ()  # packages that the node itself depends on, which stay unchanged
    accelerators: tuple[str, ...] = ()  # accelerator models, which decide the builds if no GPU is visible
    main_framework: str = ""  # which of torch, jax and tensorflow computes on the accelerators


@dataclass(frozen=True)
class Source:
    """Describes where some of a job's data comes from, and how it gets to a node."""

    origin: str  # a path on the node, or a URI
    copied: bool = False  # if false, the source is linked, so it must be a path
    cached: bool = False  # the machine outlives the job, so it keeps what it downloads
    is_output: bool = False  # a mount that the job only writes into, and so need not exist yet

    @classmethod
    def here(cls, origin: str) -> Source:
        """Returns a source for a job on this machine. A path is used in place, and a URI is cached."""
        return cls(origin, copied=True, cached=True) if "://" in origin else cls(os.path.abspath(origin))

    def __str__(self) -> str:
        return self.origin

    @property
    def driver(self) -> str | None:
        """Returns the package that reads this source, or None if it is not in an object store."""
        if "://" not in self.origin:
            return None
        from ...storage import scheme_of

        return scheme_of(self.origin).driver

    @property
    def lacks_driver(self) -> bool:
        if not self.driver:
            return False
        from ...storage import is_installed

        return not is_installed(self.driver)


@dataclass(frozen=True)
class Launch:
    job_id: str
    framework: str
    nodes: tuple[Node, ...]
    spawns_ranks: bool = False  # the code starts its own processes, so each node starts only one
    forks_ranks: bool = False  # the code may fork its ranks, which is unsafe once CUDA has started
    hide_rank_variables: bool = False  # torch's libraries would take RANK as an order to form a group
    attached: bool = False  # the backend is the engine's cluster, so the job's one node only runs the driver
    env: dict[str, str] = field(default_factory=dict)
    output_folders: dict[str, str] = field(default_factory=dict)  # variables that name a folder of the output
    secret_names: tuple[str, ...] = ()
    setup: tuple[str, ...] = ()
    packages: Packages = field(default_factory=Packages)
    data: dict[str, Source] = field(default_factory=dict)  # by path in the job
    elsewhere: tuple[str, ...] = ()  # paths outside the job's folder whose new files are kept too
    timeout: float | None = None
    limits: Limits = Limits()
    attempt: int = 0
    retries: int = 0
    unmasked_names: tuple[str, ...] = ()  # those `secret_names` not known to be secret; never stored
    optional_names: tuple[str, ...] = ()  # those `secret_names` that an exported job can run without
    distributed: bool = False  # the code is written for one process, and the ranks share its batches

    @property
    def masked_names(self) -> tuple[str, ...]:
        return tuple(name for name in self.secret_names if name not in self.unmasked_names)

    @property
    def world_size(self) -> int:
        return sum(node.procs for node in self.nodes)

    @property
    def forms_cluster(self) -> bool:
        """Tells whether the nodes form a Ray or Dask cluster among themselves."""
        return self.framework in ENGINES and not self.attached

    def ranks_of(self, node: int) -> range:
        first = sum(earlier.procs for earlier in self.nodes[:node])
        return range(first, first + self.nodes[node].procs)

    def serves(self, node: int) -> bool:
        """Tells whether the node only serves other nodes' ranks, and so runs until it is told to stop."""
        has_servers = any(other.role == "parameter-server" for other in self.nodes)
        own = self.nodes[node]
        return not own.procs or (has_servers and own.role in ("parameter-server", "worker"))

    def to_json(self) -> str:
        def stored(fields: list[tuple[str, Any]]) -> dict[str, Any]:
            kept = ((name, value) for name, value in fields if value or name not in _OMITTED_IF_EMPTY)
            return {_STORED_KEYS.get(name, name): value for name, value in kept}

        return json.dumps(asdict(self, dict_factory=stored), indent=2) + "\n"

    @classmethod
    def read(cls, path: Path) -> Launch:
        saved = json.loads(path.read_text(encoding="utf-8"))
        saved["nodes"] = tuple(Node(**node) for node in saved["nodes"])
        saved["data"] = {path: Source(**each) for path, each in saved["data"].items()}
        saved["limits"].pop("checkpoint", None)  # only earlier releases wrote this limit
        saved["limits"] = Limits(**_with_field_names(saved["limits"]))
        saved["packages"] = Packages(**with_tuples(saved["packages"]))
        return cls(**with_tuples(_with_field_names(saved)))


def _with_field_names(saved: dict[str, Any]) -> dict[str, Any]:
    names = {key: name for name, key in _STORED_KEYS.items()}
    return {names.get(key, key): value for key, value in saved.items()}


def with_tuples(saved: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in saved.items()}


def canonical(distribution: str) -> str:
    return re.sub(r"[-_.]+", "-", distribution).lower()
