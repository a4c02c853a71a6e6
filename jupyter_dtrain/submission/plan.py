"""Captures a program and plans its job. Nothing is written or launched, so this is also the dry run."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import capture
from ..backends.base import AttemptPaths, PlanInput, Request
from ..bundle import write_bundle
from ..bundle.packages import write_packages
from ..bundle.writer import Progress
from ..capture import Program
from ..capture.files.requirements import Requirements
from ..capture.syntax_check import check_syntax
from ..context import Origin
from ..errors import Refused
from ..runtime.libraries.worlds.shape import JobShape
from ..runtime.protocol.launch import ENGINES, Launch, Node, Packages
from ..runtime.system.gpus import VISIBLE_VARIABLE
from ..spec import Pool
from ..store.attempts import AttemptFolder
from ..store.store import JobStore, new_id
from ..wording import counted
from . import distribution, frameworks
from .config import JobConfig
from .data import mark_outputs
from .packages import check_launcher, choose_requirements

if TYPE_CHECKING:
    from .resume import Resumed

# Variables that are set on every backend, so that code written for Vertex or OCI can be tried locally.
_OUTPUT_FOLDERS = {
    "AIP_MODEL_DIR": "model",
    "AIP_CHECKPOINT_DIR": "checkpoints",
    "AIP_TENSORBOARD_LOG_DIR": "logs",
    "OCI__SYNC_DIR": "",
}


@dataclass(frozen=True)
class Plan:
    """Holds everything that is needed to record and launch a job."""

    store: JobStore
    config: JobConfig
    origin: Origin
    program: Program
    captured: capture.Captured
    requirements: Requirements
    name: str
    shape: str
    launch: Launch
    request: Request
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    why_not_distributed: str = ""  # given only for a job of several torch ranks
    resumed: Resumed | None = None
    round_trip: bool = False  # the job's changed variables and files return to the kernel

    def request_for(self, paths: AttemptPaths, launch: Launch) -> Request:
        """Returns the backend's request for this job under another id: a later attempt, or a trial."""
        config = self.config
        return config.backend.plan(paths, PlanInput(self.name, config.spec, config.pools, launch))

    def retry_requests(self) -> list[Request]:
        """Returns the requests of all later attempts. They are planned now, since a follower can't plan."""
        job, launch = self.store.folder(self.launch.job_id), self.launch
        return [
            self.request_for(AttemptFolder(job, number).paths, dataclasses.replace(launch, attempt=number))
            for number in range(1, launch.retries + 1)
        ]

    def receipt(self) -> list[str]:
        data = [
            f"{'copied' if source.copied else 'in place':<18}  {path} ← {source}"
            for path, source in self.launch.data.items()
        ]
        packages = [f"{'package':<18}  {line}" for line in self.requirements.listed()]
        resumed = self.resumed
        checkpoint = [f"{'checkpoint':<18}  of job {resumed.job.id}: {resumed.contents}"] if resumed else []
        return [*self.captured.receipt.lines(), *checkpoint, *data, *packages]

    def write_bundle(
        self, folder: Path, blobs: Path, progress: Progress | None, *, portable: bool = False
    ) -> str:
        """Writes the bundle and returns its digest. A `portable` bundle doesn't depend on the kernel."""
        digest = write_bundle(
            self.captured, folder, blobs, progress, compiled=not portable, entropy=not portable
        )
        digest += write_packages(self.requirements, folder)
        if self.config.control.sweep:  # a rehearsal runs the first trial
            self.captured.grid.write_trial(folder, 0)
        return digest + self.resumed.write(folder) if self.resumed else digest


def make_plan(
    store: JobStore, program: Program, config: JobConfig, origin: Origin, namespace: dict[str, Any]
) -> Plan:
    spec, variables = config.spec, config.variables
    resumed = _resumed(store, config, namespace)
    options = capture.Options(
        pull=spec.pulled,
        args=config.arguments,
        secrets=variables.secrets,
        capture=spec.capture,
        include=spec.include,
        exclude=spec.exclude,
        max_size=spec.max_size,
        external_paths=tuple(config.data),
        sweep=config.control.sweep,
        given_variables=(*variables.env, *variables.references),
        commands=(*spec.setup, *config.requirements.lines),
    )
    captured = capture.capture(program, options, namespace)
    variables = variables.with_passed(captured.passed)
    config = dataclasses.replace(config, variables=variables)

    framework = spec.framework or frameworks.framework_of(captured.packages, captured.references)
    spawns = framework == "torch" and frameworks.spawns_ranks(captured.references)
    _check_roles(config, framework)
    python = config.backend.python(spec, config.pools, framework)
    if python.version or python.interpreter:
        check_syntax(captured, python.version, python.interpreter)
    main_framework = frameworks.main_framework(framework, captured.packages)
    modules = {*captured.packages, *filter(None, [main_framework])}
    requirements = choose_requirements(config, modules, framework, python)
    attached = framework == config.backend.engine
    layout = config.backend.layout(config.pools, framework)
    nodes, notes = layout.nodes, [*config.notes, *layout.notes]
    if resumed:
        notes.append(f"It starts from the checkpoint of job {resumed.job.id} ({resumed.contents}).")
    if framework == "mpi" and not (spec.setup or requirements.lines):  # either may bring a launcher
        check_launcher(python, variables.env)
        is_chosen = python.is_users or spec.dockerfile or any(pool.image for pool in config.pools)
        if config.backend.remote and not (is_chosen or config.backend.brings_mpi):
            notes.append("The nodes need mpiexec, and may not have it. An --image or --setup can bring it.")
    if framework in ENGINES:
        nodes = _engine_nodes([dataclasses.replace(nodes[0], gpus=0)] if attached else nodes, config.pools)
    if spawns or framework == "tensorflow":
        nodes = tuple(dataclasses.replace(node, procs=1) for node in nodes)
        if spawns:
            notes.append("The code starts its own ranks, so each node runs it once.")
        elif any((pool.procs or 1) > 1 for pool in config.pools):
            notes.append("TensorFlow takes one process a node, so --procs was ignored. Use --nodes.")
    has_torch_ranks = distribution.has_torch_ranks(framework, nodes, captured)
    why_not_distributed = distribution.obstacle(program, config, captured) if has_torch_ranks else ""
    distributed = has_torch_ranks and not why_not_distributed
    if distributed:
        Refused.raise_for(distribution.absent_gpus(captured, nodes))
    elif why_not_distributed and spec.given().get("distribute"):
        notes.append(f"The job is not distributed, since {why_not_distributed}.")
    if framework != "none" and (sharing := [node for node in nodes if node.procs > node.gpus > 0]):
        user = "The job" if distributed else "Under torch, init_process_group() with no backend"
        notes.append(
            f"{sharing[0].procs} ranks share {counted(sharing[0].gpus, 'GPU')}, which NCCL refuses. {user} "
            "then uses Gloo, which is slower."
        )

    launch = Launch(
        job_id=new_id(),
        framework=framework,
        nodes=nodes,
        spawns_ranks=spawns,
        distributed=distributed,
        forks_ranks=spawns and frameworks.may_fork_ranks(captured.references),
        attached=attached,
        hide_rank_variables=framework == "none" and frameworks.uses_torch(captured.packages),
        env=variables.env,
        output_folders={
            name: folder for name, folder in _OUTPUT_FOLDERS.items() if name in captured.words_in_code
        },
        secret_names=(*variables.secrets, *variables.references),
        setup=spec.setup,
        packages=Packages(
            pins=requirements.pins,
            install_pins=not python.is_users,
            asked=tuple(requirements.lines),
            keep=python.keep,
            accelerators=() if python.is_kernels else _accelerators(config, nodes),
            main_framework=main_framework,
        ),
        data=mark_outputs(config.data, captured.effects.outputs),
        elsewhere=captured.paths_written_outside(config.data) if config.backend.remote else (),
        timeout=spec.timeout or config.backend.default_timeout,
        limits=config.limits,
        retries=spec.retries,
        unmasked_names=variables.unmasked,
        optional_names=variables.optional,
    )
    name = spec.name or _default_name(program, origin)
    plan_input = PlanInput(name, spec, config.pools, launch, config.control.dry_run)
    plan_notes = config.backend.plan_notes(plan_input)
    gpus = any(pool.accelerator and pool.accelerator.gpus for pool in config.pools)
    return Plan(
        store=store,
        config=config,
        origin=origin,
        program=program,
        captured=captured,
        requirements=requirements,
        name=name,
        shape=_shape(launch),
        launch=launch,
        request=config.backend.plan(store.folder(launch.job_id).paths, plan_input),
        notes=(*notes, *plan_notes.notes),
        warnings=(
            *config.warnings,
            *captured.warnings,
            *requirements.warnings,
            *plan_notes.warnings,
            *_retry_warnings(config, launch, captured),
            *captured.check(launch.world_size, framework, gpus, distributed, _library_shape(config, launch)),
        ),
        why_not_distributed=why_not_distributed,
        resumed=resumed,
    )


def _retry_warnings(config: JobConfig, launch: Launch, captured: capture.Captured) -> list[str]:
    resuming, place = captured.effects.resuming, ""
    if launch.framework == "none" and launch.world_size > 1:
        place = "where each rank trains by itself"
    elif launch.framework in ENGINES:
        place = "inside a Ray or Dask task"
    elif any(it.accelerator and it.accelerator.count and not it.accelerator.gpus for it in config.pools):
        place = "on TPUs"
    cause = resuming.why_not
    if resuming.is_by_library and place:
        cause = (
            f"a library's checkpoints are not resumed {place}. "
            "Save into dtrain.checkpoint_dir(), and load from there."
        )
    return [f"A retry would start over: {cause}"] if launch.retries and cause else []


def _resumed(store: JobStore, config: JobConfig, namespace: dict[str, Any]) -> Resumed | None:
    if config.control.resume is None:
        return None
    from ..client.job import Job
    from . import resume

    bound = namespace.get(config.control.resume)
    return resume.find(store, config, bound.id if isinstance(bound, Job) else config.control.resume)


def _accelerators(config: JobConfig, nodes: Sequence[Node]) -> tuple[str, ...]:
    """Returns the accelerator types of the job's nodes, or none if it uses this machine's GPUs."""
    if any(VISIBLE_VARIABLE in node.env for node in nodes):
        return ()
    asked = [pool.accelerator for pool in config.pools if pool.accelerator and pool.accelerator.count]
    has_gpus = any(node.gpus for node in nodes)
    return tuple(sorted({each.type for each in asked if has_gpus or not each.gpus}))


def _library_shape(config: JobConfig, launch: Launch) -> JobShape | None:
    """Returns the shape that training libraries are given, or None if the job leaves them as they are."""
    asked = [pool.accelerator for pool in config.pools if pool.accelerator and pool.accelerator.count]
    if (
        launch.framework not in ("torch", "mpi")
        or launch.spawns_ranks
        or not all(each.gpus for each in asked)
    ):
        return None
    nodes = [node for node in launch.nodes if node.procs]
    has_gpus = any(node.gpus or node.env.get(VISIBLE_VARIABLE) for node in nodes)
    return JobShape(
        procs=tuple(node.procs for node in nodes),
        gpus=tuple(node.gpus for node in nodes),
        has_gpus=has_gpus or (None if config.backend.engine else False),  # a cluster may have some unasked
        shares_gpus=any(node.procs > node.gpus > 0 for node in nodes),
    )


def _engine_nodes(nodes: Sequence[Node], pools: Sequence[Pool]) -> tuple[Node, ...]:
    """Returns the nodes of a Ray or Dask job: the driver is the only rank, and --procs counts workers."""
    asked = {pool.role: pool.procs for pool in pools}
    return tuple(
        dataclasses.replace(node, procs=int(number == 0), workers=asked.get(node.role))
        for number, node in enumerate(nodes)
    )


def _check_roles(config: JobConfig, framework: str) -> None:
    if framework not in ("tensorflow", "none"):
        Refused.raise_for(
            f"--pool {pool.role}: {framework} has no such role. Leave it out, or give --framework tensorflow."
            for pool in config.pools
            if pool.role in ("parameter-server", "evaluator")
        )


def _default_name(program: Program, origin: Origin) -> str:
    match program:
        case capture.Cell():
            parts = (Path(origin.notebook).stem, "cell", program.number)
            name = "-".join(str(part) for part in parts if part)
        case capture.Call():
            name = getattr(program.function, "__name__", type(program.function).__name__)
        case capture.Script() | capture.Notebook():
            name = Path(program.path).stem
        case capture.Module():
            name = program.name
    return name[-100:]


def _shape(launch: Launch) -> str:
    nodes = launch.nodes
    if launch.framework in ENGINES:
        return "a driver on the cluster" if launch.attached else counted(len(nodes), "node")
    if all(node.role in ("primary", "worker") and node.procs == nodes[0].procs for node in nodes):
        return f"{counted(len(nodes), 'node')} × {counted(nodes[0].procs, 'proc')}"
    kinds = Counter((node.role, node.procs) for node in nodes)
    return " + ".join(
        counted(count, role) + (f" × {procs} procs" if procs > 1 else "")
        for (role, procs), count in kinds.items()
    )
