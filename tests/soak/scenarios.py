"""Derives each soak job's backend, ending and faults from a seed."""

import random
from dataclasses import dataclass

KILLS = ("kernel", "follower", "agent", "rank")
OUTAGES = {
    "local": (),
    "ray": ("ray api", "ray reply"),
    "vertex": ("vertex api", "vertex storage", "vertex reply"),
}
KINDS = (*KILLS, *OUTAGES["ray"], *OUTAGES["vertex"])
_BACKENDS = {"local": 5, "vertex": 3, "ray": 2}  # by weight; a job on Ray costs the most
# An abandoned job's headless kernel is killed while it waits, which must cancel the job.
_ENDINGS = {"succeed": 11, "raise": 4, "cancel": 4, "abandon": 1}


@dataclass(frozen=True)
class Fault:
    kind: str
    delay: float  # seconds
    late: bool = False  # it races the job's end, and so may miss
    seconds: float = 1  # how long an outage lasts


@dataclass(frozen=True)
class Scenario:
    number: int
    backend: str
    ending: str
    nodes: int
    retries: int
    faults: tuple[Fault, ...]
    ends_after: float  # seconds after the last fault that is not late


# Every run starts with these, so that even a short one meets each backend, ending and kind of fault.
_FIXED = [
    ("ray", "succeed", 1, ("ray reply", "rank", "ray api")),
    ("vertex", "succeed", 1, ("vertex reply", "agent", "vertex api")),
    ("vertex", "raise", 0, ("follower", "vertex storage")),
    ("local", "succeed", 0, ("kernel", "follower", "rank")),
    ("ray", "cancel", 0, ("follower",)),
    ("local", "abandon", 0, ()),
]


def scenarios(seed, count):
    return [_scenario(number, random.Random(f"{seed}-{number}")) for number in range(count)]


def _scenario(number, rng):
    if fixed := number < len(_FIXED):
        backend, ending, retries, kinds = _FIXED[number]
    else:
        backend, ending = (rng.choices(list(each), list(each.values()))[0] for each in (_BACKENDS, _ENDINGS))
        retries = rng.choice((0, 0, 1, 2))
        kinds = rng.choices((*KILLS, "follower", *OUTAGES[backend]), k=rng.randint(0, 3))
    faults = [
        Fault(kind, 1.5 * rng.random() ** 2, not fixed and rng.random() < 0.3, rng.uniform(0.3, 2))
        for kind in kinds
        if (ending, kind) != ("abandon", "kernel")
    ]
    faults.sort(key=lambda fault: fault.late)
    return Scenario(number, backend, ending, rng.randint(1, 2), retries, tuple(faults), rng.uniform(0, 2))
