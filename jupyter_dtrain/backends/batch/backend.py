"""Defines `BatchBackend`. Every `--help` imports it, so it imports the rest of this package lazily."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from ...errors import Refused
from ...runtime.protocol.launch import Source
from ...spec import JobSpec, Pool
from ..base import AttemptPaths, Check, LazyBackend, NodePython, OptionsT, PlanInput, Request, Status

if TYPE_CHECKING:
    from .attempt import BatchAttempt
    from .client import BatchClient


class BatchBackend(LazyBackend[OptionsT]):
    """Runs jobs on a platform that starts one command on N machines. A subclass adds `render` and `connect`.

    Nothing of an attempt has left this machine until its private folder exists.
    """

    supported_flags = frozenset({"staging"})
    stops_by_itself = True  # the agents stop each other, and the job ends with its last node
    seconds_to_save = 600

    def __init__(self, options: OptionsT) -> None:
        super().__init__(options)
        self.poll_seconds = getattr(options, "poll", self.poll_seconds)

    # What a subclass supplies

    @abstractmethod
    def render(self, attempt_id: str, plan_input: PlanInput) -> Request:
        """Returns the platform's own request, with no side effect. Each node must run the staged `start.py`.

        The key `_staging` overrides --staging, and `_image` is a result of `images.plan`.
        """

    @abstractmethod
    def connect(self, request: Request | None) -> BatchClient:
        """Returns a client. Given a request, it must use the project or workspace that the request names."""

    def checks(self, spec: JobSpec) -> Iterable[Check]:
        from .doctor import check_staging

        return [check_staging(spec.staging)]

    def uri_of(self, origin: str) -> str | None:
        """Returns the URI behind an origin from `place_data`, or None if nodes don't mount its store."""
        return None

    def python_version(self, spec: JobSpec, pool: Pool, framework: str) -> tuple[int, int] | None:
        """Returns the Python version of the image or environment that the pool runs in, if it is known."""
        return None

    # Planning

    def python(self, spec: JobSpec, pools: Sequence[Pool], framework: str) -> NodePython:
        if (interpreter := getattr(self.options, "python", None)) or spec.dockerfile:
            return NodePython(is_users=bool(interpreter))
        versions = (self.python_version(spec, pool, framework) for pool in pools)
        return NodePython(version=min(filter(None, versions), default=None))

    def place_data(self, path: str, source: str, mount: bool) -> Source:
        return Source(super().place_data(path, source, mount).origin, copied=True)

    def plan(self, paths: AttemptPaths, plan_input: PlanInput) -> Request:
        origins = [source.origin for source in plan_input.launch.data.values()]
        return {
            "_staging": (plan_input.spec.staging or "").rstrip("/"),
            "_uploads": [each for each in origins if "://" not in each and not self.uri_of(each)],
            **self.render(paths.id, plan_input),
        }

    # Running an attempt

    def open_attempt(self, paths: AttemptPaths, request: Request) -> BatchAttempt:
        from .attempt import BatchAttempt
        from .client import AttemptContext, AttemptNotes

        self.require_sdk()
        notes = AttemptNotes(paths.private / f"{self.name}.json")
        context = AttemptContext(paths, request, notes, self.poll_seconds)
        return BatchAttempt(self.connect(request), context, self.uri_of)

    def status(self, paths: AttemptPaths, request: Request) -> Status | None:
        return super().status(paths, request) if paths.private.exists() else None

    def read(self, paths: AttemptPaths, request: Request) -> None:
        if paths.private.exists():
            super().read(paths, request)

    def release(self, paths: AttemptPaths, request: Request) -> None:
        if paths.private.exists():
            super().release(paths, request)
        elif paths.attempt:  # the checkpoint may still be in staging, and connecting sets up staging's login
            self._attempt(paths, request)

    def delete(self, paths: AttemptPaths, request: Request) -> None:
        if paths.private.exists():
            super().delete(paths, request)

    def discover(self, job_id: str | None) -> list[dict[str, Any]]:
        from .discovery import discover

        self.require_sdk()
        return discover(self.connect(None), self.name, job_id)

    def adopt(self, paths: AttemptPaths, request: Request) -> None:
        from .discovery import UNREADABLE

        if UNREADABLE in request:
            raise Refused(f"Job {paths.job_id} can't be followed from here. {request[UNREADABLE]}")
        super().adopt(paths, request)
