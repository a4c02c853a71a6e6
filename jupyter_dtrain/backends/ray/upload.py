"""Uploads a job as packages in a cluster's GCS, and describes the Ray job that runs its controller."""

from __future__ import annotations

import contextlib
import io
import json
import os
import zipfile
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

from ...bundle import archives
from ...runtime.cluster import ray as scripts
from ...runtime.cluster.status import ARCHIVE
from ...runtime.protocol.launch import Launch
from ...spec.values import format_size
from .. import migration
from ..base import RECORD, AttemptPaths, ProgressFn, Request
from .dashboard import Dashboard, DashboardError, Job
from .options import SECONDS_TO_SAVE

RECORD_KEY, CLEANUP_KEY = "dtrain_record", "dtrain_chore"  # in a job's metadata

# Ray takes 100 MiB at most, and the proxy in front of it may take as little as 1 MiB.
_PART_SIZES = (32 << 20, 4 << 20, 512 << 10)
_MOST_INLINE = 4 << 20
_PYTHON = 'exec "$(command -v python || command -v python3)"'


class Upload:
    def __init__(self, dashboard: Dashboard, paths: AttemptPaths, progress: ProgressFn) -> None:
        self._dashboard, self._paths, self._progress = dashboard, paths, progress
        self._sent: list[str] = []

    def job(self, request: Request, archive: Path, variables: Mapping[str, str]) -> Job:
        """Uploads the job, and returns its submission for the Jobs API. Only `variables` may hold secrets."""
        request = {**request, "on_head": self._suits_head(request)}
        request["variables"] = self._new_name() if variables else None
        try:
            package = self._send_all(request, archive)
            if variables:  # last, and already set to expire, in case this process is killed
                self._dashboard.expire(request["variables"])
                self._dashboard.upload(request["variables"], json.dumps(variables).encode())
        finally:  # the packages must expire even if no controller starts and removes them
            with contextlib.suppress(DashboardError):
                for name in self._sent:
                    self._dashboard.expire(name)
        patience = 2 * Launch.read(self._paths.launch).limits.stop_grace + SECONDS_TO_SAVE
        return {
            "submission_id": request["submission_id"],
            "entrypoint": f"{_PYTHON} entrypoint.py",
            "runtime_env": {
                "working_dir": f"gcs://{package}",
                "env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": str(int(patience))},
            },
            "metadata": {RECORD_KEY: self._record()},
        }

    def _suits_head(self, request: Request) -> bool:
        """Tells whether the job is one node that asks for nothing, on a cluster whose head runs tasks."""
        if request["nodes"] != [{}] or request["off_head"]:
            return False
        return "folder" in request or any(
            node["is_head_node"] and node["resources_total"].get("CPU") for node in self._dashboard.nodes()
        )

    def _send_all(self, request: dict[str, Any], archive: Path) -> str:
        for size in _PART_SIZES[:-1]:
            try:
                return self._send_in_parts(request, archive, size)
            except DashboardError as error:
                if error.status not in (0, 413):  # a proxy may also just hang up
                    raise
        return self._send_in_parts(request, archive, _PART_SIZES[-1])

    def _send_in_parts(self, request: dict[str, Any], archive: Path, size: int) -> str:
        """Uploads the job and returns the name of the package that is the controller's working folder."""
        files = [(f"lib/{name}", path) for name, path in archives.members(self._paths.bundle / "lib")]
        files.append(("launch.json", self._paths.launch))
        total, parts = archive.stat().st_size, list[str]()
        if total <= min(size, _MOST_INLINE):  # the controller then needs no GCS client to get the archive
            files.append((ARCHIVE, archive))
        else:
            with archive.open("rb") as file:
                while part := file.read(size):
                    self._progress(f"uploading: {format_size(size * len(parts))} of {format_size(total)}")
                    parts.append(self._send(part))
        request = {**request, "parts": parts}
        contents = {name: path.read_bytes() for name, path in files if path.is_file()} | _scripts(request)
        if migration.is_format_1(self._paths):
            contents = migration.ray_working_folder(self._paths, contents, request, archive)
        return self._send(_zipped(contents))

    def _send(self, content: bytes) -> str:
        self._sent.append(name := self._new_name())
        self._dashboard.upload(name, content)
        return name

    def _new_name(self) -> str:
        """Returns a unique package name, since an earlier upload's expiry would remove a reused name."""
        return f"_ray_pkg_dtrain{self._paths.id}{os.urandom(8).hex()}.zip"

    def _record(self) -> str:
        """Returns the job's record, shortened, since Ray puts all metadata into one variable."""
        record = json.loads(self._paths.launch.with_name(RECORD).read_bytes())
        shortened = {
            key: [line[:300] for line in record[key][:20]] for key in ("receipt", "notes", "warnings")
        }
        if len(record["request"].get("nodes", ())) > 64:  # may be thousands; only the launch needs the nodes
            record["request"]["nodes"] = []
        return json.dumps(record | shortened)


def cleanup_job(dashboard: Dashboard, job_id: str) -> Job:
    """Returns a Ray job that removes what job `job_id` has left on the head, which no API does."""
    name = f"dtrain-cleanup-{os.urandom(6).hex()}"
    package = f"_ray_pkg_{name.replace('-', '')}.zip"
    dashboard.expire(package)
    dashboard.upload(package, _zipped(_scripts({"job_id": job_id, "own_name": name}, "cleanup.py")))
    return {
        "submission_id": name,
        "entrypoint": f"{_PYTHON} entrypoint.py cleanup",
        "runtime_env": {"working_dir": f"gcs://{package}"},
        "metadata": {CLEANUP_KEY: "cleanup"},
    }


def _scripts(request: Mapping[str, Any], *names: str) -> dict[str, bytes]:
    """Returns the files of a working folder: the entrypoint, the scripts in `names`, and request.json."""
    files = {name: (resources.files(scripts) / name).read_bytes() for name in ("entrypoint.py", *names)}
    return {**files, "request.json": json.dumps(request).encode()}


def _zipped(files: Mapping[str, bytes]) -> bytes:
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()
