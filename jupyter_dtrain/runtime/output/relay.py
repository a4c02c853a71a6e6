"""Implements `OutputStore` for an agent on a Ray or Dask cluster, which shares no disk with the head.

Each write is a request file in a local folder: `<id>.json`, with an object's name and the file to send, or
null to remove the object. The controller collects these through `node_ops.report`, and has each removed
once it is carried out. So a call returns only when its effect would outlive this machine.
"""

from __future__ import annotations

import json
import os
import time
from pathlib import Path

from .store import OutputStore, PathStore, Progress


class RelayStore(OutputStore):
    """A write-only store, since a relayed agent never restarts and the controller delivers its commands."""

    def __init__(self, requests: Path, name: str = "") -> None:
        self._requests, self._name = requests, name

    def __truediv__(self, name: str) -> RelayStore:
        return RelayStore(self._requests, os.path.join(self._name, name))

    def read(self) -> bytes:
        raise FileNotFoundError(self._name)

    def sizes(self) -> dict[str, int]:
        return {}

    def write(self, content: bytes) -> None:
        file = self._requests / f"{os.urandom(8).hex()}.data"
        try:
            PathStore(file).write(content)
            self._request(str(file))
        finally:
            file.unlink(missing_ok=True)

    def upload(self, path: Path, progress: Progress | None = None) -> None:
        path.open("rb").close()  # so that an unreadable file fails here, and not in the controller
        self._request(str(path))

    def remove(self) -> None:
        self._request(None)

    def _request(self, file: str | None) -> None:
        request, started = self._requests / f"{os.urandom(8).hex()}.json", time.monotonic()
        PathStore(request).write(json.dumps([self._name, file]).encode())
        while request.exists():  # if the controller is gone, the watchdog ends this agent
            time.sleep(min(0.1, 0.002 + (time.monotonic() - started) / 8))
