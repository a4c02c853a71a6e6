"""Runs jobs on an existing Dask cluster, which outlasts them."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Iterator, Mapping
from typing import Any

from ...errors import DTrainError, Refused
from ...runtime.cluster.dask.scheduler_service import PART_BYTES
from ...runtime.output.store import OutputStore
from ...spec.values import format_size
from .. import cluster, commands
from ..base import AttemptPaths, ProgressFn, Request, Status
from ..staging import checkpoint_references
from .connection import OLDEST, Connection, Unreachable
from .staged import DaskAttempt, staging_of

_SECONDS_TO_LISTEN = 0.5  # the scheduler answers as soon as it has news, so this delays only a cancel


class SchedulerStore(OutputStore):
    """Gives the follower access to a job's store on the scheduler's machine."""

    def __init__(self, scheduler: Connection, job_id: str, name: str = "") -> None:
        self._scheduler, self._job_id, self._name = scheduler, job_id, name

    def __truediv__(self, name: str) -> SchedulerStore:
        return SchedulerStore(self._scheduler, self._job_id, f"{self._name}/{name}".lstrip("/"))

    def read(self) -> bytes:
        return b"".join(self._chunks())

    def write(self, content: bytes) -> None:
        self._scheduler.call("write", self._job_id, self._name, content)

    def exists(self) -> bool:
        return self._scheduler.call("read", self._job_id, self._name, 1 << 40) is not None

    def sizes(self) -> dict[str, int]:
        return dict(self._scheduler.call("sizes", self._job_id, self._name))

    def _chunks(self) -> Iterator[bytes]:
        offset = 0
        while (part := self._scheduler.call("read", self._job_id, self._name, offset)) is not None:
            yield part
            if len(part) < PART_BYTES:
                return
            offset += len(part)
        raise FileNotFoundError(f"The scheduler has no {self._name} of job {self._job_id}.")


class SharedAttempt(DaskAttempt):
    """Runs an attempt through the scheduler. The file `_offered` holds the id of the scheduler used."""

    def __init__(self, paths: AttemptPaths, request: Request, scheduler: Connection) -> None:
        super().__init__(paths, request)
        self._scheduler, self._store = scheduler, SchedulerStore(scheduler, paths.id)
        self._refusal: Refused | None = None
        self._version = 0  # the version of the job's folder when it was last read

    def submit(self, secrets: Mapping[str, str], progress: ProgressFn) -> None:
        if self._refusal:
            raise self._refusal
        facts, marker = self._scheduler.call("facts"), self._offered
        if problem := version_problem(facts):
            raise Refused(problem)
        if marker.exists() and (
            marker.read_text() != facts["id"] or time.time() - marker.stat().st_mtime > self.request["keep"]
        ):
            raise Refused(
                f"It was sent before, and the scheduler at {self._scheduler.address} has since been "
                "restarted, or --keep has run out.\nIt may have run, so it is not sent again. Submit it anew."
            )
        references, wanted = self._claim_staging(), checkpoint_references(self.paths)
        references |= {name: wanted[name] for name in self._scheduler.call("link_checkpoint", wanted)}
        archive = cluster.pack_archive(self.paths, references)
        size = archive.stat().st_size
        with archive.open("rb") as file:
            while part := file.read(PART_BYTES):
                offset = file.tell() - len(part)
                progress(f"sending the job: {format_size(offset)} of {format_size(size)}")
                self._scheduler.call("receive", offset, part)
        archive.unlink()
        env = cluster.agents_variables(self.paths, secrets, self.request["staging"])
        marker.write_text(facts["id"])
        sent = cluster.controller_request(self.paths, self.request, self.staging, references)
        self._scheduler.call("start", sent, env)

    def status(self) -> Status | None:
        output = self.output
        try:
            news = self._scheduler.call("await_change", self.paths.id, self._version, _SECONDS_TO_LISTEN)
            if news is None:
                return self._status_of_unknown()
            version, error = news
            complete = output.update(self._store, controller_is_gone=bool(error))
        except DTrainError as lost:
            return self._status_without_scheduler(lost)
        self._version = version if complete else 0
        if complete and error and not output.status.finished:
            advice = "The scheduler's log may say more."
            return Status(finished=True, error=f"{error}\n{advice}", interrupted=output.begun)
        return output.status

    def _status_of_unknown(self) -> Status | None:
        """Returns the status of a job that the scheduler has forgotten, or None if it never arrived."""
        if not self._offered.exists():
            return None
        if (staged := self.output.status_from_staging()) or not self.output.begun:
            return staged
        summary = f"the scheduler at {self._scheduler.address} no longer knows the job"
        advice = "It was restarted, or --keep ran out. See --staging."
        # In format 1, an adopted job's `_offered` file is empty.
        restarted = self._offered.read_text() not in ("", self._scheduler.call("facts")["id"])
        return Status(finished=True, error=f"{summary}\n{advice}", interrupted=restarted)

    def _status_without_scheduler(self, error: DTrainError) -> Status | None:
        if self._offered.exists():
            if staged := self.output.status_from_staging(controller_is_gone=False):
                return staged
        elif isinstance(error, Refused):  # the job was never sent, so `submit` raises the error
            self._refusal = error
            return None
        raise DTrainError(str(error).partition("\n")[0])

    def cancel(self, force: bool) -> None:
        commands.request_stop(self._store, force=force)

    def ask_for_stacks(self, name: str) -> None:
        commands.request_stacks(self._store, self.paths, name)

    def delete(self) -> None:
        if self._offered.exists():
            with contextlib.suppress(Unreachable):  # the cluster may be gone, and its copy expires anyway
                self._scheduler.call("remove", self.paths.id)
        super().delete()

    def adopt(self) -> None:
        staging_of(self.paths, self.request)  # refuses another job's folder, which `delete` would empty
        while not cluster.has_begun(self._store):
            news = self._scheduler.call("await_change", self.paths.id, self._version, _SECONDS_TO_LISTEN)
            if not news or news[1]:  # the job is unknown or its controller has died
                break
            self._version = news[0]
        cluster.fetch_job(self._store, self.paths)
        self.paths.private.mkdir(exist_ok=True)
        self._offered.write_text(self._scheduler.call("facts")["id"])


def version_problem(facts: Mapping[str, Any]) -> str:
    """Returns "", or which machine's Dask is too old, with advice on a second line."""
    machines = {"The scheduler": facts["distributed"]}
    machines |= {f"The worker {address}": version for address, version in facts["workers"].items()}
    for machine, version in machines.items():
        if version and _release(version) < _release(OLDEST):
            return f"{machine} has Dask {version}, and a job needs {OLDEST} or later.\nUpgrade the cluster."
    return ""


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]
