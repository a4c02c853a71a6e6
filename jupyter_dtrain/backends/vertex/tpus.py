"""Lists TPU slices, and chooses one for a pool. Vertex takes a slice of any size as a single replica."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

from ...spec import Pool
from ...spec.accelerator import Accelerator
from ..base import MachineType

OLDER_MACHINE = "cloud-tpu"  # for v2 and v3, which are counted in cores and have no topology

_FLAT = ("2x2", "2x4", "4x4", "4x8", "8x8", "8x16", "16x16")
_CUBES = ("2x2x1", "2x2x2", "2x2x4", "2x4x4", "4x4x4", "4x4x8", "4x8x8", "8x8x8", "8x8x16")
# Each machine's generation and topologies. Of two machines with one topology, the first needs fewer hosts.
_SLICES = {
    **{
        f"{family}-{size}": (generation, topologies)
        for generation, family in (("TPU-V5E", "ct5lp-hightpu"), ("TPU-V6E", "ct6e-standard"))
        for size, topologies in (("1t", ("1x1",)), ("8t", ("2x4",)), ("4t", _FLAT))
    },
    "tpu7x-standard-4t": ("TPU-7X", _CUBES),
}
_WITHOUT_TENSORFLOW = ("TPU-V6E", "TPU-7X")
_ALIASES = {"TPU": "TPU-V5E", "TPU-V5LITE": "TPU-V5E", "TPU-V7X": "TPU-7X", "TPU-V7": "TPU-7X"}


def is_tpu(pool: Pool) -> bool:
    named = pool.accelerator is not None and pool.accelerator.type.startswith("TPU")
    return named or pool.topology is not None or bool(re.match(r"cloud-tpu|ct\d|tpu\d", pool.machine or ""))


def is_known(machine: str) -> bool:
    return machine in _SLICES or machine == OLDER_MACHINE


def catalogue() -> Iterator[MachineType]:
    for generation in ("TPU-V2", "TPU-V3"):
        yield from (MachineType(OLDER_MACHINE, Accelerator(generation, cores)) for cores in (8, 32, 64, 128))
    for machine, (generation, topologies) in _SLICES.items():
        yield from (MachineType(machine, Accelerator(generation, _chips(each)), each) for each in topologies)


def fill_in(pool: Pool) -> Pool:
    """Returns the pool with its machine, accelerator and topology all named. Raises `ValueError`."""
    asked = pool.accelerator
    generation = asked and _ALIASES.get(asked.type, asked.type)
    if generation in ("TPU-V2", "TPU-V3") or pool.machine == OLDER_MACHINE:
        return _fill_in_v2_or_v3(pool)
    if pool.machine and pool.machine not in _SLICES and re.match(r"ct\d|tpu\d", pool.machine):
        return pool
    slices = [(machine, kind, shape) for machine, (kind, shapes) in _SLICES.items() for shape in shapes]
    wanted = (pool.topology or "").lower().replace("×", "x")
    # A bare "tpu-v5e" has a count of 1, which a topology overrides.
    chips = asked.count if asked and (asked.count > 1 or not (wanted or pool.machine)) else None
    related = [each for each in slices if generation in (None, each[1]) and pool.machine in (None, each[0])]
    for machine, kind, topology in related if generation or pool.machine else ():
        if wanted in ("", topology) and chips in (None, _chips(topology)):
            accelerator = Accelerator(kind, _chips(topology))
            return pool.replace(machine=machine, topology=topology, accelerator=accelerator)
    if not related or not (generation or pool.machine):
        raise ValueError(
            "name a TPU with --accelerator: tpu-v2, tpu-v3, tpu-v5e, tpu-v6e or tpu-7x, as in tpu-v5e:8."
        )
    offered = ", ".join(dict.fromkeys(f"{topology} ({_chips(topology)})" for _, _, topology in related))
    raise ValueError(
        f"{pool.machine or generation} has no such slice. Its topologies, with their chips: {offered}."
    )


def hosts(pool: Pool) -> int:
    if pool.machine == OLDER_MACHINE and pool.accelerator:
        return pool.accelerator.count // 8
    per_host = re.search(r"-(\d+)t$", pool.machine or "")
    known_shape = per_host and re.fullmatch(r"\d+(x\d+)+", pool.topology or "")
    return max(1, _chips(pool.topology or "") // int(per_host[1])) if per_host and known_shape else 1


def generation_of(pool: Pool) -> str:
    """Returns a name such as TPU-V5E, or "" for a machine that our table lacks."""
    return pool.accelerator.type if pool.accelerator else ""


def oldest_python(pool: Pool) -> tuple[int, int]:
    return (3, 12) if generation_of(pool) == "TPU-7X" else (3, 9)


def problems(pool: Pool, framework: str) -> Iterator[str]:
    """Yields the reasons why `framework` can't run on the pool's slice."""
    if framework != "tensorflow":
        return
    if generation_of(pool) in _WITHOUT_TENSORFLOW:
        yield (
            f"Vertex does not support TensorFlow on {generation_of(pool)}. "
            "Use --accelerator tpu-v5e:8, or JAX or torch."
        )
    elif hosts(pool) > 1:
        yield (
            f"TensorFlow on a slice of several hosts needs Google's own entry point, so it can't run "
            f"{pool.accelerator} here. Ask for 8 chips at most, or use JAX or torch."
        )


def _fill_in_v2_or_v3(pool: Pool) -> Pool:
    asked = pool.accelerator
    if not asked or asked.type not in ("TPU-V2", "TPU-V3") or pool.machine not in (None, OLDER_MACHINE):
        raise ValueError(f"{OLDER_MACHINE} goes with tpu-v2 or tpu-v3, and they with no other machine.")
    count = 8 if asked.count == 1 else asked.count
    if pool.topology or (count != 8 and count % 32):
        raise ValueError(
            f"{asked.type} comes as 8 cores or a multiple of 32, with no topology. Try {asked.type}:8."
        )
    return pool.replace(machine=OLDER_MACHINE, accelerator=Accelerator(asked.type, count))


def _chips(topology: str) -> int:
    return math.prod(map(int, topology.split("x")))
