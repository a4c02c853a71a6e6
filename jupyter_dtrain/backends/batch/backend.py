"""Defines `BatchBackend`. Every `--help` imports it, so it imports the rest of this package lazily."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, ClassVar

from ...errors import Refused
from ...runtime.protocol.launch import Source
from ...spec import JobSpec, Pool
from ..base import (
    AttemptPaths,
    Backend,
    Check,
    NodePython,
    OptionsT,
    PlanInput,
    PlanNotes,
    ProgressFn,
    Request,
    Status,
    SupportsDiscovery,
)

if TYPE_CHECKING:
    from .attempt import BatchAttempt
    from .client import BatchClient


@dataclass(frozen=True)
class Sdk:
    """Describes the vendor's SDK that a backend needs."""

    vendor: str
    distribution: str  # whose version `doctor` shows
    modules: tuple[str, ...]
    install_command: str

    def is_installed(self) -> bool:
        """Tells whether all its modules are there, without importing them."""
        try:
            return all(map(find_spec, self.modules))
        except ImportError:  # not even the namespace above one, such as `google.cloud`
            return False


class BatchBackend(Backend[OptionsT], SupportsDiscovery):
    """Runs jobs on a platform that starts one command on N machines. A subclass adds `render` and `connect`.

    Nothing of an attempt has left this machine until its private folder exists.
    """

    name: ClassVar[str]  # as --backend gives it
    sdk: ClassVar[Sdk | None] = None
    supported_flags = frozenset({"staging"})
    stops_by_itself = True  # the agents stop each other, and the job ends with its last node
    seconds_to_save = 600

    def __init__(self, options: OptionsT) -> None:
        super().__init__(options)
        self.poll_seconds = getattr(options, "poll", self.poll_seconds)
        self._attempts: dict[AttemptPaths, BatchAttempt] = {}

    # What a subclass supplies

    @abstractmethod
    def render(self, attempt_id: str, plan_input: PlanInput) -> Request:
        """Returns the platform's own request, with no side effect. Each node must run the staged `start.py`.

        The key `_staging` overrides --staging, and `_image` is a result of `images.plan`.
        """

    @abstractmethod
    def connect(self, request: Request | None) -> BatchClient:
        """Returns a client. For a request, it must reach the place that the request was planned for."""

    def checks(self, spec: JobSpec) -> Iterable[Check]:
        """Returns what `doctor` checks once the SDK is known to be installed."""
        from .doctor import check_staging

        return [check_staging(spec.staging)]

    def uri_of(self, origin: str) -> str | None:
        """Returns the URI behind an origin from `place_data`, if that is in a store which nodes mount."""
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

    def plan_notes(self, plan_input: PlanInput) -> PlanNotes:
        if not plan_input.dry_run:
            self.require_sdk()
        return PlanNotes()

    def require_sdk(self) -> None:
        if (sdk := self.sdk) and not sdk.is_installed():
            raise Refused(
                f"The {self.name} backend needs {sdk.vendor}'s SDK. Install it: {sdk.install_command}"
            )

    # An attempt's life

    def submit(
        self, paths: AttemptPaths, request: Request, secrets: Mapping[str, str], progress: ProgressFn
    ) -> None:
        self._attempt(paths, request).submit(secrets, self.uri_of, progress)

    def status(self, paths: AttemptPaths, request: Request) -> Status | None:
        return self._attempt(paths, request).status() if paths.private.exists() else None

    def read(self, paths: AttemptPaths, request: Request) -> None:
        if paths.private.exists():
            self._attempt(paths, request).read()

    def cancel(self, paths: AttemptPaths, request: Request, *, force: bool = False) -> None:
        self._attempt(paths, request).cancel(force)

    def ask_for_stacks(self, paths: AttemptPaths, request: Request, name: str) -> None:
        from ..commands import request_stacks

        request_stacks(self._attempt(paths, request).staging.out, paths, name)

    def release(self, paths: AttemptPaths, request: Request) -> None:
        if paths.private.exists():
            self._attempt(paths, request).release()
        elif paths.attempt:  # the checkpoint may still be in staging, whose login a client sets up
            self._attempt(paths, request)

    def delete(self, paths: AttemptPaths, request: Request) -> None:
        if paths.private.exists():
            self._attempt(paths, request).delete()

    def diagnose(self, spec: JobSpec) -> list[Check]:
        from importlib.metadata import version

        if not (sdk := self.sdk):
            return list(self.checks(spec))
        if not sdk.is_installed():
            return [Check("SDK", "not installed", sdk.install_command)]
        return [Check("SDK", f"{sdk.distribution} {version(sdk.distribution)}"), *self.checks(spec)]

    def discover(self, job_id: str | None) -> list[dict[str, Any]]:
        from .discovery import discover

        self.require_sdk()
        return discover(self.connect(None), self.name, job_id)

    def adopt(self, paths: AttemptPaths, request: Request) -> None:
        from .discovery import UNREADABLE

        if UNREADABLE in request:
            raise Refused(f"Job {paths.job_id} can't be followed from here. {request[UNREADABLE]}")
        self._attempt(paths, request).adopt()

    def _attempt(self, paths: AttemptPaths, request: Request) -> BatchAttempt:
        if paths not in self._attempts:
            from .attempt import BatchAttempt
            from .client import AttemptContext, AttemptNotes

            self.require_sdk()
            notes = AttemptNotes(paths.private / f"{self.name}.json")
            context = AttemptContext(paths, request, notes, self.poll_seconds)
            self._attempts[paths] = BatchAttempt(self.connect(request), context)
        return self._attempts[paths]
