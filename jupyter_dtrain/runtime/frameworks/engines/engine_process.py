"""Describes the processes of Ray and Dask clusters, and builds their commands and variables."""

from __future__ import annotations

import json
import socket
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import ClassVar

from ...system.network import host_and_port

PRIVATE_VARIABLE = "DTRAIN_PRIVATE_CLUSTER"  # set in the processes of a cluster that serves only one job
LOST_HEAD = 75  # the exit status of a process that ended only because the head had gone
DASK_SECRET_VARIABLE = "DTRAIN_DASK_SECRET"  # if set, a process derives its TLS identity from the value
# As under Dask's nanny: a worker's threads already fill its cores.
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
JOBS_API = ("JobHead", "NodeHead", "StateHead")  # the modules of Ray's dashboard that jobs and /nodes need

_TIMEOUT = 600  # seconds; Ray's default timeouts are too short on a busy machine
_IMPORT_ROOT = Path(__file__).absolute().parents[4]
# Nothing is imported from the working folder. Python 3.9 has no -P to say so.
_START = (
    "import sys; sys.path[:] = [*filter(None, sys.path), sys.argv[1]]; "
    "from {} import main; main(*sys.argv[2:])"
)


@dataclass(frozen=True)
class EngineProcess:
    """Describes one process of a cluster. All may start at once, since each waits for the head.

    The process runs until it is signalled, and exits by itself only if it has failed.
    """

    folder: str  # the process's own folder, which the caller must remove
    address: str  # where the other processes reach this process's machine
    head: str  # the address of Ray's head or Dask's scheduler
    port: int  # the head's port

    module: ClassVar[str]  # the module whose `main` runs the process

    @property
    def ready(self) -> Path:
        """Returns the file that appears once the process has joined the cluster."""
        return Path(self.folder, "ready")

    def command(self, python: str) -> list[str]:
        return [python, "-c", _START.format(self.module), str(_IMPORT_ROOT), json.dumps(asdict(self))]


@dataclass(frozen=True)
class RayNode(EngineProcess):
    """Describes a Ray node. With a dashboard, `folder` may have at most 35 characters, for its sockets."""

    is_head: bool = False
    cpus: int | None = None  # None, here and in the next two fields, lets Ray detect the amount
    gpus: int | None = None
    object_store_memory: int | None = None  # bytes, at least 80 million
    resources: dict[str, float] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    dashboard_port: int | None = None  # only for a head; None: no dashboard
    dashboard_modules: tuple[str, ...] = ()  # each module runs as a process; empty means all nine
    prints_tasks: bool = False  # the node prints its tasks' output, and sends none to the driver

    module = f"{__package__}.ray_process"

    @property
    def cluster_address(self) -> str:
        return host_and_port(self.head, self.port)

    def environment(self, token: str | None) -> dict[str, str]:
        """Returns the variables for the node, and for a driver on the same machine."""
        env = {
            "RAY_ADDRESS": self.cluster_address,
            "RAY_AUTH_MODE": "token" if token else "disabled",
            "RAY_DEDUP_LOGS": "0",
            "DASHBOARD_METRIC_PORT": "0",
            "SPT_NOENV": "1",  # a process title would overwrite the variables that the reaper looks for
            "RAY_USAGE_STATS_ENABLED": "0",
            # With 0, Ray stays on loopback. With 1, it finds its address by routing a socket to 8.8.8.8.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0" if self.address in ("127.0.0.1", "::1") else "1",
            "RAY_DASHBOARD_STARTUP_TIMEOUT_S": str(_TIMEOUT),
            "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT": str(_TIMEOUT),
            "RAY_agent_register_timeout_ms": str(_TIMEOUT * 1000),
            "RAY_raylet_start_wait_time_s": str(_TIMEOUT),
            "RAY_worker_register_timeout_seconds": str(_TIMEOUT),
        }
        return {**env, "RAY_AUTH_TOKEN": token} if token else env


@dataclass(frozen=True)
class DaskProcess(EngineProcess):
    """Describes a scheduler or a worker. A worker has no nanny, so it is never restarted."""

    is_scheduler: bool = False
    identity: str | None = None  # a PEM file with a key and certificate; None: plain TCP, open to anyone
    name: str | None = None
    threads: int = 1
    resources: dict[str, float] = field(default_factory=dict)

    module = f"{__package__}.dask_process"

    @property
    def protocol(self) -> str:
        return "tls" if self.identity else "tcp"

    @property
    def cluster_address(self) -> str:
        return f"{self.protocol}://{host_and_port(self.head, self.port)}"

    def environment(self) -> dict[str, str]:
        """Returns the variables for the process, and for a client on the same machine."""
        env = {"DASK_SCHEDULER_ADDRESS": self.cluster_address}
        if self.identity:
            files = [
                f"{role}__{part}" for role in ("SCHEDULER", "WORKER", "CLIENT") for part in ("CERT", "KEY")
            ]
            env.update(
                {f"DASK_DISTRIBUTED__COMM__TLS__{name}": self.identity for name in ("CA_FILE", *files)}
            )
            env["DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION"] = "True"
            env["DASK_DISTRIBUTED__COMM__DEFAULT_SCHEME"] = "tls"
        return env


def wait_for_port(host: str, port: int) -> None:
    while True:
        try:
            socket.create_connection((host, port), timeout=5).close()
        except OSError:
            time.sleep(0.05)
        else:
            return
