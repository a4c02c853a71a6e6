"""Lists the shapes that Data Science jobs take, and chooses one for a pool. A core here is an OCPU."""

from __future__ import annotations

import difflib
import math
from collections.abc import Iterable

from ...spec import Pool
from ...spec.accelerator import Accelerator
from ..base import MachineType
from ..batch.planning import GIB, FixedMachine, is_large_enough

DEFAULT = "VM.Standard.E4.Flex"
_USUAL_CORES, _USUAL_MEMORY_A_CORE, _MOST_MEMORY_A_CORE = 2, 8, 64


SHAPES = {  # a flexible shape is listed at its largest size, and GPU shapes are in order of preference
    shape.name: shape
    for shape in (
        FixedMachine(DEFAULT, 64, 1024),
        FixedMachine("VM.Standard.E5.Flex", 94, 1049),
        FixedMachine("VM.Standard.E3.Flex", 64, 1024),
        FixedMachine("VM.Standard3.Flex", 32, 512),
        FixedMachine("VM.Optimized3.Flex", 18, 256),
        *(FixedMachine(f"VM.Standard2.{cores}", cores, 15 * cores) for cores in (1, 2, 4, 8, 16)),
        FixedMachine("VM.Standard2.24", 24, 320),
        *(FixedMachine(f"VM.GPU.A10.{n}", 15 * n, 240 * n, Accelerator("A10", n)) for n in (1, 2)),
        FixedMachine("BM.GPU.A10.4", 64, 1024, Accelerator("A10", 4)),
        *(FixedMachine(f"VM.GPU3.{n}", 6 * n, 90 * n, Accelerator("V100", n)) for n in (1, 2, 4)),
        FixedMachine("VM.GPU2.1", 12, 72, Accelerator("P100")),
        FixedMachine("BM.GPU.L40S-NC.4", 112, 1024, Accelerator("L40S", 4)),
        FixedMachine("BM.GPU4.8", 64, 2048, Accelerator("A100", 8)),
        FixedMachine("BM.GPU.A100-v2.8", 128, 2048, Accelerator("A100-80GB", 8)),
        FixedMachine("BM.GPU.H100.8", 112, 2048, Accelerator("H100", 8)),
        FixedMachine("BM.GPU.H200.8", 112, 3072, Accelerator("H200", 8)),
    )
}


def is_flexible(name: str) -> bool:
    return name.endswith(".Flex")


def nearest(name: str, among: Iterable[str] = SHAPES) -> str:
    """Returns a sentence that suggests a similar name, or ""."""
    spellings = {each.lower(): each for each in among}
    close = difflib.get_close_matches(name.lower(), spellings, 1)
    return f" Did you mean {spellings[close[0]]}?" if close else ""


def catalogue() -> list[MachineType]:
    def size(shape: FixedMachine) -> str:
        return f"{'up to ' * is_flexible(shape.name)}{shape.cpus} OCPUs, {shape.memory} GiB"

    return [MachineType(shape.name, shape.accelerator, size(shape)) for shape in SHAPES.values()]


def fill_in(pool: Pool) -> Pool:
    """Returns the pool with its shape and that shape's GPUs named. Raises `ValueError`."""
    wanted = pool.accelerator if pool.accelerator and pool.accelerator.count else None
    name = {each.lower(): each for each in SHAPES}.get((pool.machine or "").lower(), pool.machine)
    shape = SHAPES.get(name) if name else _first_that_fits(pool, wanted)
    if shape is None:  # the shape may be newer than our table, so leave it to OCI to check
        if (pool.cpus or pool.memory) and not is_flexible(name or ""):
            raise ValueError(f"{name} is not a flexible shape. Leave out --cpus and --memory.")
        count = (name or "").rpartition(".")[2]
        gpus = Accelerator("gpu", int(count)) if ".GPU" in (name or "") and count.isdigit() else None
        return pool.replace(accelerator=wanted or gpus)
    if pool.accelerator and not shape.has(wanted):
        raise ValueError(
            f"{shape.name} has {shape.accelerator or 'no GPU'}, and not {pool.accelerator}. "
            "Give only one of --machine and --accelerator."
        )
    pool = pool.replace(machine=shape.name, accelerator=shape.accelerator)
    if not is_large_enough(shape.cpus, shape.memory, pool):
        raise ValueError(
            f"{shape.name} has at most {shape.cpus} OCPUs and {shape.memory}G, which is less than --cpus or "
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
    """Returns a flexible shape's OCPUs and GiB. If only one was asked for, the other is chosen to suit it."""
    memory = math.ceil(pool.memory.request / GIB) if pool.memory else 0
    enough = max(min(_USUAL_CORES, memory or _USUAL_CORES), math.ceil(memory / _MOST_MEMORY_A_CORE))
    cores = math.ceil(pool.cpus.request) if pool.cpus else enough
    return cores, memory or cores * _USUAL_MEMORY_A_CORE


def _first_that_fits(pool: Pool, wanted: Accelerator | None) -> FixedMachine:
    fitting = [shape for shape in SHAPES.values() if shape.has(wanted)]
    if not fitting:
        known = [shape.accelerator for shape in SHAPES.values() if shape.accelerator]
        same = [each for each in known if wanted and each.type == wanted.type]
        raise ValueError(f"no shape has {wanted}. There are {', '.join(map(str, same or known))}.")
    for shape in fitting:
        if is_large_enough(shape.cpus, shape.memory, pool):
            return shape
    largest = max(fitting, key=lambda shape: shape.memory)
    raise ValueError(
        f"no shape{f' with {wanted}' if wanted else ''} in our table is that large. {largest.name} has "
        f"{largest.cpus} OCPUs and {largest.memory}G. Ask for less, or name one with --machine."
    )
