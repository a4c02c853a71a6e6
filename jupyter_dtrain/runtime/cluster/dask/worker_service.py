"""The far end of the scheduler's line to a worker: `station`, with what that worker adds. Travels as text.

Nothing here is a task, so Dask never runs it again elsewhere, and it takes none of the worker's threads.
"""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from typing import Any

from .. import node_ops

PRIVATE_VARIABLE = "DTRAIN_DASK_PRIVATE"  # set in the processes of a cluster that serves only one job
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TF_NUM_INTRAOP_THREADS")
_LISTED = re.compile(r"GPU (\d+): (.*) \(UUID: (\S+)\)((?:\n +MIG .*)*)")


class WorkerService:
    def __init__(self, worker: Any, procs: int = 1, gpus: Sequence[str] = (), hosted: bool = False) -> None:
        self._worker, self._procs, self._gpus, self._hosted = worker, procs, gpus, hosted
        self._stations: set[str] = set()

    def gpus(self) -> list[tuple[str, str]]:
        """The UUID and model of each that the worker may use, in its own order of preference."""
        if not shutil.which("nvidia-smi"):
            return []
        listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=20).stdout
        present = [  # a GPU that is divided counts as its MIG slices
            (index, whole, uuid, model)
            for index, model, whole, slices in _LISTED.findall(listed)
            for uuid in re.findall(r"UUID: (\S+)\)", slices) or [whole]
        ]
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(uuid for _, _, uuid, _ in present))
        return [
            (uuid, model)
            for name in filter(None, map(str.strip, visible.split(",")))
            for index, whole, uuid, model in present
            if name == index or uuid.startswith(name) or whole.startswith(name)
        ]

    def call(self, function: str, name: str, *arguments: Any) -> Any:
        self._stations.add(name)
        if function == "start":
            node, host, leader, env, *rest = arguments
            own = self._for_driver() if self._hosted else self._for_ranks()
            arguments = (node, host, leader, {**own, **env}, *rest)
        return getattr(node_ops, function)(name, *arguments)

    def hang_up(self) -> None:
        for name in self._stations:
            node_ops.clear(name)

    def _for_ranks(self) -> dict[str, str]:
        """A nanny limits its worker's libraries to one thread each, which suits only tasks."""
        threads = str(max(1, self._worker.state.nthreads // self._procs))
        return {**dict.fromkeys(_THREAD_VARIABLES, threads), "CUDA_VISIBLE_DEVICES": ",".join(self._gpus)}

    def _for_driver(self) -> dict[str, str]:
        """It connects as this worker does, so the user's own key never leaves their machine."""
        address = self._worker.scheduler.address
        host, _, port = address.removeprefix("tcp://").rpartition(":")
        tls = self._worker.security.get_tls_config_for_role("worker")
        names = {"ca_file": "CA_FILE", "cert": "CLIENT__CERT", "key": "CLIENT__KEY"}
        return {
            "DASK_SCHEDULER_ADDRESS": address,
            "SCHEDULER_IP": host,
            "SCHEDULER_PORT": port,
            **{
                f"DASK_DISTRIBUTED__COMM__TLS__{name}": value if "\n" in value else os.path.abspath(value)
                for key, name in names.items()
                if (value := str(tls[key] or ""))
            },
        }
