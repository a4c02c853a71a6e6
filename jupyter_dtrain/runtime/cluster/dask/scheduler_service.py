"""Serves the follower's RPC calls inside the Dask scheduler. Sent as text."""

from __future__ import annotations

import asyncio
import contextlib
import os
import platform
import time
from pathlib import Path
from typing import Any

from .controller_host import run_job
from .job_folder import SchedulerJobFolder
from .reservation import query_gpus

PART_BYTES = 16 << 20
_PREFIX = "dtrain-job-"


class SchedulerService:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        # Dask removes `local_directory` when the scheduler closes, and clears up after a killed scheduler.
        self._home = Path(scheduler.local_directory)
        self._draft = SchedulerJobFolder(self._home / f"dtrain-draft-{os.urandom(8).hex()}")

    async def facts(self, with_gpus: bool = False) -> dict[str, Any]:
        import distributed

        workers = {address: each.versions for address, each in self._scheduler.workers.items()}
        asked = [query_gpus(self._scheduler, address) for address in workers if with_gpus]
        found = await asyncio.gather(*asked, return_exceptions=True)
        return {
            "id": self._scheduler.id,  # changes when the scheduler restarts
            "python": platform.python_version(),
            "distributed": distributed.__version__,
            "workers": {
                address: each.get("packages", {}).get("distributed") for address, each in workers.items()
            },
            "hosts": len({each.host for each in self._scheduler.workers.values()}),
            "gpus": dict(gpu for each in found if isinstance(each, list) for gpu in each),
            "problems": [str(each) for each in found if not isinstance(each, list)],
        }

    # Starting, watching and removing jobs

    def link_checkpoint(self, references: dict[str, str]) -> list[str]:
        """Links files of earlier jobs into the next job's bundle. Returns the names of the linked files."""
        for name, key in references.items():
            _, job_id, _, path = key.split("/", 3)  # jobs/<id>/out/<path>
            self._draft.path.mkdir(mode=0o700, exist_ok=True)
            (self._draft.path / "bundle" / name).parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(OSError):
                os.link(self._folder(job_id).path / path, self._draft.path / "bundle" / name)
        return [name for name in references if (self._draft.path / "bundle" / name).exists()]

    def receive(self, offset: int, data: bytes) -> None:
        """Saves a part of the next job's archive."""
        self._draft.path.mkdir(mode=0o700, exist_ok=True)
        with open(self._draft.archive, "ab") as file:
            file.truncate(offset)
            file.write(data)

    async def start(self, request: dict[str, Any], env: dict[str, str]) -> None:
        """Starts the job whose archive has arrived, unless the scheduler has a job of that id."""
        await asyncio.to_thread(self._draft.unpack)
        folder = self._folder(request["id"])
        if not folder.path.exists():
            self._draft.path.rename(folder.path)
            self._scheduler.loop.add_callback(self._run, folder, request, env)

    async def _run(self, folder: SchedulerJobFolder, request: dict[str, Any], env: dict[str, str]) -> None:
        await run_job(self._scheduler, folder, request, env)
        loop = asyncio.get_running_loop()
        loop.call_later(request["keep"], loop.run_in_executor, None, folder.remove)

    def await_change(self, job_id: str, version: int, seconds: float) -> tuple[int, str] | None:
        """Waits for the job's folder to change. Returns None if the scheduler has no such job.

        Otherwise returns the new version, and the error of a controller that ended without reporting one.
        The version is the folder's mtime, which changes whenever an agent's object is moved into place.
        """
        folder, deadline = self._folder(job_id), time.monotonic() + seconds
        with contextlib.suppress(FileNotFoundError):
            while True:
                ending, latest = folder.ending(), folder.path.stat().st_mtime_ns
                if latest != version or ending or time.monotonic() >= deadline:
                    return latest, ending.get("error", "")
                time.sleep(0.02)
        return None

    async def remove(self, job_id: str) -> None:
        """Removes a job's folder once its controller, which may still be copying to --staging, has ended."""
        while f"dtrain-{job_id}" in self._scheduler.plugins:
            await asyncio.sleep(0.05)
        await asyncio.to_thread(self._folder(job_id).remove)

    def jobs(self, job_id: str | None) -> list[dict[str, Any]]:
        found = []
        for path in self._home.glob(f"{_PREFIX}*"):
            with contextlib.suppress(OSError):  # the folder is being removed
                if job_id in (None, path.name[len(_PREFIX) :]):
                    found.append(SchedulerJobFolder(path).describe())
        return found

    # A job's store

    def read(self, job_id: str, name: str, offset: int) -> bytes | None:
        with contextlib.suppress(FileNotFoundError), open(self._folder(job_id).path / name, "rb") as file:
            file.seek(offset)
            return file.read(PART_BYTES)
        return None

    def write(self, job_id: str, name: str, content: bytes) -> None:
        self._folder(job_id).write(name, content)

    def sizes(self, job_id: str, name: str) -> dict[str, int]:
        top = self._folder(job_id).path / name
        found = {str(path.relative_to(top)): path.stat().st_size for path in top.rglob("*") if path.is_file()}
        self._folder(job_id).path.stat()  # an expired folder must not pass for a job without output
        return found

    def close(self) -> None:
        self._draft.remove()

    def _folder(self, job_id: str) -> SchedulerJobFolder:
        return SchedulerJobFolder(self._home / f"{_PREFIX}{job_id}")
