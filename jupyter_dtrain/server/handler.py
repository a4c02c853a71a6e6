"""Defines the base class of every route, which handles authentication, threads, parameters and errors."""

from __future__ import annotations

import asyncio
import functools
import json
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any, TypeVar

from jupyter_server.auth.decorator import authorized
from jupyter_server.base.handlers import APIHandler
from tornado import web

from ..client.lookup import NotFound
from ..errors import DTrainError
from ..store.store import JobStore
from .clusters import ClusterService
from .curves import CurveReader
from .job_index import JobIndex
from .jobs import JobService, SweepService

T = TypeVar("T")

_CURVE_READERS_KEPT = 16


class Services:
    """Holds what the routes share, and the threads in which their blocking calls run."""

    def __init__(self, store: JobStore, root: str) -> None:
        index = JobIndex(store)
        self.jobs, self.sweeps = JobService(index, root), SweepService(store, index)
        self.clusters = ClusterService(store)
        self.curve_reader = functools.lru_cache(_CURVE_READERS_KEPT)(CurveReader)
        self.store_threads = ThreadPoolExecutor(8, "dtrain-store")
        self.backend_threads = ThreadPoolExecutor(8, "dtrain-backends")  # backend calls may take minutes
        # One thread, so that browser tabs share an answer, and a hung cluster can't block other requests.
        self.cluster_thread = ThreadPoolExecutor(1, "dtrain-clusters")

    def of(self, kind: str) -> JobService | SweepService:
        return self.sweeps if kind == "sweeps" else self.jobs


class RequestError(web.HTTPError):
    """Carries a message for the user. Tornado's `HTTPError` would treat a % in it as a format code."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(status)
        self.message = message


class Route(APIHandler):
    auth_resource = "dtrain"

    def __init_subclass__(cls) -> None:
        """Requires authentication and authorisation for every HTTP method, so that no route can forget it."""
        for name in vars(cls).keys() & map(str.lower, cls.SUPPORTED_METHODS):
            setattr(cls, name, web.authenticated(authorized(vars(cls)[name])))

    def initialize(self, services: Services) -> None:
        self.services = services
        self._track_activity = self.request.method != "GET"  # an open sidebar must not keep a hub's server up

    def set_default_headers(self) -> None:
        super().set_default_headers()
        self.set_header("Cache-Control", "no-store")

    def compute_etag(self) -> None:
        return None

    async def call(self, work: Callable[[], T], threads: Executor | None = None) -> T:
        """Runs blocking work in a thread, and turns its errors into HTTP errors."""
        try:
            return await asyncio.get_running_loop().run_in_executor(
                threads or self.services.store_threads, work
            )
        except NotFound as error:
            raise RequestError(404, str(error)) from None
        except DTrainError as error:
            raise RequestError(409, str(error)) from None
        except (OSError, ValueError, KeyError, TypeError) as error:
            self.log.debug("jupyter-dtrain could not read the store", exc_info=True)
            raise RequestError(
                409, f"A part of the job store is damaged, or can't be read: {error}"
            ) from None

    async def answer(self, work: Callable[[], object], threads: Executor | None = None) -> None:
        """Runs the work in a thread, and answers with its result as JSON."""
        body = await self.call(lambda: json.dumps(work(), allow_nan=False), threads)
        self.finish(body)  # not awaited, since the client may have closed the connection

    async def act(self, work: Callable[[], object], threads: Executor | None = None) -> None:
        """Runs the work in a thread, and answers 204."""
        await self.call(work, threads)
        self.set_status(204)
        self.finish()

    def parameter(self, name: str, parse: Callable[[str], T], default: T) -> T:
        given = self.get_query_argument(name, None, strip=False)
        try:
            return default if given is None else parse(given)
        except ValueError as error:
            raise RequestError(400, f"{name}: {error}") from None

    def write_error(self, status_code: int, **details: Any) -> None:
        error = details.get("exc_info", [None] * 3)[1]
        if isinstance(error, RequestError):
            self.finish(json.dumps({"message": error.message}))
        else:
            super().write_error(status_code, **details)
