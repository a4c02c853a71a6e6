"""Builds the command and the variables of a Ray node. The command runs `ray_process`."""

from __future__ import annotations

from dataclasses import dataclass, field

from ...system.network import host_and_port
from .engine_process import EngineProcess

JOBS_API = ("JobHead", "NodeHead", "StateHead")  # the dashboard's modules that jobs and /nodes need
_TIMEOUT = 600  # seconds; Ray's default timeouts are too short on a busy machine


@dataclass(frozen=True)
class RayNode(EngineProcess):
    """Describes a Ray node. With a dashboard, `folder` may have at most 35 characters, for its sockets."""

    is_head: bool = False
    cpus: int | None = None  # None, here and below: Ray detects it
    gpus: int | None = None
    object_store_memory: int | None = None  # bytes, at least 80 million
    resources: dict[str, float] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    dashboard_port: int | None = None  # only for a head; None: no dashboard
    dashboard_modules: tuple[str, ...] = ()  # each is a process; empty means all nine
    serves_logs: bool = False  # to the dashboard; a head that has one always does
    prints_tasks: bool = False  # it prints its tasks' output itself, and sends none to the driver

    module = f"{__package__}.ray_process"

    @property
    def cluster_address(self) -> str:
        return host_and_port(self.head, self.port)

    def environment(self, token: str | None) -> dict[str, str]:
        """Returns the variables that the node needs, as does a driver on the same machine."""
        env = {
            "RAY_ADDRESS": self.cluster_address,
            "RAY_AUTH_MODE": "token" if token else "disabled",
            "RAY_DEDUP_LOGS": "0",
            "DASHBOARD_METRIC_PORT": "0",
            "SPT_NOENV": "1",  # a process title would overwrite the variables that the reaper looks for
            "RAY_USAGE_STATS_ENABLED": "0",
            # Off, Ray stays on loopback. On, it finds its address by routing a socket towards 8.8.8.8.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0" if self.address in ("127.0.0.1", "::1") else "1",
            "RAY_DASHBOARD_STARTUP_TIMEOUT_S": str(_TIMEOUT),
            "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT": str(_TIMEOUT),
            "RAY_agent_register_timeout_ms": str(_TIMEOUT * 1000),
            "RAY_raylet_start_wait_time_s": str(_TIMEOUT),
            "RAY_worker_register_timeout_seconds": str(_TIMEOUT),
        }
        return {**env, "RAY_AUTH_TOKEN": token} if token else env
