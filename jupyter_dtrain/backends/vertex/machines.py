"""Lists Vertex's machines and their accelerators. The table ages, so an unknown machine only warns."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ...spec import Pool
from ...spec.accelerator import Accelerator
from ...spec.values import suggest
from ..base import MachineType
from ..batch.planning import is_large_enough

DEFAULT = "n1-standard-4"
REDUCER = "n1-highcpu-16"
ANY_GPU = "L4"

API_NAMES = {
    **{name: f"NVIDIA_TESLA_{name}" for name in ("T4", "P4", "V100", "A100")},
    **{
        name: f"NVIDIA_{name.replace('-', '_')}"
        for name in ("A100-80GB", "L4", "B200", "GB200", "RTX-PRO-6000")
    },
    "H100": "NVIDIA_H100_80GB",
    "H100-MEGA-80GB": "NVIDIA_H100_MEGA_80GB",
    "H200": "NVIDIA_H200_141GB",
    "TPU-V2": "TPU_V2",
    "TPU-V3": "TPU_V3",
}
WITH_RDMA = ("H200", "B200", "GB200")
WITHOUT_PEERING = ("H100-MEGA-80GB", "H200", "B200")
# Compute Engine gives these machines only as Spot or by flex start. Vertex's manual states no such limit.
RARELY_ON_DEMAND = ("a3-highgpu-1g", "a3-highgpu-2g", "a3-highgpu-4g")
_HYPERDISK_ONLY = ("n4-", "g4-", "a3-ultragpu-", "a4-", "a4x-")
_FASTER_N1 = {("V100", 4): 50, ("V100", 8): 100, ("T4", 2): 50, ("T4", 4): 100}  # top bandwidth in Gbit/s
_RETIRED = {"K80": "T4", "P100": "T4"}
_NOT_OFFERED = {"n1-standard-1", "n1-standard-2", "n1-highcpu-2", "n1-highcpu-4", "n1-highcpu-8"}
_CPU_ONLY = re.compile(r"(e2|n2|n4|c2|m1)-(standard|highmem|highcpu|ultramem|megamem)-(\d+)")


@dataclass(frozen=True)
class Machine:
    name: str
    cpus: int
    memory: float  # GiB
    gbps: int  # the highest network bandwidth, in Gbit/s
    takes: Mapping[str, tuple[int, ...]]  # the possible counts of each type of GPU
    needs_gpus: bool = True


def _n1() -> Iterator[Machine]:
    for cpus in (2, 4, 8, 16, 32, 64, 96):
        small = tuple(count for count in (1, 2, 4) if count == 4 or cpus <= 16 * count)
        large = tuple(count for count in (1, 2, 4, 8) if count == 8 or cpus <= 8 * count)
        for kind, memory in (("standard", 3.75), ("highmem", 6.5), ("highcpu", 0.9)):
            if (name := f"n1-{kind}-{cpus}") not in _NOT_OFFERED:
                takes = {"T4": small, "P4": small, "V100": large}
                yield Machine(name, cpus, memory * cpus, min(32, max(10, 2 * cpus)), takes, needs_gpus=False)


def _with_gpus() -> Iterator[Machine]:
    for count, gbps in ((1, 24), (2, 32), (4, 50), (8, 100)):
        yield Machine(f"a2-highgpu-{count}g", 12 * count, 85 * count, gbps, {"A100": (count,)})
        yield Machine(f"a2-ultragpu-{count}g", 12 * count, 170 * count, gbps, {"A100-80GB": (count,)})
        yield Machine(f"a3-highgpu-{count}g", 26 * count, 234 * count, 25 * count, {"H100": (count,)})
        yield Machine(
            f"g4-standard-{48 * count}", 48 * count, 180 * count, 50 * count, {"RTX-PRO-6000": (count,)}
        )
    for cpus, count, gbps in ((4, 1, 10), (8, 1, 16), (12, 1, 16), (16, 1, 32), (32, 1, 32)):
        yield Machine(f"g2-standard-{cpus}", cpus, 4 * cpus, gbps, {"L4": (count,)})
    for count, gbps in ((2, 32), (4, 50), (8, 100)):
        yield Machine(f"g2-standard-{12 * count}", 12 * count, 48 * count, gbps, {"L4": (count,)})
    yield Machine("a2-megagpu-16g", 96, 1360, 100, {"A100": (16,)})
    yield Machine("a3-megagpu-8g", 208, 1872, 200, {"H100-MEGA-80GB": (8,)})
    yield Machine("a3-ultragpu-8g", 224, 2952, 400, {"H200": (8,)})
    yield Machine("a4-highgpu-8g", 224, 3968, 400, {"B200": (8,)})
    yield Machine("a4x-highgpu-4g", 140, 884, 400, {"GB200": (4,)})


MACHINES = {machine.name: machine for machine in (*_n1(), *_with_gpus())}


def catalogue() -> Iterator[MachineType]:
    for machine in sorted(MACHINES.values(), key=lambda machine: machine.cpus):
        size = f"{machine.cpus} cores, {machine.memory:g} GiB"
        if not machine.needs_gpus:
            yield MachineType(machine.name, None, size)
        for kind, counts in machine.takes.items():
            yield from (MachineType(machine.name, Accelerator(kind, count), size) for count in counts)


def is_known(name: str) -> bool:
    return name in MACHINES or bool(_CPU_ONLY.fullmatch(name))


def bandwidth(pool: Pool) -> int | None:
    """Returns the highest bandwidth of one of the pool's machines in Gbit/s, if that is known."""
    name = pool.machine or ""
    if found := _CPU_ONLY.fullmatch(name):
        return min(16 if found[1] == "e2" else 32, 2 * int(found[3]))
    if not (machine := MACHINES.get(name)):
        return None
    if pool.accelerator and machine.cpus > 16:  # up to 16 cores, the core count limits the bandwidth
        return _FASTER_N1.get((pool.accelerator.type, pool.accelerator.count), machine.gbps)
    return machine.gbps


def boot_disk_type(name: str) -> str | None:
    """Returns the boot disk type that the machine requires, or None if Vertex's default, pd-ssd, works."""
    return "hyperdisk-balanced" if name.startswith(_HYPERDISK_ONLY) else None


def fill_in(pool: Pool) -> Pool:
    """Returns the pool with its machine and accelerator named. A `ValueError` suggests valid ones."""
    accelerator = pool.accelerator if pool.accelerator and pool.accelerator.count else None
    machine = MACHINES.get(pool.machine or "")
    if accelerator and accelerator.type == "gpu":
        accelerator = Accelerator(next(iter(machine.takes)) if machine else ANY_GPU, accelerator.count)
    if accelerator and accelerator.type not in API_NAMES:
        known = [name for name in API_NAMES if not name.startswith("TPU")]
        close = suggest(accelerator.type, map(str.lower, known)) or f" It has {', '.join(known)}."
        instead = f" Use {_RETIRED[accelerator.type]}." if accelerator.type in _RETIRED else close
        raise ValueError(f"Vertex offers no {accelerator.type}.{instead}")

    if pool.machine is None:
        default = REDUCER if pool.role == "reduction-server" and not (pool.cpus or pool.memory) else None
        return pool.replace(machine=default or _smallest(pool, accelerator).name, accelerator=accelerator)
    if machine and machine.needs_gpus and not pool.accelerator:
        [(kind, (count,))] = machine.takes.items()
        accelerator = Accelerator(kind, count)
    _check(pool, machine, accelerator)
    return pool.replace(accelerator=accelerator)


def _smallest(pool: Pool, accelerator: Accelerator | None) -> Machine:
    fitting = [machine for machine in MACHINES.values() if _takes(machine, accelerator)]
    if not fitting:
        assert accelerator
        raise ValueError(f"no machine has {accelerator}. {_nearest(accelerator, None)}")
    large_enough = [machine for machine in fitting if is_large_enough(machine.cpus, machine.memory, pool)]
    if not large_enough:
        largest = max(fitting, key=lambda machine: machine.memory)
        raise ValueError(
            f"no machine{f' with {accelerator}' if accelerator else ''} in our table is that large. "
            f"The largest is {largest.name}, with {largest.cpus} cores and {largest.memory:g}G. "
            "Ask for less, or name one with --machine."
        )
    # Among the machines that are large enough, prefer four cores for each GPU and the usual share of memory.
    fed = 4 * (accelerator.count if accelerator else 1)
    return min(large_enough, key=lambda m: (m.cpus < fed, m.cpus, "highcpu" in m.name, m.memory))


def _check(pool: Pool, machine: Machine | None, accelerator: Accelerator | None) -> None:
    name = pool.machine or ""
    if name in _NOT_OFFERED:
        raise ValueError(f"Vertex does not offer {name}. The nearest are {DEFAULT} and {REDUCER}.")
    if accelerator and _CPU_ONLY.fullmatch(name):
        raise ValueError(f"{name} takes no accelerator. {_nearest(accelerator, None)}")
    if machine and not _takes(machine, accelerator):
        options = "; ".join(
            f"{kind}:{' or '.join(map(str, counts))}" for kind, counts in machine.takes.items()
        )
        others = _nearest(accelerator, machine) if accelerator else f"Without GPUs, use {DEFAULT}."
        raise ValueError(f"{name} can't have {accelerator or 'no GPU'}. It takes {options}. {others}")
    if machine and not is_large_enough(machine.cpus, machine.memory, pool):
        raise ValueError(
            f"{name} has {machine.cpus} cores and {machine.memory:g}G, which is less than --cpus or --memory "
            "asks. Leave out --machine, and one that fits is picked."
        )


def _takes(machine: Machine, accelerator: Accelerator | None) -> bool:
    if not accelerator:
        return not machine.needs_gpus
    return accelerator.count in machine.takes.get(accelerator.type, ())


def _nearest(accelerator: Accelerator, to: Machine | None) -> str:
    """Returns a sentence that suggests the two most similar pairs of a machine and a GPU count."""

    def distance(choice: tuple[Machine, int]) -> tuple[float, float, bool]:
        machine, count = choice
        cpus_off = abs(machine.cpus - (to.cpus if to else 4 * count))
        return abs(math.log(count / accelerator.count)), cpus_off, "standard" not in machine.name

    choices = [
        (machine, count) for machine in MACHINES.values() for count in machine.takes.get(accelerator.type, ())
    ]
    best = {count: machine for machine, count in sorted(choices, key=distance, reverse=True)}
    counts = sorted(best, key=lambda count: distance((best[count], count)))[:2]
    nearest = ", or ".join(f"{best[count].name} with {accelerator.type}:{count}" for count in counts)
    return f"Nearest: {nearest}."
