"""Gets a job on to a cluster: as packages in its GCS, and a Ray job whose entrypoint is the steward."""

from __future__ import annotations

import contextlib
import io
import json
import os
import tarfile
import zipfile
from collections.abc import Iterable, Mapping
from importlib import resources
from pathlib import Path
from typing import Any

from ...bundle import archives
from ...runtime import cluster
from ...runtime.protocol.launch import Launch
from ...spec.values import format_size
from ..base import RECORD, AttemptPaths, ProgressFn, Request
from .dashboard import Dashboard, DashboardError, Job
from .options import SECONDS_TO_SAVE

RECORD_KEY, CHORE_KEY = "dtrain_record", "dtrain_chore"  # in a job's metadata

# Ray takes 100 MiB at most, and the proxy in front of it may take as little as 1 MiB.
_PART_SIZES = (32 << 20, 4 << 20, 512 << 10)
_MOST_INLINE = 4 << 20
_PYTHON = 'exec "$(command -v python || command -v python3)"'


class Upload:
    def __init__(self, dashboard: Dashboard, paths: AttemptPaths, progress: ProgressFn) -> None:
        self._dashboard, self._paths, self._progress = dashboard, paths, progress
        self._sent: list[str] = []

    def job(self, request: Request, luggage: Path, variables: Mapping[str, str]) -> Job:
        """Sends what the job needs, and returns what starts it. Only `variables` may hold secrets."""
        order = {**request, "kept": size_without_data(luggage), "on_head": self._suits_head(request)}
        order["variables"] = self._new_name() if variables else None
        try:
            package = self._send_all(order, luggage)
            if variables:  # last, and already set to expire, in case this process is killed
                self._dashboard.expire(order["variables"])
                self._dashboard.upload(order["variables"], json.dumps(variables).encode())
        finally:  # the steward removes them sooner, if it ever starts
            with contextlib.suppress(DashboardError):
                for name in self._sent:
                    self._dashboard.expire(name)
        patience = 2 * Launch.read(self._paths.launch).limits.stop_grace + SECONDS_TO_SAVE
        return {
            "submission_id": request["submission_id"],
            "entrypoint": f"{_PYTHON} ray_start.py",
            "runtime_env": {
                "working_dir": f"gcs://{package}",
                "env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": str(int(patience))},
            },
            "metadata": {RECORD_KEY: self._record()},
        }

    def _suits_head(self, request: Request) -> bool:
        """One node that asks for nothing may run where any Ray job's entrypoint does, if the head works."""
        if request["nodes"] != [{}] or request["off_head"]:
            return False
        return "depot" in request or any(
            node["is_head_node"] and node["resources_total"].get("CPU") for node in self._dashboard.nodes()
        )

    def _send_all(self, order: dict[str, Any], luggage: Path) -> str:
        for size in _PART_SIZES[:-1]:
            try:
                return self._send_in_parts(order, luggage, size)
            except DashboardError as error:
                if error.status not in (0, 413):  # a proxy may also just hang up
                    raise
        return self._send_in_parts(order, luggage, _PART_SIZES[-1])

    def _send_in_parts(self, order: dict[str, Any], luggage: Path, size: int) -> str:
        """Returns the steward's working folder. Small luggage goes in it, and so needs no GCS client."""
        files = [(f"lib/{name}", path) for name, path in archives.members(self._paths.bundle / "lib")]
        files.append(("launch.json", self._paths.launch))
        total, parts = luggage.stat().st_size, []
        if total <= min(size, _MOST_INLINE):
            files.append(("luggage", luggage))
        else:
            with luggage.open("rb") as file:
                while part := file.read(size):
                    self._progress(
                        f"uploading: {format_size(file.tell() - len(part))} of {format_size(total)}"
                    )
                    parts.append(self._send(part))
        contents = [(name, path.read_bytes()) for name, path in files if path.is_file()]
        return self._send(_zipped([*contents, *_script("ray_start.py", {**order, "parts": parts})]))

    def _send(self, content: bytes) -> str:
        self._sent.append(name := self._new_name())
        self._dashboard.upload(name, content)
        return name

    def _new_name(self) -> str:
        """Each time, or the expiry of an earlier upload's package would take this one."""
        return f"_ray_pkg_dtrain{self._paths.id}{os.urandom(8).hex()}.zip"

    def _record(self) -> str:
        """Ray puts a job's metadata into one environment variable, so it must be short."""
        record = json.loads(self._paths.launch.with_name(RECORD).read_bytes())
        brief = {key: [line[:300] for line in record[key][:20]] for key in ("receipt", "notes", "warnings")}
        return json.dumps({**record, **brief, "request": _without_nodes(record["request"])})


def sweeper(dashboard: Dashboard, job_id: str) -> Job:
    """A Ray job that removes what that job has left on the head, which no API does."""
    name = f"dtrain-sweep-{os.urandom(6).hex()}"
    package = f"_ray_pkg_{name.replace('-', '')}.zip"
    dashboard.expire(package)
    dashboard.upload(package, _zipped(_script("ray_sweep.py", {"job_id": job_id, "own_name": name})))
    return {
        "submission_id": name,
        "entrypoint": f"{_PYTHON} ray_start.py sweep",
        "runtime_env": {"working_dir": f"gcs://{package}"},
        "metadata": {CHORE_KEY: "sweep"},
    }


def size_without_data(luggage: Path) -> int:
    """The data comes last, and a machine that adopts the job has no use for it."""
    with tarfile.open(luggage) as archive:
        return next(
            (each.offset for each in archive if each.name.startswith("data/")), luggage.stat().st_size
        )


def _without_nodes(request: Request) -> Request:
    """There may be thousands, and they matter only to the launch."""
    return {**request, "nodes": []} if len(request.get("nodes", ())) > 64 else request


def _script(name: str, order: Mapping[str, Any]) -> list[tuple[str, bytes]]:
    scripts = [(each, (resources.files(cluster) / each).read_bytes()) for each in {name, "ray_start.py"}]
    return [*scripts, ("order.json", json.dumps(order).encode())]


def _zipped(files: Iterable[tuple[str, bytes]]) -> bytes:
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, content in files:
            archive.writestr(name, content)
    return buffer.getvalue()
