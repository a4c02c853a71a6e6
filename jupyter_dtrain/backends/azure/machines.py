"""Lists VM sizes that Azure ML offers, and chooses one for a pool. Azure itself judges any other size."""

from __future__ import annotations

import re
from dataclasses import replace

from ...spec import Pool
from ...spec.accelerator import Accelerator
from ..base import MachineType
from ..batch.planning import FixedMachine, is_large_enough

_SIZES = [  # the first size that fits is chosen
    *(FixedMachine(f"Standard_D{cpus}s_v3", cpus, 4 * cpus) for cpus in (4, 8, 16, 32, 64)),
    *(FixedMachine(f"Standard_E{cpus}s_v3", cpus, min(8 * cpus, 432)) for cpus in (4, 8, 16, 32, 64)),
    *(FixedMachine(f"Standard_F{cpus}s_v2", cpus, 2 * cpus) for cpus in (4, 8, 16, 32, 64, 72)),
    FixedMachine("Standard_D2s_v3", 2, 8),
    FixedMachine("Standard_DS3_v2", 4, 14),
    FixedMachine("Standard_NC4as_T4_v3", 4, 28, Accelerator("T4")),
    FixedMachine("Standard_NC8as_T4_v3", 8, 56, Accelerator("T4")),
    FixedMachine("Standard_NC16as_T4_v3", 16, 110, Accelerator("T4")),
    FixedMachine("Standard_NC64as_T4_v3", 64, 440, Accelerator("T4", 4)),
    FixedMachine("Standard_NV36ads_A10_v5", 36, 440, Accelerator("A10")),
    *(
        FixedMachine(f"Standard_NC{24 * n}ads_A100_v4", 24 * n, 220 * n, Accelerator("A100-80GB", n))
        for n in (1, 2, 4)
    ),
    FixedMachine("Standard_NV72ads_A10_v5", 72, 880, Accelerator("A10", 2)),
    FixedMachine("Standard_ND96asr_v4", 96, 900, Accelerator("A100", 8)),
    FixedMachine("Standard_ND96amsr_A100_v4", 96, 1900, Accelerator("A100-80GB", 8)),
    FixedMachine("Standard_ND40rs_v2", 40, 672, Accelerator("V100", 8)),
    FixedMachine("Standard_NC40ads_H100_v5", 40, 320, Accelerator("H100")),
    FixedMachine("Standard_NC80adis_H100_v5", 80, 640, Accelerator("H100", 2)),
    FixedMachine("Standard_ND96isr_H100_v5", 96, 1900, Accelerator("H100", 8)),
    FixedMachine("Standard_ND96isr_H200_v5", 96, 1850, Accelerator("H200", 8)),
]
SIZES = {size.name.lower(): size for size in _SIZES}  # Azure ignores case, and answers in capitals


def known(name: str | None) -> FixedMachine | None:
    return SIZES.get((name or "").lower())


def catalogue() -> list[MachineType]:
    by_cores = sorted(_SIZES, key=lambda size: size.cpus)
    return [MachineType(size.name, size.accelerator, _describe(size)) for size in by_cores]


def fill_in(pool: Pool) -> Pool:
    """Returns the pool with its machine and accelerator named. A `ValueError` suggests valid ones."""
    wanted = pool.accelerator if pool.accelerator and pool.accelerator.count else None
    if not pool.machine:
        size = _smallest(pool, wanted)
    elif named := known(pool.machine):
        size = named
        if (pool.accelerator and not size.has(wanted)) or not is_large_enough(size.cpus, size.memory, pool):
            raise ValueError(
                f"{size.name} has {_describe(size)} and {size.accelerator or 'no GPU'}, which is not what "
                "was asked for. Leave out --machine, or --accelerator, --cpus and --memory."
            )
    elif re.fullmatch(r"standard_[a-z0-9_-]+", pool.machine.lower()):
        return pool
    else:
        raise ValueError(f"{pool.machine} is no VM size. Their names are like Standard_NC4as_T4_v3.")
    return replace(pool, machine=size.name, accelerator=size.accelerator)


def _describe(size: FixedMachine) -> str:
    return f"{size.cpus} cores, {size.memory} GiB"


def _smallest(pool: Pool, wanted: Accelerator | None) -> FixedMachine:
    if not (fitting := [size for size in _SIZES if size.has(wanted)]):
        there = ", ".join(dict.fromkeys(str(size.accelerator) for size in _SIZES if size.accelerator))
        raise ValueError(f"no VM size that we know has {wanted}. Choose from {there}, or name a --machine.")
    if not (large := [size for size in fitting if is_large_enough(size.cpus, size.memory, pool)]):
        raise ValueError(
            "no such VM size that we know has those --cpus and --memory. Ask for less, or name a --machine."
        )
    if wanted or not (pool.cpus or pool.memory):
        return large[0]
    return min(large, key=lambda size: (size.cpus, size.memory))
