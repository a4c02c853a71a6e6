"""The far end of the follower's line, in the scheduler. Travels as text."""

from __future__ import annotations

import asyncio
import contextlib
import os
import platform
import time
from pathlib import Path
from typing import Any

from .controller_host import see_through
from .job_folder import SchedulerJobFolder
from .reservation import survey

_PREFIX = "dtrain-job-"
_PART_BYTES = 16 << 20


class SchedulerService:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        # Dask removes that folder when the scheduler closes, and clears up after one that was killed.
        self._home = Path(scheduler.local_directory)
        self._draft = SchedulerJobFolder(self._home / f"dtrain-draft-{os.urandom(8).hex()}")

    async def facts(self, with_gpus: bool = False) -> dict[str, Any]:
        import distributed

        workers = {address: each.versions for address, each in self._scheduler.workers.items()}
        asked = [survey(self._scheduler, address) for address in workers if with_gpus]
        found = await asyncio.gather(*asked, return_exceptions=True)
        return {
            "id": self._scheduler.id,  # another after each restart
            "python": platform.python_version(),
            "distributed": distributed.__version__,
            "workers": {
                address: each.get("packages", {}).get("distributed") for address, each in workers.items()
            },
            "hosts": len({each.host for each in self._scheduler.workers.values()}),
            "gpus": dict(gpu for each in found if isinstance(each, list) for gpu in each),
            "problems": [str(each) for each in found if not isinstance(each, list)],
        }

    def receive(self, offset: int, data: bytes) -> None:
        """A part of the luggage."""
        self._draft.folder.mkdir(mode=0o700, exist_ok=True)
        with open(self._draft.luggage, "ab") as file:
            file.truncate(offset)
            file.write(data)

    async def start(self, job_id: str, order: dict[str, Any], env: dict[str, str]) -> None:
        """Does nothing for a job that it has already."""
        await asyncio.to_thread(self._draft.unpack)
        depot = self._depot(job_id)
        if not depot.folder.exists():
            self._draft.folder.rename(depot.folder)
            self._scheduler.loop.add_callback(self._keep, depot, job_id, order, env)

    async def _keep(
        self, depot: SchedulerJobFolder, job_id: str, order: dict[str, Any], env: dict[str, str]
    ) -> None:
        await see_through(self._scheduler, depot, job_id, order, env)
        loop = asyncio.get_running_loop()
        loop.call_later(order["keep"], loop.run_in_executor, None, depot.remove)

    def fetch(self, job_id: str, name: str, patience: float) -> tuple[bool, bytes | None, str]:
        """Whether the job is known, its parcel, and why that will never come, if it won't."""
        depot, limit = self._depot(job_id), time.monotonic() + patience
        while depot.folder.exists():
            ending, parcel = depot.ending(), depot.parcel(name)
            if parcel or ending or time.monotonic() >= limit:
                return True, parcel, ending.get("error", "")
            time.sleep(0.02)
        return False, None, ""

    def stop(self, job_id: str, force: bool) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._depot(job_id).ask_to_stop(force)

    def ask(self, job_id: str, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._depot(job_id).ask_for_stacks(name)

    async def remove(self, job_id: str) -> None:
        """Once its steward is done, which may still be copying to --staging."""
        while f"dtrain-{job_id}" in self._scheduler.plugins:
            await asyncio.sleep(0.05)
        await asyncio.to_thread(self._depot(job_id).remove)

    def jobs(self, job_id: str | None) -> list[dict[str, Any]]:
        found = []
        for folder in self._home.glob(f"{_PREFIX}*"):
            with contextlib.suppress(OSError):  # it is being removed
                found += (
                    [SchedulerJobFolder(folder).describe()]
                    if job_id in (None, folder.name[len(_PREFIX) :])
                    else []
                )
        return found

    def luggage(self, job_id: str, offset: int) -> bytes:
        with open(self._depot(job_id).luggage, "rb") as file:
            file.seek(offset)
            return file.read(_PART_BYTES)

    def hang_up(self) -> None:
        self._draft.remove()

    def _depot(self, job_id: str) -> SchedulerJobFolder:
        return SchedulerJobFolder(self._home / f"{_PREFIX}{job_id}")
