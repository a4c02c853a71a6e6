"""A cloud's backend. What needs no SDK is done by its subclass, and the rest by a `BatchService`."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Protocol, TypeVar

from ...errors import Refused
from ...spec import JobSpec
from ..base import AttemptPaths, Backend, Check, ProgressFn, Request, Status

if TYPE_CHECKING:
    from .service import BatchService

UNREADABLE = "_unreadable"  # in a discovered job's request: why its staging can't be read


class _Options(Protocol):
    @property
    def poll(self) -> float: ...


OptionsT = TypeVar("OptionsT", bound=_Options)
ServiceT = TypeVar("ServiceT", bound="BatchService[Any]")


@dataclass(frozen=True)
class Sdk:
    backend: str
    vendor: str
    modules: tuple[str, ...]

    @property
    def install(self) -> str:
        return f'pip install "jupyter-dtrain[{self.backend}]"'

    def is_installed(self) -> bool:
        """Found without importing it, since `google.cloud` and `azure.ai` are only namespaces."""
        try:
            return all(map(find_spec, self.modules))
        except ImportError:
            return False

    def require(self) -> None:
        if not self.is_installed():
            raise Refused(f"The {self.backend} backend needs {self.vendor}'s SDK. Install it: {self.install}")


class BatchBackend(Backend[OptionsT], Generic[OptionsT, ServiceT]):
    """Subclasses import lazily, for --help's sake. Until `paths.private` exists, nothing has been sent."""

    sdk: ClassVar[Sdk]
    stops_by_itself = True  # the agents see to that, and the job ends with its last node
    seconds_to_save = 600

    def __init__(self, options: OptionsT) -> None:
        super().__init__(options)
        self._services: dict[str, ServiceT] = {}

    @property
    def poll_seconds(self) -> float:  # type: ignore[override]
        return self.options.poll

    @abstractmethod
    def new_service(self, request: Request | None) -> ServiceT:
        """For a request, in the place that it was planned for, whatever this process's settings say."""

    @abstractmethod
    def checks(self, spec: JobSpec) -> Iterable[Check]:
        """What `doctor` says once the SDK is there."""

    def connect(self, request: Request | None = None) -> ServiceT:
        self.sdk.require()
        service = self.new_service(request)
        service.poll_seconds = self.poll_seconds
        return service

    def service(self, paths: AttemptPaths, request: Request) -> ServiceT:
        if paths.id not in self._services:
            self._services[paths.id] = self.connect(request)
        return self._services[paths.id]

    def submit(
        self, paths: AttemptPaths, request: Request, secrets: Mapping[str, str], progress: ProgressFn
    ) -> None:
        self.service(paths, request).submit(paths, request, secrets, progress)

    def status(self, paths: AttemptPaths, request: Request) -> Status | None:
        return self.service(paths, request).status(paths, request) if paths.private.exists() else None

    def read(self, paths: AttemptPaths, request: Request) -> None:
        if paths.private.exists():
            self.service(paths, request).read(paths, request)

    def cancel(self, paths: AttemptPaths, request: Request, *, force: bool = False) -> None:
        self.service(paths, request).cancel(paths, request, force)

    def ask_for_stacks(self, paths: AttemptPaths, request: Request, name: str) -> None:
        self.service(paths, request).staging(paths, request).ask_for_stacks(name)

    def release(self, paths: AttemptPaths, request: Request) -> None:
        if paths.private.exists():
            self.service(paths, request).release(paths, request)

    def delete(self, paths: AttemptPaths, request: Request) -> None:
        if paths.private.exists():
            self.service(paths, request).delete(paths, request)

    def diagnose(self, spec: JobSpec) -> list[Check]:
        if not self.sdk.is_installed():
            return [Check("SDK", "not installed", self.sdk.install)]
        return list(self.checks(spec))

    def discover(self, job_id: str | None) -> list[dict[str, Any]]:
        from .secrets import remove_secrets_of_ended

        found = self.connect().discover(job_id)
        remove_secrets_of_ended(found)  # such a job may have neither a node nor a follower left to do so
        return found

    def adopt(self, paths: AttemptPaths, request: Request) -> None:
        if UNREADABLE in request:
            raise Refused(f"Job {paths.job_id} can't be followed from here. {request[UNREADABLE]}")
        self.service(paths, request).adopt(paths, request)
