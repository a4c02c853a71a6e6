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
from ...runtime.system.machine import usable_cores
from ...spec.values import format_size
from ..plan import Plan
from .limits import DATA_VARIABLE
from .sandbox import Sandbox

_RANKS = 2
_MOST_FILES = 100_000
_STOP_GRACE = 1  # seconds, after a failure
_GPUS = "CUDA_VISIBLE_DEVICES"
# How a process finds this machine's programs, libraries and network. None says anything of the job.
_NEEDED = re.compile(
    r"PATH|(DY)?LD_LIBRARY_PATH|PYTHON(PATH|HOME|NOUSERSITE)|CUDA_HOME|LANG|LC_\w+|TZ|USER|LOGNAME"
    r"|(?i:(HTTPS?|ALL|NO)_PROXY)|SSL_CERT_(FILE|DIR)|(REQUESTS|CURL)_CA_BUNDLE|HF_HUB_OFFLINE"
)
_PRECAUTIONS = {
    "DTRAIN_REHEARSAL": "1",
    "PYTHONDONTWRITEBYTECODE": "1",  # into the bundle
    # A cloud's machine would lend its own identity.
    "NO_GCE_CHECK": "true",
    "AWS_EC2_METADATA_DISABLED": "true",
    # A `!pip install` is meant for the nodes.
    "PIP_DRY_RUN": "1",
    "PIP_NO_INDEX": "1",
}


class CannotRehearse(Exception):
    """Its argument says why the job must not run here at all."""


@dataclass(frozen=True)
class ScaledJob:
    folder: Path
    python: str
    launch: Launch
    env: dict[str, str] = dataclasses.field(repr=False)  # the agents'
    has_gpus: bool
    absent_data: dict[str, str]  # why, by path in the job


def set_stage(plan: Plan, theatre: Sandbox, most_data: int) -> ScaledJob:
    real, config = plan.launch, plan.config
    nodes = _scale_down(real)
    gpus = visible_gpus() if gets_gpus(plan) else []
    shares = _share_out(gpus, nodes)
    cores = max(1, usable_cores() // len(nodes))
    data, absent_data = _copy_data(plan, theatre, most_data)
    launch = dataclasses.replace(
        real,
        job_id=theatre.id,
        nodes=tuple(
            dataclasses.replace(node, cores=cores, env={_GPUS: share})
            for node, share in zip(nodes, shares, strict=True)
        ),
        attached=False,
        env={name: value for name, value in real.env.items() if name not in (_GPUS, *real.output_folders)},
        secret_names=tuple(config.variables.secrets),
        setup=(),
        packages=Packages(),
        data=data,
        timeout=None,
        limits=dataclasses.replace(real.limits, stop_grace=_STOP_GRACE),
        retries=0,
    )
    python = config.backend.python(config.spec, config.pools, real.framework).interpreter or sys.executable
    env = {**_bare_environment(theatre.folder), **config.variables.secrets}
    return ScaledJob(theatre.folder, python, launch, env, any(shares), absent_data)


def gets_gpus(plan: Plan) -> bool:
    asked = any(pool.accelerator and pool.accelerator.gpus for pool in plan.config.pools)
    return asked or any(node.env.get(_GPUS) for node in plan.launch.nodes)


def _scale_down(launch: Launch) -> list[Node]:
    """Two ranks, on two nodes if the job has several, and more only so that each role has one."""
    nodes = launch.nodes
    roles = [node.role for node in nodes]
    kept = [nodes[number] for number in sorted({*range(len(nodes))[:_RANKS], *map(roles.index, roles)})]
    if launch.framework in ENGINES:
        return [dataclasses.replace(node, workers=min(node.workers or _RANKS, _RANKS)) for node in kept]
    most = _RANKS if len(kept) == 1 else 1
    return [dataclasses.replace(node, procs=min(node.procs, most)) for node in kept]


def _share_out(gpus: Sequence[str], nodes: Sequence[Node]) -> list[str]:
    """Each rank gets a GPU of its own, or none does: NCCL refuses two on one."""
    counts = [node.procs or 1 for node in nodes]
    if len(gpus) < sum(counts):
        return [""] * len(nodes)
    free = iter(gpus)
    return [",".join(next(free) for _ in range(count)) for count in counts]


def _bare_environment(folder: Path) -> dict[str, str]:
    """Its home is empty, as a node's is, and so holds no login. Only downloaded models are shared."""
    home, temporary = folder / "home", folder / "tmp"
    home.mkdir()
    temporary.mkdir()
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    hub = os.path.join(os.environ.get("HF_HOME") or os.path.join(cache, "huggingface"), "hub")
    return {
        **{name: value for name, value in os.environ.items() if _NEEDED.fullmatch(name)},
        **_PRECAUTIONS,
        "HOME": str(home),
        "TMPDIR": str(temporary),
        "PYTHONUSERBASE": site.getuserbase(),
        "HF_HUB_CACHE": os.environ.get("HF_HUB_CACHE") or hub,
        "TORCH_HOME": os.environ.get("TORCH_HOME") or os.path.join(cache, "torch"),
        TOKEN_VARIABLE: os.urandom(32).hex(),
    }


def _copy_data(plan: Plan, theatre: Sandbox, most: int) -> tuple[dict[str, Source], dict[str, str]]:
    """What the nodes get, and why the rest is absent. Never the original, which the code may write to."""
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
            present[path] = Source(str(_copy(origin, theatre, number)))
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


def _copy(origin: str, theatre: Sandbox, number: int) -> Path:
    """Links are followed, since a write would go through one."""
    folder = theatre.folder / "data" / str(number)
    folder.mkdir(parents=True)
    copy = folder / os.path.basename(os.path.abspath(origin))
    if os.path.isdir(origin):
        own = shutil.ignore_patterns(theatre.folder.name)  # the data may be the folder of temporary files
        shutil.copytree(origin, copy, copy_function=_copy_if_plain, ignore=own)
    else:
        _copy_if_plain(origin, str(copy))
    return copy


def _copy_if_plain(source: str, target: str) -> None:
    if os.path.isfile(source):  # not a broken link, nor a pipe, which would block
        copy_file(source, target)
