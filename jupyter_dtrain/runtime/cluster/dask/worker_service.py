"""Runs `node_ops` in a Dask worker for the scheduler, with that worker's settings. Sent as text.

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

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TF_NUM_INTRAOP_THREADS")
_LISTED = re.compile(r"GPU (\d+): (.*) \(UUID: (\S+)\)((?:\n +MIG .*)*)")


class WorkerService:
    def __init__(self, worker: Any, procs: int = 1, gpus: Sequence[str] = (), attached: bool = False) -> None:
        self._worker, self._procs, self._gpus, self._attached = worker, procs, gpus, attached
        self._folders: set[str] = set()

    def gpus(self) -> list[tuple[str, str]]:
        """Returns the UUID and model of each GPU that the worker may use, in its order of preference."""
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
        self._folders.add(name)
        if function == "start":
            env, *rest = arguments
            own = self._driver_variables() if self._attached else self._rank_variables()
            arguments = ({**own, **env}, *rest)
        return getattr(node_ops, function)(name, *arguments)

    def close(self) -> None:
        for name in self._folders:
            node_ops.clear(name)

    def _rank_variables(self) -> dict[str, str]:
        """Returns the ranks' GPUs and thread counts. A nanny sets one thread, which suits only tasks."""
        threads = str(max(1, self._worker.state.nthreads // self._procs))
        return {**dict.fromkeys(_THREAD_VARIABLES, threads), "CUDA_VISIBLE_DEVICES": ",".join(self._gpus)}

    def _driver_variables(self) -> dict[str, str]:
        """Returns this worker's connection settings, so that the user's key never leaves their machine."""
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
