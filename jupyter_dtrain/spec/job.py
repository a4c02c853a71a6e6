"""Declares the flags of `submit`: `JobSpec` describes the job, and `Control` how it is submitted."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from . import grid, values
from .flags import flag, flags_of
from .pool import MOST_NODES, ROLES, Pool, Shape, pool

FRAMEWORKS = ("torch", "tensorflow", "jax", "mpi", "ray", "dask", "none")
PACKAGES = ("bundle", "sdist", "image")
MOST_RETRIES = 100


def _backend_option(item: Any) -> tuple[str, Any]:
    if not isinstance(item, tuple):
        raise ValueError('expected a mapping, such as {"python": "/usr/bin/python3"}.')
    return str(item[0]), item[1]


PULL_ALL, PULL_NONE = "all", "none"


@dataclass(frozen=True, init=False, repr=False)
class JobSpec(Shape):
    """Describes and validates a job. It takes the flags of `submit` as keywords.

    >>> JobSpec(nodes=2, accelerator="A100:2", env={"SEED": 1}, timeout="2h")
    """

    backend: str = flag("NAME", "Where the job runs. Default: local.", "local", group="where")
    nodes: int = flag(
        "N", "Machines, the primary included.", 1, parse=values.whole_number(1, MOST_NODES), group="shape"
    )
    pools: tuple[Pool, ...] = flag(
        "ROLE:KEY=VALUE,…",
        f"Add or refine a role: {', '.join(ROLES)}. "
        "Keys: replicas, topology, image, procs, machine, accelerator, cpus, memory, disk, spot.",
        name="pool",
        parse=pool,
        kind="list",
        adds=True,
        choices=ROLES,
        group="shape",
    )
    framework: str | None = flag(
        "NAME",
        f"{', '.join(FRAMEWORKS)}. Default: inferred from the code.",
        parse=values.one_of(FRAMEWORKS, aliases={"pytorch": "torch", "tf": "tensorflow", "horovod": "mpi"}),
        choices=FRAMEWORKS,
        group="how",
    )
    distribute: bool = flag(
        "",
        "Share each batch among the ranks, if torch code shows no sign of knowing about them. Default: true.",
        True,
        group="how",
    )
    capture: tuple[str, ...] = flag(
        "NAMES",
        "Variables to ship that the code does not visibly use.",
        parse=values.variable_name,
        kind="names",
        adds=True,
        group="what travels",
    )
    include: tuple[str, ...] = flag(
        "PATH", "Ship this file or folder too.", kind="list", path=True, adds=True, group="what travels"
    )
    exclude: tuple[str, ...] = flag(
        "GLOB", "Leave the files that match behind.", kind="list", adds=True, group="what travels"
    )
    max_size: int = flag(
        "SIZE",
        "Refuse a job that ships more, and leave behind a variable that gains more. Default: 2G.",
        2 << 30,
        parse=values.size,
        group="what travels",
    )
    package: str | None = flag(
        "FORM",
        f"How the job travels: {', '.join(PACKAGES)}. Default: the backend's quickest.",
        parse=values.one_of(PACKAGES),
        choices=PACKAGES,
        group="what travels",
    )
    image_repo: str | None = flag("REPO", "Where a built image is pushed.", group="environment")
    dockerfile: str | None = flag(
        "FILE", "Build the job's base image from this.", path=True, group="environment"
    )
    pip: tuple[str, ...] = flag(
        "REQ", "Add a package, as pip names it.", kind="list", adds=True, group="environment"
    )
    requirements: str | None = flag(
        "FILE", "Install these packages, in place of the kernel's versions.", path=True, group="environment"
    )
    setup: tuple[str, ...] = flag(
        "COMMAND",
        "A shell command, run once on each node before its ranks.",
        kind="list",
        group="environment",
    )
    env: Mapping[str, str] = flag(
        "K=V",
        "Set a variable.",
        parse=values.assignment,
        kind="mapping",
        adds=True,
        private=True,
        group="environment",
    )
    env_file: tuple[str, ...] = flag(
        "FILE", "Set the variables of a .env file.", kind="list", path=True, adds=True, group="environment"
    )
    secret: Mapping[str, str] = flag(
        "NAME[=REF]",
        "Pass a variable that is never stored, and is masked in logs.",
        parse=values.secret,
        kind="mapping",
        adds=True,
        private=True,
        group="environment",
    )
    staging: str | None = flag(
        "URI", "A folder in an object store, for the bundle and the outputs.", group="data"
    )
    data: Mapping[str, str] = flag(
        "PATH=SOURCE",
        "Make a file or folder available at PATH on every node, without putting it in the bundle.",
        parse=values.placement,
        kind="mapping",
        path=True,
        adds=True,
        group="data",
    )
    mount: Mapping[str, str] = flag(
        "PATH=SOURCE",
        "The same, but mounted where the backend can, and not copied.",
        parse=values.placement,
        kind="mapping",
        path=True,
        adds=True,
        group="data",
    )
    pull: tuple[str, ...] = flag(
        "NAMES",
        "Bind only these of rank 0's variables, and what shares objects with them. The other ranks keep "
        "them too, for `job.result`. `none` leaves the kernel and its folder untouched. Default: `all` for a "
        "cell or a function.",
        parse=values.variable_name,
        kind="names",
        group="results",
    )
    name: str | None = flag("NAME", "A name to find the job by.", parse=values.job_name, group="results")
    timeout: float | None = flag(
        "DURATION",
        "Fail the job after this long, such as 2h. Default: 24h, and no limit on local.",
        parse=values.positive_duration,
        group="control",
    )
    retries: int = flag(
        "N",
        "Start again, up to N times, after a lost node, a preemption or a killed rank.",
        0,
        parse=values.whole_number(0, MOST_RETRIES),
        group="control",
    )
    # The backend's own flags, which `submit` checks. On a command line or in TOML they are not nested.
    options: Mapping[str, Any] = flag("K=V", "", parse=_backend_option, kind="mapping", adds=True)

    @property
    def pulled(self) -> tuple[str, ...]:
        """Returns the names of the variables in `pull`, without the keywords `all` and `none`."""
        return tuple(name for name in self.pull if name not in (PULL_ALL, PULL_NONE))

    def resolved_pools(self) -> tuple[Pool, ...]:
        """Returns every pool that has nodes, in rank order, by applying `pools` on top of the shape flags."""
        shape = {name: value for name, value in self.given().items() if name in flags_of(Shape)}
        found: dict[str, dict[str, Any]] = {"primary": shape}
        if self.nodes > 1:
            found["worker"] = {**shape, "replicas": self.nodes - 1}
        inherited = {"worker": shape, "reduction-server": {}}  # other roles inherit only the job's image
        for each in self.pools:
            start = found.get(each.role, inherited.get(each.role, {"image": self.image}))
            found[each.role] = {**start, **each.given()}
        pools = (Pool(**{**found[role], "role": role}) for role in ROLES if role in found)
        return tuple(each for each in pools if each.replicas)


@dataclass(frozen=True)
class Control:
    """Holds the flags that steer one submit, and are not part of the job's description."""

    profile: str | None = flag("NAME", "Use [profiles.NAME] of dtrain.toml.", group="where")
    spec: Any = flag(
        "VAR_OR_FILE",
        "Use a JobSpec, a TOML file of flags, or a job file of `ads opctl`.",
        parse=lambda value: value,
        group="where",
    )
    as_: str | None = flag(
        "NAME", "Bind the Job, or the Sweep, to this variable.", parse=values.variable_name, group="results"
    )
    wait: bool | None = flag(
        "", "Wait for the job, and fail if it fails. The default outside a live notebook.", group="control"
    )
    detach: bool | None = flag("", "Return at once. The default in a live notebook.", group="control")
    dry_run: bool = flag("", "Show what would be launched, and launch nothing.", False, group="control")
    rehearse: bool = flag(
        "",
        "First run the job here for a few steps, and launch nothing if that fails.",
        False,
        group="control",
    )
    resume: str | None = flag(
        "JOB", "Start from that job's checkpoints.", parse=values.job_reference, group="control"
    )
    new: bool = flag("", "Launch even if the same job is already running.", False, group="control")
    sweep: tuple[grid.Axis, ...] = flag(
        "NAME=V1,V2",
        f"Run a job for each value. Several make a grid, of at most {grid.MOST_TRIALS} trials.",
        parse=grid.axes,
        kind="list",
        group="control",
    )
    max_parallel: int | None = flag(
        "N",
        "Trials of a sweep that may run at once. Default: 1.",
        parse=values.whole_number(1, grid.MOST_TRIALS),
        group="control",
    )

    @property
    def at_once(self) -> int:
        """Returns how many trials may run at once. By default a sweep uses no more machines than one job."""
        return self.max_parallel or 1

    def waits(self, by_default: bool) -> bool:
        if self.wait is None and self.detach is None:
            return by_default
        return not self.detach if self.wait is None else self.wait
