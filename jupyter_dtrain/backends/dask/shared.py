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
from .options import DaskOptions
from .staged import claim_staging, staging_of

_SECONDS_TO_LISTEN = 0.5  # the scheduler answers as soon as it has news, so this delays only a cancel


class SchedulerStore(OutputStore):
    """A job's store on the scheduler's machine, as the follower reaches it."""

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


class SharedCluster:
    """Has the methods of `Backend`. A job's `offered_file` holds the id of the scheduler that has it."""

    def __init__(self, options: DaskOptions) -> None:
        self._scheduler = Connection(options)
        self._refusal: Refused | None = None
        self._version = 0  # of the job's folder, when it was last read

    def submit(
        self, paths: AttemptPaths, request: Request, secrets: Mapping[str, str], progress: ProgressFn
    ) -> None:
        if self._refusal:
            raise self._refusal
        facts, marker = self._scheduler.call("facts"), cluster.offered_file(paths)
        if problem := version_problem(facts):
            raise Refused(problem)
        if marker.exists() and (
            marker.read_text() != facts["id"] or time.time() - marker.stat().st_mtime > request["keep"]
        ):
            raise Refused(
                f"It was sent before, and the scheduler at {self._scheduler.address} has since been "
                "restarted, or --keep has run out.\nIt may have run, so it is not sent again. Submit it anew."
            )
        references, wanted = claim_staging(paths, request), checkpoint_references(paths)
        references |= {name: wanted[name] for name in self._scheduler.call("link_checkpoint", wanted)}
        archive = cluster.pack_archive(paths, references)
        size = archive.stat().st_size
        with archive.open("rb") as file:
            while part := file.read(PART_BYTES):
                offset = file.tell() - len(part)
                progress(f"sending the job: {format_size(offset)} of {format_size(size)}")
                self._scheduler.call("receive", offset, part)
        archive.unlink()
        env = cluster.agents_variables(paths, secrets, request["staging"])
        marker.write_text(facts["id"])
        sent = cluster.controller_request(paths, request, staging_of(paths, request), references)
        self._scheduler.call("start", sent, env)

    def status(self, paths: AttemptPaths, request: Request) -> Status | None:
        output = cluster.ClusterOutput(paths, staging_of(paths, request))
        try:
            news = self._scheduler.call("await_change", paths.id, self._version, _SECONDS_TO_LISTEN)
            if news is None:
                return self._status_of_unknown(paths, output)
            version, error = news
            complete = output.update(self._store(paths), controller_is_gone=bool(error))
        except DTrainError as lost:
            return self._status_without_scheduler(paths, output, lost)
        self._version = version if complete else 0
        if complete and error and not output.status.finished:
            advice = "The scheduler's log may say more."
            return Status(finished=True, error=f"{error}\n{advice}", interrupted=output.begun)
        return output.status

    def _status_of_unknown(self, paths: AttemptPaths, output: cluster.ClusterOutput) -> Status | None:
        """Returns the status of a job that the scheduler has forgotten, or None if it never had it."""
        if not cluster.offered_file(paths).exists():
            return None
        complete = output.update_from_staging(controller_is_gone=True)
        if not complete or output.status.finished:
            return output.status
        if not output.begun:
            return None
        summary = f"the scheduler at {self._scheduler.address} no longer knows the job"
        advice = "It was restarted, or --keep ran out. See --staging."
        # In format 1, an adopted job's file is empty.
        restarted = cluster.offered_file(paths).read_text() not in ("", self._scheduler.call("facts")["id"])
        return Status(finished=True, error=f"{summary}\n{advice}", interrupted=restarted)

    def _status_without_scheduler(
        self, paths: AttemptPaths, output: cluster.ClusterOutput, error: DTrainError
    ) -> Status | None:
        if cluster.offered_file(paths).exists():
            complete = output.update_from_staging(controller_is_gone=False)
            if not complete or output.status.finished:
                return output.status
        elif isinstance(error, Refused):  # the job can't be there, and `submit` is to say why
            self._refusal = error
            return None
        raise DTrainError(str(error).partition("\n")[0])

    def cancel(self, paths: AttemptPaths, request: Request, *, force: bool = False) -> None:
        commands.request_stop(self._store(paths), force=force)

    def ask_for_stacks(self, paths: AttemptPaths, request: Request, name: str) -> None:
        commands.request_stacks(self._store(paths), paths, name)

    def delete(self, paths: AttemptPaths, request: Request) -> None:
        if cluster.offered_file(paths).exists():
            with contextlib.suppress(Unreachable):  # clusters come and go, and the copy there expires anyway
                self._scheduler.call("remove", paths.id)

    def discover(self, job_id: str | None) -> list[dict[str, Any]]:
        return list(self._scheduler.call("jobs", job_id))

    def adopt(self, paths: AttemptPaths) -> None:
        while not cluster.has_begun(self._store(paths)):
            news = self._scheduler.call("await_change", paths.id, self._version, _SECONDS_TO_LISTEN)
            if not news or news[1]:  # it will never begin
                break
            self._version = news[0]
        cluster.fetch_job(self._store(paths), paths)
        paths.private.mkdir(exist_ok=True)
        cluster.offered_file(paths).write_text(self._scheduler.call("facts")["id"])

    def _store(self, paths: AttemptPaths) -> SchedulerStore:
        return SchedulerStore(self._scheduler, paths.id)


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
