"""Jobs on a cluster that was there before them, and stays."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...errors import DTrainError, Refused
from ...spec.values import format_size
from ..base import AttemptPaths, ProgressFn, Request, Status
from ..cluster import OutputDownloader, agents_variables, pack_luggage, unpack_luggage
from .connection import OLDEST, Connection, Unreachable
from .options import DaskOptions
from .staged import Staged

_PART_BYTES = 16 << 20
_SECONDS_TO_LISTEN = 0.5  # the scheduler answers as soon as it has a parcel, so this delays only a cancel


class _Unknown(Exception):
    """The scheduler has no such job."""


class SharedCluster:
    def __init__(self, options: DaskOptions) -> None:
        self._desk = Connection(options)
        self._refusal: Refused | None = None

    def submit(
        self, paths: AttemptPaths, request: Request, secrets: Mapping[str, str], progress: ProgressFn
    ) -> None:
        if self._refusal:
            raise self._refusal
        facts, offer = self._desk.call("facts"), _offer(paths)
        if problem := version_problem(facts):
            raise Refused(problem)
        if offer.exists() and (
            offer.read_text() != facts["id"] or time.time() - offer.stat().st_mtime > request["keep"]
        ):
            raise Refused(
                f"It was sent before, and the scheduler at {self._desk.address} has since been restarted, "
                "or --keep has run out.\nIt may have run, so it is not sent again. Submit it anew."
            )
        Staged(request).check()
        luggage = pack_luggage(paths)
        size = luggage.stat().st_size
        with luggage.open("rb") as file:
            while part := file.read(_PART_BYTES):
                offset = file.tell() - len(part)
                progress(f"sending the job: {format_size(offset)} of {format_size(size)}")
                self._desk.call("receive", offset, part)
        luggage.unlink()
        env = agents_variables(paths, secrets, request["staging"])
        offer.write_text(facts["id"])
        self._desk.call("start", paths.id, request, env)

    def status(self, paths: AttemptPaths, request: Request) -> Status | None:
        mirror, errors = OutputDownloader(paths), [""]
        patience = iter([_SECONDS_TO_LISTEN])

        def fetch(name: str) -> bytes | None:
            known, parcel, error = self._desk.call("fetch", paths.id, name, next(patience, 0))
            if not known:
                raise _Unknown
            errors.append(error)
            return None if parcel is None else bytes(parcel)

        try:
            complete = mirror.catch_up(fetch)
        except (_Unknown, DTrainError) as error:
            return self._without_scheduler(paths, request, mirror, error)
        if complete and errors[-1] and not mirror.status.finished:
            last_words = f"{errors[-1]}\nThe scheduler's log may say more."
            return Status(finished=True, error=last_words, interrupted=mirror.begun)
        return mirror.status

    def _without_scheduler(
        self, paths: AttemptPaths, request: Request, mirror: OutputDownloader, error: Exception
    ) -> Status | None:
        offered = _offer(paths).exists()
        if offered and (not mirror.catch_up(Staged(request).fetch) or mirror.status.finished):
            return mirror.status
        if isinstance(error, _Unknown):
            if not mirror.begun:
                return None
            summary = f"the scheduler at {self._desk.address} no longer knows the job"
            advice = "It was restarted, or --keep ran out. See --staging."
            restarted = _offer(paths).read_text() != self._desk.call("facts")["id"]
            return Status(finished=True, error=f"{summary}\n{advice}", interrupted=restarted)
        if isinstance(error, Refused) and not offered:  # so it can't be there, and `submit` is to say why
            self._refusal = error
            return None
        raise DTrainError(str(error).partition("\n")[0])

    def cancel(self, paths: AttemptPaths, force: bool) -> None:
        self._desk.call("stop", paths.id, force)

    def ask_for_stacks(self, paths: AttemptPaths, name: str) -> None:
        self._desk.call("ask", paths.id, name)

    def delete(self, paths: AttemptPaths) -> None:
        if _offer(paths).exists():
            with contextlib.suppress(Unreachable):  # clusters come and go, and the copy there expires anyway
                self._desk.call("remove", paths.id)

    def discover(self, job_id: str | None) -> list[dict[str, Any]]:
        return list(self._desk.call("jobs", job_id))

    def adopt(self, paths: AttemptPaths) -> None:
        paths.private.mkdir(exist_ok=True)
        with (luggage := paths.private / "luggage").open("wb") as file:
            while part := self._desk.call("luggage", paths.id, file.tell()):
                file.write(part)
        unpack_luggage(luggage, paths)
        luggage.unlink()
        _offer(paths).touch()


def _offer(paths: AttemptPaths) -> Path:
    """Names the scheduler that was asked to start the job, whether or not it heard."""
    return paths.private / "offered"


def version_problem(facts: Mapping[str, Any]) -> str:
    """With advice on a second line."""
    machines = {"The scheduler": facts["distributed"]}
    machines |= {f"The worker {address}": version for address, version in facts["workers"].items()}
    for machine, version in machines.items():
        if version and _release(version) < _release(OLDEST):
            return f"{machine} has Dask {version}, and a job needs {OLDEST} or later.\nUpgrade the cluster."
    return ""


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]
