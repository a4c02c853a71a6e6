"""Defines what the processes of Ray and Dask clusters have in common."""

from __future__ import annotations

import json
import socket
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import ClassVar

PRIVATE_VARIABLE = "DTRAIN_PRIVATE_CLUSTER"  # set in the processes of a cluster that serves only one job
LOST_HEAD = 75  # the exit status of a process that ended only because the head had gone
_IMPORT_ROOT = Path(__file__).absolute().parents[4]
# Nothing is imported from the working folder. Python 3.9 has no -P to say so.
_START = (
    "import sys; sys.path[:] = [*filter(None, sys.path), sys.argv[1]]; "
    "from {} import main; main(*sys.argv[2:])"
)


@dataclass(frozen=True)
class EngineProcess:
    """Describes one process of a cluster. All may start at once, since each waits for the head.

    It runs until it is signalled, and exits by itself only if it has failed.
    """

    folder: str  # its own, which whoever starts it must remove
    address: str  # at which the other processes reach its machine
    head: str  # the address of Ray's head or Dask's scheduler
    port: int  # of the head

    module: ClassVar[str]  # whose `main` runs it

    @property
    def ready(self) -> Path:
        """Returns the file that appears once the process has joined the cluster."""
        return Path(self.folder, "ready")

    def command(self, python: str) -> list[str]:
        return [python, "-c", _START.format(self.module), str(_IMPORT_ROOT), json.dumps(asdict(self))]


def wait_for_port(host: str, port: int) -> None:
    while True:
        try:
            socket.create_connection((host, port), timeout=5).close()
        except OSError:
            time.sleep(0.05)
        else:
            return
