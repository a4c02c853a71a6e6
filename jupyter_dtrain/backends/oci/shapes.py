"""The shapes that Data Science jobs take, and the choice of one for a pool. A core here is an OCPU."""

from __future__ import annotations

import difflib
import math
from collections.abc import Iterable
from dataclasses import dataclass

from ...spec import Pool
from ...spec.accelerator import Accelerator
from ..base import MachineType

GIB = 1 << 30
DEFAULT = "VM.Standard.E4.Flex"
_USUAL_CORES, _USUAL_MEMORY_A_CORE, _MOST_MEMORY_A_CORE = 2, 8, 64


@dataclass(frozen=True)
class Shape:
    name: str
    cores: int  # for a flexible one, the most
    memory: int  # in GiB; likewise
    accelerator: Accelerator | None = None


SHAPES = {  # those with GPUs in the order of preference
    shape.name: shape
    for shape in (
        Shape(DEFAULT, 64, 1024),
        Shape("VM.Standard.E5.Flex", 94, 1049),
        Shape("VM.Standard.E3.Flex", 64, 1024),
        Shape("VM.Standard3.Flex", 32, 512),
        Shape("VM.Optimized3.Flex", 18, 256),
        *(Shape(f"VM.Standard2.{cores}", cores, 15 * cores) for cores in (1, 2, 4, 8, 16)),
        Shape("VM.Standard2.24", 24, 320),
        *(Shape(f"VM.GPU.A10.{n}", 15 * n, 240 * n, Accelerator("A10", n)) for n in (1, 2)),
        Shape("BM.GPU.A10.4", 64, 1024, Accelerator("A10", 4)),
        *(Shape(f"VM.GPU3.{n}", 6 * n, 90 * n, Accelerator("V100", n)) for n in (1, 2, 4)),
        Shape("VM.GPU2.1", 12, 72, Accelerator("P100")),
        Shape("BM.GPU.L40S-NC.4", 112, 1024, Accelerator("L40S", 4)),
        Shape("BM.GPU4.8", 64, 2048, Accelerator("A100", 8)),
        Shape("BM.GPU.A100-v2.8", 128, 2048, Accelerator("A100-80GB", 8)),
        Shape("BM.GPU.H100.8", 112, 2048, Accelerator("H100", 8)),
        Shape("BM.GPU.H200.8", 112, 3072, Accelerator("H200", 8)),
    )
}


def is_flexible(name: str) -> bool:
    return name.endswith(".Flex")


def nearest(name: str, among: Iterable[str] = SHAPES) -> str:
    spellings = {each.lower(): each for each in among}
    close = difflib.get_close_matches(name.lower(), spellings, 1)
    return f" Did you mean {spellings[close[0]]}?" if close else ""


def offers() -> list[MachineType]:
    def size(shape: Shape) -> str:
        return f"{'up to ' * is_flexible(shape.name)}{shape.cores} OCPUs, {shape.memory} GiB"

    return [MachineType(shape.name, shape.accelerator, size(shape)) for shape in SHAPES.values()]


def fill_in(pool: Pool) -> Pool:
    """With its shape and that shape's GPUs. Raises `ValueError`."""
    wanted = pool.accelerator if pool.accelerator and pool.accelerator.count else None
    name = {each.lower(): each for each in SHAPES}.get((pool.machine or "").lower(), pool.machine)
    shape = SHAPES.get(name) if name else _first_that_fits(pool, wanted)
    if shape is None:  # a newer one, perhaps, which OCI will judge
        if (pool.cpus or pool.memory) and not is_flexible(name or ""):
            raise ValueError(f"{name} is not a flexible shape. Leave out --cpus and --memory.")
        count = (name or "").rpartition(".")[2]
        gpus = Accelerator("gpu", int(count)) if ".GPU" in (name or "") and count.isdigit() else None
        return pool.replace(accelerator=wanted or gpus)
    if pool.accelerator and not _has(shape, wanted):
        raise ValueError(
            f"{shape.name} has {shape.accelerator or 'no GPU'}, and not {pool.accelerator}. "
            "Give only one of --machine and --accelerator."
        )
    pool = pool.replace(machine=shape.name, accelerator=shape.accelerator)
    if not _is_large_enough(shape, pool):
        raise ValueError(
            f"{shape.name} has at most {shape.cores} OCPUs and {shape.memory}G, which is less than --cpus or "
            "--memory asks. Leave out --machine, and one that fits is picked."
        )
    if is_flexible(shape.name):
        cores, memory = flexible_size(pool)
        if not cores <= memory <= cores * _MOST_MEMORY_A_CORE:
            raise ValueError(
                f"{shape.name} takes from 1G to {_MOST_MEMORY_A_CORE}G for each OCPU, so {memory}G can't go "
                f"with {cores}. Change --cpus or --memory."
            )
    return pool


def flexible_size(pool: Pool) -> tuple[int, int]:
    """OCPUs and GiB. The one that was not given suits the other."""
    memory = math.ceil(pool.memory.request / GIB) if pool.memory else 0
    enough = max(min(_USUAL_CORES, memory or _USUAL_CORES), math.ceil(memory / _MOST_MEMORY_A_CORE))
    cores = math.ceil(pool.cpus.request) if pool.cpus else enough
    return cores, memory or cores * _USUAL_MEMORY_A_CORE


def _first_that_fits(pool: Pool, wanted: Accelerator | None) -> Shape:
    fitting = [shape for shape in SHAPES.values() if _has(shape, wanted)]
    if not fitting:
        known = [shape.accelerator for shape in SHAPES.values() if shape.accelerator]
        same = [each for each in known if wanted and each.type == wanted.type]
        raise ValueError(f"no shape has {wanted}. There are {', '.join(map(str, same or known))}.")
    for shape in fitting:
        if _is_large_enough(shape, pool):
            return shape
    largest = max(fitting, key=lambda shape: shape.memory)
    raise ValueError(
        f"no shape{f' with {wanted}' if wanted else ''} in our table is that large. {largest.name} has "
        f"{largest.cores} OCPUs and {largest.memory}G. Ask for less, or name one with --machine."
    )


def _has(shape: Shape, wanted: Accelerator | None) -> bool:
    if not (wanted and shape.accelerator):
        return wanted == shape.accelerator
    return wanted.count == shape.accelerator.count and wanted.type in ("gpu", shape.accelerator.type)


def _is_large_enough(shape: Shape, pool: Pool) -> bool:
    cores, memory = (need.request if need else 0 for need in (pool.cpus, pool.memory))
    return shape.cores >= cores and shape.memory * GIB >= memory
