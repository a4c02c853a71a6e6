"""The seam between a job and the place where it runs. See docs/internals/writing-a-backend.md."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from ..errors import Refused
from ..runtime.protocol.launch import Launch, Node, Source
from ..spec import JobSpec, Pool
from ..spec.accelerator import Accelerator

OptionsT = TypeVar("OptionsT")
Request = dict[str, Any]  # the backend's own description of a job; keys with a leading _ are not shown
ProgressFn = Callable[[str], object]  # shows what is going on, and raises once the job has been cancelled

RECORD = "job.json"  # beside the launch file


@dataclass(frozen=True)
class AttemptPaths:
    """A job as its backend knows it."""

    id: str
    bundle: Path
    launch: Path  # the file that each agent is given
    out: Path  # where the agents' output must arrive
    private: Path  # for the backend's own use
    cache: Path  # the same, but shared by all jobs
    attempt: int = 0  # each has its own id, bundle, launch file and private folder, and all share `out`

    @property
    def job_id(self) -> str:
        """The same for all attempts."""
        return self.id.rpartition("-")[0] if self.attempt else self.id


@dataclass(frozen=True)
class PlanInput:
    """What a backend plans from."""

    name: str
    spec: JobSpec
    pools: tuple[Pool, ...]
    launch: Launch
    dry_run: bool = False


@dataclass(frozen=True)
class PlanNotes:
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class NodeLayout:
    nodes: tuple[Node, ...]
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class MachineType:
    """A machine, with one of the accelerators that it takes, or with none."""

    machine: str
    accelerator: Accelerator | None = None
    size: str = ""  # such as "4 cores, 15 GiB"


@dataclass(frozen=True)
class NodePython:
    """What is known beforehand of the nodes' Python."""

    version: tuple[int, int] | None = None
    interpreter: str | None = None  # if it is on this machine
    is_kernels: bool = False  # so it has the kernel's packages already
    is_users: bool = False  # so its packages are compared with the kernel's, and stay as they are
    keep: tuple[str, ...] = ()  # distributions that the nodes themselves depend on


@dataclass(frozen=True)
class Status:
    over: bool = False  # nothing of the job runs, or will
    gone: Mapping[int, str] = field(default_factory=dict)  # nodes whose agent has exited, and how
    activity: str = ""  # such as "queued"
    error: str = ""  # a failure that no agent could report, such as a quota; after its first line, advice
    cancelled: bool = False  # by anyone, such as in the vendor's console
    link: str = ""  # to the job in that console
    details: Mapping[str, str] = field(default_factory=dict)  # of its machines, for the verb `status`
    interrupted: bool = False  # the `error` is a preemption or a machine's fault, so --retries tries again

    def cancelling(self) -> Status:
        return replace(self, cancelled=True)


@dataclass(frozen=True)
class Check:
    subject: str
    finding: str
    fix: str = ""  # given only where something is wrong


@dataclass(frozen=True)
class Cluster:
    """A long-lived one."""

    name: str
    state: str  # starting, ready, suspended, failed or stopping
    shape: str = ""  # such as "head + 2 workers × 1 GPU"
    activity: str = ""  # why it is not ready
    link: str = ""  # to its dashboard
    nodes: tuple[str, ...] = ()  # a line on each
    ours: bool = True  # made by jupyter-dtrain


def bare_record(
    job_id: str, name: str, submitted_at: float, backend: str, request: Request
) -> dict[str, Any]:
    """For `discover`, where a job's own record is not to be had."""
    known = {"id": job_id, "name": name, "submitted_at": submitted_at, "backend": backend, "request": request}
    unknown = dict.fromkeys(("python", "backend_class", "framework", "shape"), "")
    return {**known, **unknown, "origin": {"folder": ""}, "options": {}, "format": 1}


class Backend(ABC, Generic[OptionsT]):
    Options: ClassVar[type[Any]]  # a dataclass whose fields are declared with `spec.flags.flag`
    honours: ClassVar[frozenset[str]] = frozenset()  # of `OPTIONAL`, the keys that it acts on
    roles: ClassVar[frozenset[str]] = frozenset({"primary", "worker", "parameter-server", "evaluator"})
    ignores_the_rest: ClassVar[bool] = False  # with a note, where any other backend refuses the job
    default_timeout: ClassVar[float | None] = 24 * 3600
    poll_seconds: ClassVar[float] = 5
    remote: ClassVar[bool] = True  # so a bundle gets a trial load, and its SDK stays out of the kernel
    stops_by_itself: ClassVar[bool] = False  # all nodes, once one of them has failed
    seconds_to_save: ClassVar[float] = 5  # that a stopped node has for its files
    engine: ClassVar[str | None] = None  # the framework whose cluster it is
    audience: ClassVar[tuple[str, ...]] = ()  # the options that say which server gets a credential
    brings_mpi: ClassVar[bool] = False  # in its default image
    keeps_clusters: ClassVar[bool] = False  # so it has the methods of the verb `cluster`

    OPTIONAL = (
        "machine",
        "accelerator",
        "cpus",
        "memory",
        "disk",
        "spot",
        "image",
        "topology",
        "secret reference",
        "package",
        "image_repo",
        "dockerfile",
        "staging",
    )

    def __init__(self, options: OptionsT) -> None:
        self.options = options

    # In the kernel: no side effect, no network and no SDK.

    def catalogue(self, role: str) -> Sequence[MachineType]:
        """What the panel lists for a pool, the smallest first. With no offers, it has free fields."""
        return ()

    def fill_in(self, spec: JobSpec, pools: Sequence[Pool]) -> tuple[Pool, ...]:
        """The pools with the backend's defaults. Raises `Refused` for all that the backend would refuse."""
        return tuple(pools)

    def layout(self, pools: Sequence[Pool], framework: str) -> NodeLayout:
        """The nodes that these pools come to."""
        return NodeLayout(
            tuple(
                Node(pool.role, pool.procs or gpus or 1, gpus=gpus)
                for pool in pools
                for gpus in [pool.accelerator.gpus if pool.accelerator else 0]
                for _ in range(pool.replicas)
            )
        )

    def python(self, spec: JobSpec, pools: Sequence[Pool], framework: str) -> NodePython:
        return NodePython()

    def place_data(self, path: str, source: str, mount: bool) -> Source:
        """How a path of this machine, or a URI, gets to `path` on a node. Raises `Refused` if it can't."""
        if "://" not in source and not Path(source).exists():
            raise Refused(f"there is no {source} on this machine. Check the path.")
        return Source.here(source)

    @abstractmethod
    def plan(self, site: AttemptPaths, brief: PlanInput) -> Request:
        """What `submit` will be given, and `--dry-run` prints. Raises `Refused` for a job that can't run."""

    def remarks(self, brief: PlanInput) -> PlanNotes:
        return PlanNotes()

    # In the follower. A `Refused` from `submit` fails the job. Any other error counts as lost contact,
    # and the call is made again.

    @abstractmethod
    def submit(
        self, site: AttemptPaths, request: Request, secrets: Mapping[str, str], say: ProgressFn
    ) -> None:
        """Start an agent on each node. Called only after `status` has returned None."""

    @abstractmethod
    def status(self, site: AttemptPaths, request: Request) -> Status | None:
        """None if the backend has never heard of `site.id`."""

    @abstractmethod
    def read(self, site: AttemptPaths, request: Request) -> None:
        """Bring `site.out` up to date with what the agents have written."""

    @abstractmethod
    def cancel(self, site: AttemptPaths, request: Request, *, force: bool = False) -> None:
        """Ask the agents to stop; with `force`, end them. May be called more than once."""

    def ask_for_stacks(self, site: AttemptPaths, request: Request, name: str) -> None:
        """Make an empty file, `asks/<name>`, appear in each agent's output folder."""
        raise Refused("This backend can't reach a running job's ranks.")

    def release(self, site: AttemptPaths, request: Request) -> None:
        """Tear down what was made for this job alone. Called once all is read, or after a refused `submit`.

        May be called more than once, and neither `status` nor `read` is called afterwards.
        """

    # In a short-lived process.

    @abstractmethod
    def diagnose(self, spec: JobSpec) -> list[Check]:
        """What `doctor` says."""

    @abstractmethod
    def delete(self, site: AttemptPaths, request: Request) -> None:
        """Remove what a finished job has left on the backend. May be called more than once."""

    def discover(self, job_id: str | None) -> list[dict[str, Any]]:
        """Recent jobs from any machine, or that one: each a `record`, `state`, `started_at`, `ended_at`."""
        return []

    def adopt(self, site: AttemptPaths, request: Request) -> None:
        """Fetch the bundle and the launch file of a job that `discover` has found."""
        raise NotImplementedError

    def register(self, site: AttemptPaths, request: Request, choices: Mapping[str, str]) -> str:
        """Put the job's model into the backend's registry, and return its name there."""
        raise Refused(f"Job {site.id} ran on a backend with no model registry. `download` gets its files.")

    def unregister(self, site: AttemptPaths, request: Request) -> list[str]:
        """Remove the job's registered models, and return their names."""
        return []

    # With `keeps_clusters`. The plan is made in the kernel, and the rest in a short-lived process.

    def plan_cluster(self, name: str, spec: JobSpec, pools: Sequence[Pool]) -> Request:
        """What `cluster_up` will be given, and `--dry-run` prints."""
        raise NotImplementedError

    def place_of_clusters(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """From the options as `given`, those by which the sidebar finds the clusters from any folder."""
        return {key: value for key, value in given.items() if key != "cluster"}

    def cluster_up(
        self, request: Request, secrets: Mapping[str, str], wait: bool, say: ProgressFn
    ) -> Cluster:
        """With `wait`, it returns once the cluster is ready, and till then says why it is not."""
        raise NotImplementedError

    def clusters(self, name: str | None) -> list[Cluster]:
        """All, or that one with its nodes. Raises `Refused` if there is none of that name."""
        raise NotImplementedError

    def cluster_down(self, name: str, say: ProgressFn) -> None:
        raise NotImplementedError
