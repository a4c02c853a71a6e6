"""What the processes of both engines have in common."""

from __future__ import annotations

import json
import socket
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import ClassVar

LOST_HEAD = 75  # the exit status of a process that ended only because the head had gone
_HOME = Path(__file__).absolute().parents[4]
# Nothing is imported from the working folder. Python 3.9 has no -P to say so.
_START = (
    "import sys; sys.path[:] = [*filter(None, sys.path), sys.argv[1]]; "
    "from {} import main; main(*sys.argv[2:])"
)


@dataclass(frozen=True)
class EngineProcess:
    """One process of a cluster. All may be started at once, since each waits for the head.

    It runs until it is signalled, and exits by itself only if it has failed.
    """

    folder: str  # its own, and the starter's to remove
    address: str  # of its machine, as the others reach that
    head: str  # the address of the head's, or scheduler's, machine
    port: int  # of the head

    module: ClassVar[str]

    @property
    def ready(self) -> Path:
        """A file that appears once it has joined the cluster."""
        return Path(self.folder, "ready")

    def command(self, python: str) -> list[str]:
        return [python, "-c", _START.format(self.module), str(_HOME), json.dumps(asdict(self))]


def wait_for_port(host: str, port: int) -> None:
    while True:
        try:
            socket.create_connection((host, port), timeout=5).close()
        except OSError:
            time.sleep(0.05)
        else:
            return
