"""Defines the interface between a job and the place where it runs. See docs/internals/writing-a-backend.md.

Every backend subclasses `Backend`, and the remote ones do so through `LazyBackend`. The `Supports…` protocols
add features that only some platforms have.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar, Generic, Protocol, TypeVar, runtime_checkable

from ..errors import Refused
from ..runtime.protocol.launch import Launch, Node, Source
from ..spec import JobSpec, Pool
from ..spec.accelerator import Accelerator

OptionsT = TypeVar("OptionsT")
Request = dict[str, Any]  # the backend's own description of a job; keys with a leading _ are not shown
ProgressFn = Callable[[str], object]  # shows a line of progress, and raises once the job has been cancelled

RECORD = "job.json"  # the job's record, stored beside the launch file

# The keys of a job's description that a backend may or may not support.
OPTIONAL_FLAGS = frozenset(
    {"machine", "accelerator", "cpus", "memory", "disk", "spot", "topology"}
    | {"image", "image_repo", "dockerfile", "package", "staging", "secret reference"}
)


@dataclass(frozen=True)
class AttemptPaths:
    """Holds the id and the local paths of one attempt. A backend treats each attempt as a separate job."""

    id: str
    bundle: Path
    launch: Path  # the file that each agent is given
    out: Path  # where the agents' output must arrive; shared by all attempts
    private: Path  # for the backend's own notes on this attempt
    cache: Path  # for the backend's own use, shared by all jobs
    attempt: int = 0

    @property
    def job_id(self) -> str:
        """Returns the id that all attempts of the job share."""
        return self.id.rpartition("-")[0] if self.attempt else self.id


@dataclass(frozen=True)
class PlanInput:
    """Holds everything that a backend builds its request from."""

    name: str
    spec: JobSpec
    pools: tuple[Pool, ...]
    launch: Launch
    dry_run: bool = False


@dataclass(frozen=True)
class PlanNotes:
    """Holds what the user is told about a job that is accepted."""

    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class NodeLayout:
    """Holds a job's nodes, and notes for the user on how they were chosen."""

    nodes: tuple[Node, ...]
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class NodePython:
    """Describes what is known about the nodes' Python before the job starts."""

    version: tuple[int, int] | None = None
    interpreter: str | None = None  # the interpreter's path, if it is on this machine
    is_kernels: bool = False  # the nodes run the kernel's Python, so they have its packages already
    is_users: bool = False  # the user chose this Python, so its packages are only compared with the kernel's
    keep: tuple[str, ...] = ()  # distributions that the nodes themselves depend on


@dataclass(frozen=True)
class Status:
    """Describes an attempt as its backend sees it."""

    finished: bool = False  # nothing of the attempt is running, or will run
    exited_nodes: Mapping[int, str] = field(default_factory=dict)  # by node, how its agent ended
    activity: str = ""  # for display only, such as "queued"
    error: str = ""  # a failure that no agent could report, such as a quota; later lines are advice
    cancelled: bool = False  # anyone has cancelled the attempt, perhaps in the vendor's console
    link: str = ""  # the job's URL in the vendor's console
    details: Mapping[str, str] = field(default_factory=dict)  # machine facts that the verb `status` shows
    interrupted: bool = False  # the `error` is a preemption or a machine's fault, so --retries applies
    awaits_submitter: bool = False  # only the machine that submitted the job can make it progress
    sending: bool = False  # the nodes' files are still arriving, so `seconds_to_save` has yet to begin


@dataclass(frozen=True)
class Check:
    """Holds one line of `doctor`'s report."""

    subject: str
    finding: str
    fix: str = ""  # given only where something is wrong


@dataclass(frozen=True)
class MachineType:
    """Describes a machine together with one accelerator that it can have, or with none."""

    machine: str
    accelerator: Accelerator | None = None
    size: str = ""  # such as "4 cores, 15 GiB"


class ClusterState(StrEnum):
    STARTING = "starting"
    READY = "ready"
    SUSPENDED = "suspended"
    FAILED = "failed"
    STOPPING = "stopping"


@dataclass(frozen=True)
class Cluster:
    """Describes a long-lived cluster."""

    name: str
    state: ClusterState
    shape: str = ""  # such as "head + 2 workers × 1 GPU"
    activity: str = ""  # why the cluster is not ready
    link: str = ""  # the dashboard's URL
    nodes: tuple[str, ...] = ()  # one line of description for each node
    ours: bool = True  # made by jupyter-dtrain


class Backend(ABC, Generic[OptionsT]):
    """Starts one agent on each of a job's nodes, and brings their output back."""

    Options: ClassVar[type[Any]]  # a dataclass whose fields are declared with `spec.flags.flag`
    supported_flags: ClassVar[frozenset[str]] = frozenset()  # the `OPTIONAL_FLAGS` that the backend uses
    roles: ClassVar[frozenset[str]] = frozenset({"primary", "worker", "parameter-server", "evaluator"})
    ignores_unsupported: ClassVar[bool] = False  # unsupported flags and roles get a note, not a refusal
    default_timeout: ClassVar[float | None] = 24 * 3600
    remote: ClassVar[bool] = True  # bundles get a load check, and the SDK stays out of the kernel
    stops_by_itself: ClassVar[bool] = False  # all nodes stop once one has failed, with no `cancel`
    seconds_to_save: ClassVar[float] = 5  # how long a stopped node may take to send its files
    engine: ClassVar[str | None] = None  # "ray" or "dask", if the backend is a cluster of that framework
    audience: ClassVar[tuple[str, ...]] = ()  # the options that say which server a credential is for
    brings_mpi: ClassVar[bool] = False  # the default image has an MPI launcher
    poll_seconds: float = 5

    def __init__(self, options: OptionsT) -> None:
        self.options = options

    # Planning runs in the kernel: no side effect, no network and no SDK.

    def fill_in(self, spec: JobSpec, pools: Sequence[Pool]) -> tuple[Pool, ...]:
        """Returns the pools with the backend's defaults. Raises `Refused` with every problem it finds."""
        return tuple(pools)

    def layout(self, pools: Sequence[Pool], framework: str) -> NodeLayout:
        """Turns the pools into nodes. By default a node runs one process for each GPU."""
        return NodeLayout(
            tuple(
                Node(pool.role, pool.procs or gpus or 1, gpus=gpus)
                for pool in pools
                for gpus in [pool.accelerator.gpus if pool.accelerator else 0]
                for _ in range(pool.replicas)
            )
        )

    def python(self, spec: JobSpec, pools: Sequence[Pool], framework: str) -> NodePython:
        """Returns what is known about the Python that the nodes will run."""
        return NodePython()

    def place_data(self, path: str, source: str, mount: bool) -> Source:
        """Returns how `source`, a local path or a URI, reaches `path` on a node. May raise `Refused`."""
        if "://" not in source and not Path(source).exists():
            raise Refused(f"there is no {source} on this machine. Check the path.")
        return Source.here(source)

    @abstractmethod
    def plan(self, paths: AttemptPaths, plan_input: PlanInput) -> Request:
        """Returns the request that `submit` will get and `--dry-run` prints. May raise `Refused`."""

    def plan_notes(self, plan_input: PlanInput) -> PlanNotes:
        """Returns notes and warnings about the job. May raise `Refused`."""
        return PlanNotes()

    # The next methods run in the follower. A `Refused` from `submit` fails the job. Any other error counts as
    # lost contact, and the call is made again.

    @abstractmethod
    def submit(
        self, paths: AttemptPaths, request: Request, secrets: Mapping[str, str], progress: ProgressFn
    ) -> None:
        """Starts an agent on each node. Called only after `status` has returned None."""

    @abstractmethod
    def status(self, paths: AttemptPaths, request: Request) -> Status | None:
        """Returns the attempt's status, or None if the backend has no job with the id `paths.id`."""

    def read(self, paths: AttemptPaths, request: Request) -> None:
        """Brings `paths.out` up to date with what the agents have written, unless `status` does that."""

    @abstractmethod
    def cancel(self, paths: AttemptPaths, request: Request, *, force: bool = False) -> None:
        """Asks the agents to stop, or with `force` kills them. May be called more than once."""

    def ask_for_stacks(self, paths: AttemptPaths, request: Request, name: str) -> None:
        """Makes the empty file `asks/<name>` appear in each agent's output folder."""
        raise Refused("This backend can't reach a running job's ranks.")

    def release(self, paths: AttemptPaths, request: Request) -> None:
        """Tears down what was made for this attempt alone, once it is fully read or its `submit` is refused.

        May be called more than once. Neither `status` nor `read` is called afterwards.
        """

    # The next methods run in a short-lived process.

    @abstractmethod
    def diagnose(self, spec: JobSpec) -> list[Check]:
        """Returns the checks that `doctor` prints."""

    @abstractmethod
    def delete(self, paths: AttemptPaths, request: Request) -> None:
        """Removes what a finished attempt has left on the backend. May be called more than once."""


@runtime_checkable
class SupportsCatalogue(Protocol):
    """A backend that lists its machines, so that the panel can offer them in place of free fields."""

    def catalogue(self, role: str) -> Sequence[MachineType]:
        """Returns the machines for a pool of this role, the smallest first. Runs in the kernel."""


@runtime_checkable
class SupportsDiscovery(Protocol):
    """A backend whose jobs can be listed and followed from other machines."""

    def discover(self, job_id: str | None) -> list[dict[str, Any]]:
        """Returns recent attempts, or `job_id`'s, with `record`, `state`, `started_at` and `ended_at`."""

    def adopt(self, paths: AttemptPaths, request: Request) -> None:
        """Fetches the bundle and the launch file of an attempt that `discover` has found."""


@runtime_checkable
class SupportsModels(Protocol):
    """A backend with a model registry, for the verb `register`."""

    def register_model(self, paths: AttemptPaths, request: Request, choices: Mapping[str, str]) -> str:
        """Puts the job's model into the registry, and returns its name there."""

    def delete_models(self, paths: AttemptPaths, request: Request) -> list[str]:
        """Removes the job's registered models, and returns their names."""


@runtime_checkable
class SupportsClusters(Protocol):
    """A backend with long-lived clusters, for the verb `cluster`. The first two methods run in the kernel."""

    def plan_cluster(self, name: str, spec: JobSpec, pools: Sequence[Pool]) -> Request:
        """Returns the request that `cluster_up` will get and `--dry-run` prints."""

    def cluster_options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the options with which the sidebar finds the clusters again, from any folder."""
        return {key: value for key, value in given.items() if key != "cluster"}

    def cluster_up(
        self, request: Request, secrets: Mapping[str, str], wait: bool, progress: ProgressFn
    ) -> Cluster:
        """Creates the cluster. With `wait`, blocks until it is ready, and reports what it is waiting for."""

    def clusters(self, name: str | None) -> list[Cluster]:
        """Returns all clusters, or the named one with its nodes. Raises `Refused` for an unknown name."""

    def cluster_down(self, name: str, progress: ProgressFn) -> None:
        """Removes the cluster."""


@dataclass(frozen=True)
class Sdk:
    """Describes the SDK that a backend needs."""

    title: str  # such as "Oracle's SDK"
    distribution: str  # the package whose version `doctor` shows
    modules: tuple[str, ...]
    install_command: str

    def is_installed(self) -> bool:
        """Tells whether all the SDK's modules are installed, without importing them."""
        try:
            return all(map(find_spec, self.modules))
        except ImportError:  # a parent package, such as `google.cloud`, is missing too
            return False


class BackendAttempt(ABC):
    """Runs one attempt for a `LazyBackend`. Each method implements the `Backend` method of the same name."""

    @abstractmethod
    def submit(self, secrets: Mapping[str, str], progress: ProgressFn) -> None: ...

    @abstractmethod
    def status(self) -> Status | None: ...

    @abstractmethod
    def cancel(self, force: bool) -> None: ...

    @abstractmethod
    def ask_for_stacks(self, name: str) -> None: ...

    @abstractmethod
    def delete(self) -> None: ...

    def read(self) -> None:  # noqa: B027
        """Does nothing, for an attempt whose `status` also downloads."""

    def release(self) -> None:  # noqa: B027
        """Does nothing, unless something was made for this attempt alone."""

    def adopt(self) -> None:
        raise NotImplementedError  # only attempts that `discover` can find implement this method


class LazyBackend(Backend[OptionsT], SupportsDiscovery):
    """Plans jobs, and delegates each attempt to a `BackendAttempt` that --help and the kernel never load."""

    name: ClassVar[str]  # the value of --backend
    sdk: ClassVar[Sdk | None] = None

    def __init__(self, options: OptionsT) -> None:
        super().__init__(options)
        self._attempts: dict[AttemptPaths, BackendAttempt] = {}

    @abstractmethod
    def open_attempt(self, paths: AttemptPaths, request: Request) -> BackendAttempt:
        """Returns the object that runs the attempt. Called once per attempt. Import the SDK here."""

    @abstractmethod
    def checks(self, spec: JobSpec) -> Iterable[Check]:
        """Returns what `doctor` checks once the SDK is known to be installed."""

    def require_sdk(self) -> None:
        if (sdk := self.sdk) and not sdk.is_installed():
            raise Refused(f"The {self.name} backend needs {sdk.title}. Install it: {sdk.install_command}")

    def plan_notes(self, plan_input: PlanInput) -> PlanNotes:
        if not plan_input.dry_run:
            self.require_sdk()
        return PlanNotes()

    def diagnose(self, spec: JobSpec) -> list[Check]:
        from importlib.metadata import version

        if not (sdk := self.sdk):
            return list(self.checks(spec))
        if not sdk.is_installed():
            return [Check("SDK", "not installed", sdk.install_command)]
        return [Check("SDK", f"{sdk.distribution} {version(sdk.distribution)}"), *self.checks(spec)]

    def submit(
        self, paths: AttemptPaths, request: Request, secrets: Mapping[str, str], progress: ProgressFn
    ) -> None:
        self._attempt(paths, request).submit(secrets, progress)

    def status(self, paths: AttemptPaths, request: Request) -> Status | None:
        return self._attempt(paths, request).status()

    def read(self, paths: AttemptPaths, request: Request) -> None:
        self._attempt(paths, request).read()

    def cancel(self, paths: AttemptPaths, request: Request, *, force: bool = False) -> None:
        self._attempt(paths, request).cancel(force)

    def ask_for_stacks(self, paths: AttemptPaths, request: Request, name: str) -> None:
        self._attempt(paths, request).ask_for_stacks(name)

    def release(self, paths: AttemptPaths, request: Request) -> None:
        self._attempt(paths, request).release()

    def delete(self, paths: AttemptPaths, request: Request) -> None:
        self._attempt(paths, request).delete()

    def adopt(self, paths: AttemptPaths, request: Request) -> None:
        self._attempt(paths, request).adopt()

    def _attempt(self, paths: AttemptPaths, request: Request) -> BackendAttempt:
        if paths not in self._attempts:
            self._attempts[paths] = self.open_attempt(paths, request)
        return self._attempts[paths]


def bare_record(
    job_id: str, name: str, submitted_at: float, backend: str, request: Request
) -> dict[str, Any]:
    """Returns a minimal record for `discover`, for a job whose own record is not available."""
    known = {"id": job_id, "name": name, "submitted_at": submitted_at, "backend": backend, "request": request}
    unknown = dict.fromkeys(("python", "backend_class", "framework", "shape"), "")
    return {**known, **unknown, "origin": {"folder": ""}, "options": {}, "format": 1}
