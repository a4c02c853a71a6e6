"""Helps a batch backend to fill in pools and to render its request. It runs in the kernel."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...spec import JobSpec, Pool
from ...spec.accelerator import Accelerator
from ..base import PlanInput

GIB = 1 << 30
_TIMEOUT_MARGIN = 900  # seconds
_PORTS = range(20_000, 30_000)  # below Linux's ephemeral ports


@dataclass(frozen=True)
class FixedMachine:
    """Describes a row of a machine table, on a platform where the machine decides the accelerator."""

    name: str
    cpus: int
    memory: int  # GiB
    accelerator: Accelerator | None = None

    def has(self, wanted: Accelerator | None) -> bool:
        if not (wanted and self.accelerator):
            return wanted == self.accelerator
        return wanted.count == self.accelerator.count and wanted.type in ("gpu", self.accelerator.type)


def is_large_enough(cpus: int, memory_gib: float, pool: Pool) -> bool:
    wanted_cpus, wanted_memory = (need.request if need else 0 for need in (pool.cpus, pool.memory))
    return cpus >= wanted_cpus and memory_gib * GIB >= wanted_memory


def fill_each(
    spec: JobSpec, pools: Sequence[Pool], fill_in: Callable[[Pool], Pool], platform: str
) -> tuple[list[Pool], list[str]]:
    """Returns the pools that `fill_in` accepts, and a problem for each `ValueError` that it raises."""
    filled, problems = [], []
    for pool in pools:
        try:
            filled.append(fill_in(pool))
        except ValueError as error:
            is_named = any(each.role == pool.role for each in spec.pools)
            problems.append(f"{f'--pool {pool.role}' if is_named else f'On {platform}'}: {error}")
    return filled, problems


def warn_of_mixed_gpus(framework: str, pools: Sequence[Pool]) -> Iterator[str]:
    if framework == "torch" and len({bool(pool.accelerator) for pool in pools}) > 1:
        yield "Only some ranks have a GPU. All ranks train, at the slowest's pace, and NCCL can't join them."


def time_limit(plan_input: PlanInput) -> int:
    """Returns the platform's limit in seconds. The agents' deadline is earlier, so that they can save."""
    return math.ceil(plan_input.launch.timeout or 0) + _TIMEOUT_MARGIN


def leader_port(attempt_id: str) -> int:
    """Returns a port for node 0, on a platform that reserves none. Jobs that share a host rarely collide."""
    return _PORTS[zlib.crc32(attempt_id.encode()) % len(_PORTS)]


def write_interval(poll_seconds: float) -> str:
    """Returns a node's --every, which is short enough that each poll finds what is new."""
    return f"{poll_seconds * 0.4:g}"


def present(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the fields that are not empty."""
    return {name: value for name, value in fields.items() if value}
