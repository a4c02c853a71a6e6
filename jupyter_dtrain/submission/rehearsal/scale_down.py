"""Scales a job down to this machine: few ranks, its own variables, and copies of its local data."""

from __future__ import annotations

import dataclasses
import os
import re
import shutil
import site
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...backends.host import visible_gpus
from ...runtime.protocol.launch import ENGINES, TOKEN_VARIABLE, Launch, Node, Packages, Source
from ...runtime.system.files import copy_file
from ...runtime.system.gpus import VISIBLE_VARIABLE
from ...runtime.system.machine import usable_cores
from ...spec.values import format_size
from ..plan import Plan
from .sandbox import Sandbox

DATA_VARIABLE = "DTRAIN_REHEARSAL_DATA"  # limits the bytes of local --data that are copied
_RANKS = 2
_MOST_FILES = 100_000
_STOP_GRACE = 1  # seconds, after a failure
# Variables that locate this machine's programs, libraries and network. None configures the job.
_NEEDED = re.compile(
    r"PATH|(DY)?LD_LIBRARY_PATH|PYTHON(PATH|HOME|NOUSERSITE)|CUDA_HOME|LANG|LC_\w+|TZ|USER|LOGNAME"
    r"|(?i:(HTTPS?|ALL|NO)_PROXY)|SSL_CERT_(FILE|DIR)|(REQUESTS|CURL)_CA_BUNDLE|HF_HUB_OFFLINE"
)
_SAFEGUARDS = {
    "DTRAIN_REHEARSAL": "1",
    "PYTHONDONTWRITEBYTECODE": "1",  # .pyc files would be written into the bundle
    # On a cloud VM, SDKs would otherwise sign in with the VM's identity.
    "NO_GCE_CHECK": "true",
    "AWS_EC2_METADATA_DISABLED": "true",
    # A `!pip install` is meant for the nodes.
    "PIP_DRY_RUN": "1",
    "PIP_NO_INDEX": "1",
}


class CannotRehearse(Exception):
    """Raised when the job must not run on this machine at all. The message says why."""


@dataclass(frozen=True)
class ScaledJob:
    folder: Path
    python: str
    launch: Launch
    env: dict[str, str] = dataclasses.field(repr=False)  # the agents' environment
    has_gpus: bool
    absent_data: dict[str, str]  # why data was not copied, by its path in the job


def scale_job(plan: Plan, sandbox: Sandbox, most_data: int) -> ScaledJob:
    real, config = plan.launch, plan.config
    nodes = _fewer_nodes(real)
    gpus = visible_gpus() if gets_gpus(plan) else []
    assigned = _assign_gpus(gpus, nodes)
    cores = max(1, usable_cores() // len(nodes))
    data, absent_data = _copy_data(plan, sandbox, most_data)
    left_out = (VISIBLE_VARIABLE, *real.output_folders)
    launch = dataclasses.replace(
        real,
        job_id=sandbox.id,
        nodes=tuple(
            dataclasses.replace(node, cores=cores, env={VISIBLE_VARIABLE: own})
            for node, own in zip(nodes, assigned, strict=True)
        ),
        attached=False,
        env={name: value for name, value in real.env.items() if name not in left_out},
        secret_names=tuple(config.variables.secrets),
        setup=(),
        packages=Packages(),
        data=data,
        timeout=None,
        limits=dataclasses.replace(real.limits, stop_grace=_STOP_GRACE),
        retries=0,
    )
    python = config.backend.python(config.spec, config.pools, real.framework).interpreter or sys.executable
    env = {**_bare_environment(sandbox.folder), **config.variables.secrets}
    return ScaledJob(sandbox.folder, python, launch, env, any(assigned), absent_data)


def gets_gpus(plan: Plan) -> bool:
    asked = any(pool.accelerator and pool.accelerator.gpus for pool in plan.config.pools)
    return asked or any(node.env.get(VISIBLE_VARIABLE) for node in plan.launch.nodes)


def _fewer_nodes(launch: Launch) -> list[Node]:
    """Returns the nodes to rehearse on: the first two and one of each role, with about two ranks in all."""
    nodes = launch.nodes
    roles = [node.role for node in nodes]
    kept = [nodes[number] for number in sorted({*range(len(nodes))[:_RANKS], *map(roles.index, roles)})]
    if launch.framework in ENGINES:
        return [dataclasses.replace(node, workers=min(node.workers or _RANKS, _RANKS)) for node in kept]
    most = _RANKS if len(kept) == 1 else 1
    return [dataclasses.replace(node, procs=min(node.procs, most)) for node in kept]


def _assign_gpus(gpus: Sequence[str], nodes: Sequence[Node]) -> list[str]:
    """Returns each node's GPUs: one for each rank, or none at all, since NCCL refuses to share a GPU."""
    counts = [node.procs or 1 for node in nodes]
    if len(gpus) < sum(counts):
        return [""] * len(nodes)
    free = iter(gpus)
    return [",".join(next(free) for _ in range(count)) for count in counts]


def _bare_environment(folder: Path) -> dict[str, str]:
    """Returns an environment with an empty home and no logins, as on a node. Model caches are shared."""
    home, temporary = folder / "home", folder / "tmp"
    home.mkdir()
    temporary.mkdir()
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    hub = os.path.join(os.environ.get("HF_HOME") or os.path.join(cache, "huggingface"), "hub")
    return {
        **{name: value for name, value in os.environ.items() if _NEEDED.fullmatch(name)},
        **_SAFEGUARDS,
        "HOME": str(home),
        "TMPDIR": str(temporary),
        "PYTHONUSERBASE": site.getuserbase(),
        "HF_HUB_CACHE": os.environ.get("HF_HUB_CACHE") or hub,
        "TORCH_HOME": os.environ.get("TORCH_HOME") or os.path.join(cache, "torch"),
        TOKEN_VARIABLE: os.urandom(32).hex(),
    }


def _copy_data(plan: Plan, sandbox: Sandbox, most: int) -> tuple[dict[str, Source], dict[str, str]]:
    """Copies local data, since the code may write to it. Returns the copies, and why the rest is absent."""
    origins = {**plan.config.spec.data, **plan.config.spec.mount}
    present, absent, room = {}, {}, most
    for number, path in enumerate(plan.launch.data):
        origin = origins[path]
        if os.path.isabs(path) and os.path.lexists(path):
            raise CannotRehearse(f"its code could write to the real {path}. Give that data a relative path")
        if "://" in origin:
            absent[path] = f"is only at {origin}"
        elif os.path.isabs(path):
            absent[path] = "has a path that only a node can make"
        elif (size := _size_within(origin, room)) is None:
            absent[path] = (
                f"is too large to copy, past {format_size(most)} ({DATA_VARIABLE}) or {_MOST_FILES:,} files"
            )
        else:
            room -= size
            present[path] = Source(str(_copy(origin, sandbox, number)))
    return present, absent


def _size_within(origin: str, room: int) -> int | None:
    total = 0
    for count, path in enumerate(_entries(origin)):
        total += os.path.getsize(path) if os.path.isfile(path) else 0
        if total > room or count > _MOST_FILES:
            return None
    return total


def _entries(origin: str) -> Iterator[str]:
    yield origin
    for parent, folders, files in os.walk(origin, followlinks=True):
        yield from (os.path.join(parent, name) for name in (*folders, *files))


def _copy(origin: str, sandbox: Sandbox, number: int) -> Path:
    """Copies a file or a folder. Links are followed, or a write would reach the original through one."""
    folder = sandbox.folder / "data" / str(number)
    folder.mkdir(parents=True)
    copy = folder / os.path.basename(os.path.abspath(origin))
    if os.path.isdir(origin):
        own = shutil.ignore_patterns(sandbox.folder.name)  # the sandbox may be inside the data, as in /tmp
        shutil.copytree(origin, copy, copy_function=_copy_if_plain, ignore=own)
    else:
        _copy_if_plain(origin, str(copy))
    return copy


def _copy_if_plain(source: str, target: str) -> None:
    if os.path.isfile(source):  # skips broken links, and pipes, which would block
        copy_file(source, target)
