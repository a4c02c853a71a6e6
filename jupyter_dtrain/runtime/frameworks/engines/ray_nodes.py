"""The command and the variables of a Ray node. `ray_process` is what the command runs."""

from __future__ import annotations

from dataclasses import dataclass, field

from ...system.network import host_and_port
from .engine_process import EngineProcess

JOBS_API = ("JobHead", "NodeHead", "StateHead")  # the dashboard's modules that jobs and /nodes need
_PATIENCE = 600  # seconds; Ray's own waits run out on a busy machine


@dataclass(frozen=True)
class RayNode(EngineProcess):
    """The system chooses every port but the two given. With a dashboard, `folder` may have 35 characters."""

    is_head: bool = False
    cpus: int | None = None  # None, here and below: as Ray finds
    gpus: int | None = None
    object_store_memory: int | None = None  # bytes, at least 80 million
    resources: dict[str, float] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    dashboard_port: int | None = None  # of a head, at its address; None: no dashboard
    dashboard_modules: tuple[str, ...] = ()  # each is a process; none named: all nine
    serves_logs: bool = False  # to the dashboard, as a head with one always does
    prints_tasks: bool = False  # what its tasks print is its own output, and isn't sent to the driver

    module = f"{__package__}.ray_process"

    @property
    def cluster_address(self) -> str:
        return host_and_port(self.head, self.port)

    def environment(self, token: str | None) -> dict[str, str]:
        """To be added to the variables of the node, and of a driver beside it."""
        env = {
            "RAY_ADDRESS": self.cluster_address,
            "RAY_AUTH_MODE": "token" if token else "disabled",
            "RAY_DEDUP_LOGS": "0",
            "DASHBOARD_METRIC_PORT": "0",
            "SPT_NOENV": "1",  # a worker's title would overwrite its variables, by which a reaper knows it
            "RAY_USAGE_STATS_ENABLED": "0",
            # Off, Ray stays on loopback. On, it finds its address by routing a socket towards 8.8.8.8.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0" if self.address in ("127.0.0.1", "::1") else "1",
            "RAY_DASHBOARD_STARTUP_TIMEOUT_S": str(_PATIENCE),
            "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT": str(_PATIENCE),
            "RAY_agent_register_timeout_ms": str(_PATIENCE * 1000),
            "RAY_raylet_start_wait_time_s": str(_PATIENCE),
            "RAY_worker_register_timeout_seconds": str(_PATIENCE),
        }
        return {**env, "RAY_AUTH_TOKEN": token} if token else env
