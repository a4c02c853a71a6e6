"""Gives the follower access to a job's store on a Ray head. `runtime.cluster.ray.head` is the other side."""

from __future__ import annotations

import base64
import copy
import glob
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...runtime.cluster.ray.head import INDEX, command_package
from ...runtime.output.store import STREAMS, OutputStore
from ...runtime.protocol.launch import STOP_FILE
from .dashboard import Dashboard
from .request import PREFIX


class RayHeadStore(OutputStore):
    """Reads the job's folder through the dashboard's log API. Caches listings, so make one for each poll."""

    def __init__(self, dashboard: Dashboard, job_id: str, node: str = "") -> None:
        """`node` is the id of the controller's Ray node, and is not needed for sending commands."""
        self._dashboard, self._job_id, self._node, self._name = dashboard, job_id, node, ""
        self._listings: dict[str, list[str]] = {}
        self._index: dict[str, Any] = {}

    def __truediv__(self, name: str) -> RayHeadStore:
        child = copy.copy(self)  # the child shares the caches
        child._name = f"{self._name}/{name}".lstrip("/")
        return child

    def read(self) -> bytes:
        return b"".join(self._chunks())

    def write(self, content: bytes) -> None:
        """Sends a command. Ray itself passes on a stop, and so also stops a job that has yet to start."""
        if self._name == STOP_FILE:
            self._dashboard.stop(PREFIX + self._job_id)
        else:
            self._dashboard.upload(command_package(self._job_id, self._name), content)

    def exists(self) -> bool:
        # Ten numbered objects are listed at a time, since the next are usually asked for too.
        return self._name in self._list(re.sub(r"\d(?=\.\w+$)", "?", glob.escape(self._name)))

    def sizes(self) -> dict[str, int]:
        prefix = f"{self._name}/"
        if self._name == STREAMS:  # the index has none of these one-byte marks
            return {name.removeprefix(prefix): 1 for name in self._list(f"{prefix}*")}
        if not self._index:
            index = copy.copy(self)
            index._name = INDEX
            self._index.update(json.loads(index.read_if_present() or "{}"))
        return {
            name[len(prefix) :]: size for name, (size, _) in self._index.items() if name.startswith(prefix)
        }

    def download(self, file: Path) -> None:
        try:
            super().download(file)
        except FileNotFoundError:  # a killed controller's index may list an artifact that the job has removed
            if not self._name.startswith("artifacts/"):
                raise

    def _chunks(self) -> Iterator[bytes]:
        size, inline = self._index.get(self._name, (None, None))
        if inline or size == 0:  # an older dashboard fails on an empty file
            yield base64.b64decode(inline or "")
        elif self.exists():  # asked first, since the dashboard logs a traceback for each missing file
            yield from self._dashboard.read(self._node, f"dtrain/{self._job_id}/{self._name}")
        else:
            raise FileNotFoundError(f"The head has no {self._name} of job {self._job_id}.")

    def _list(self, pattern: str) -> list[str]:
        if pattern not in self._listings:
            folder = f"dtrain/{self._job_id}/"
            names = self._dashboard.files(self._node, folder + pattern)
            self._listings[pattern] = [name.removeprefix(folder) for name in names]
        return self._listings[pattern]
