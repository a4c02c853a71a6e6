"""Builds the command and the variables of a Dask scheduler or worker. The command runs `dask_process`."""

from __future__ import annotations

from dataclasses import dataclass, field

from ...system.network import host_and_port
from .engine_process import EngineProcess

SECRET_VARIABLE = "DTRAIN_DASK_SECRET"  # if set, the process derives its identity file from this
# As under Dask's nanny: a worker's threads already fill its cores.
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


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
        """Returns the variables that the process needs, as does a client on the same machine."""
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
