"""Defines the REST routes. Each parses its parameters, calls a service in a thread, and answers."""

from __future__ import annotations

import os
from urllib.parse import quote

from tornado.iostream import StreamClosedError

from ..card.public_json import stacks_as_json
from ..client.stacks import take_stacks
from ..snapshot import State
from ..spec import values
from ..status.log_pages import LogPages, Page, read_cursor
from . import files
from .handler import RequestError, Route
from .job_index import DAMAGED
from .jobs import Query

_ANY_COUNT = values.whole_number(0, 1 << 31)
_LONGEST_SEARCH = 500
_CHUNK_BYTES = 1 << 20


def _states(text: str) -> list[str]:
    return [values.one_of((*State, DAMAGED))(each) for each in text.split(",") if each]


def _search(text: str) -> str:
    if len(text) > _LONGEST_SEARCH:
        raise ValueError(f"expected at most {_LONGEST_SEARCH} characters.")
    return text


class JobList(Route):
    async def get(self) -> None:
        query = Query(
            search=self.parameter("search", _search, ""),
            states=self.parameter("state", _states, list[str]()),
            backend=self.parameter("backend", str, ""),
            sweep=self.parameter("sweep", str, ""),
            grouped=bool(self.parameter("group", values.one_of(("sweeps",)), "")),
            offset=self.parameter("offset", _ANY_COUNT, 0),
            limit=self.parameter("limit", values.whole_number(0, 500), 50),
        )
        await self.answer(lambda: self.services.jobs.page(query))


class JobOrSweep(Route):
    async def get(self, kind: str, key: str) -> None:
        await self.answer(lambda: self.services.of(kind).detail(key))

    async def delete(self, kind: str, key: str) -> None:
        await self.act(lambda: self.services.of(kind).find(key).delete(), self.services.backend_threads)


class Cancel(Route):
    async def post(self, kind: str, key: str) -> None:
        await self.act(lambda: self.services.of(kind).find(key).request_cancel())


class Card(Route):
    async def get(self, kind: str, key: str) -> None:
        await self.answer(lambda: self.services.of(kind).card(key))


class TakeStacks(Route):
    async def post(self, job_id: str) -> None:
        jobs = self.services.jobs
        await self.answer(
            lambda: stacks_as_json(take_stacks(jobs.find(job_id))), self.services.backend_threads
        )


class Logs(Route):
    async def get(self, job_id: str) -> None:
        rank, search = self.parameter("rank", _ANY_COUNT, None), self.parameter("search", _search, "")
        before, after = (self.parameter(name, read_cursor, None) for name in ("before", "after"))
        if before is not None and after is not None:
            raise RequestError(400, "Give before or after, and not both.")

        def read() -> Page:
            pages = LogPages(files.output_of(self.services.jobs.find(job_id)), rank, search)
            if before is not None:
                return pages.before(before)
            return pages.last() if after is None else pages.after(after)

        await self.answer(lambda: vars(read()))


class JobCurves(Route):
    async def get(self, job_id: str) -> None:
        jobs, reader_for = self.services.jobs, self.services.curve_reader
        await self.answer(lambda: reader_for(files.output_of(jobs.find(job_id))).read())


class Code(Route):
    async def get(self, job_id: str) -> None:
        await self.answer(lambda: files.list_code(self.services.jobs.find(job_id).folder))


class ArtifactList(Route):
    async def get(self, job_id: str) -> None:
        offset = self.parameter("offset", _ANY_COUNT, 0)
        limit = self.parameter("limit", values.whole_number(0, 5000), 1000)
        await self.answer(lambda: files.list_artifacts(self.services.jobs.find(job_id).folder, offset, limit))


class Artifact(Route):
    def decode_argument(self, value: bytes, name: str | None = None) -> str:
        return os.fsdecode(value)  # a file's name need not be UTF-8

    async def get(self, job_id: str, name: str) -> None:
        with await self.call(
            lambda: files.open_artifact(self.services.jobs.find(job_id).folder, name)
        ) as file:
            size = await self.call(lambda: os.fstat(file.fileno()).st_size)
            saved_as = quote(os.path.basename(name), safe="", errors="replace")
            self.set_header("Content-Disposition", f"attachment; filename*=utf-8''{saved_as}")
            self.set_header("Content-Security-Policy", "sandbox; default-src 'none'")
            self.set_header("Content-Type", "application/octet-stream")
            self.set_header("Content-Length", size)
            try:
                while chunk := await self.call(lambda: file.read(_CHUNK_BYTES)):
                    self.write(chunk)
                    await self.flush()
            except StreamClosedError:
                return
        self.finish(set_content_type="application/octet-stream")


class ClusterList(Route):
    async def get(self) -> None:
        await self.answer(self.services.clusters.describe, self.services.cluster_thread)


class OneCluster(Route):
    async def delete(self, key: str, name: str) -> None:
        await self.act(lambda: self.services.clusters.bring_down(key, name), self.services.backend_threads)


_JOB, _JOB_OR_SWEEP = "jobs/([^/]+)", "(jobs|sweeps)/([^/]+)"
ROUTES = {
    "jobs": JobList,
    _JOB_OR_SWEEP: JobOrSweep,
    f"{_JOB_OR_SWEEP}/cancel": Cancel,
    f"{_JOB_OR_SWEEP}/card": Card,
    f"{_JOB}/stacks": TakeStacks,
    f"{_JOB}/logs": Logs,
    f"{_JOB}/curves": JobCurves,
    f"{_JOB}/code": Code,
    f"{_JOB}/artifacts": ArtifactList,
    f"{_JOB}/artifacts/(.+)": Artifact,
    "clusters": ClusterList,
    "clusters/([^/]+)/([^/]+)": OneCluster,
}
