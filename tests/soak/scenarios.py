"""What each job of the soak is, and what befalls it. All of it follows from the seed."""

import random
from dataclasses import dataclass

KILLS = ("kernel", "follower", "agent", "rank")
CUTS = {
    "local": (),
    "ray": ("ray api", "ray reply"),
    "vertex": ("vertex api", "vertex storage", "vertex reply"),
}
KINDS = (*KILLS, *CUTS["ray"], *CUTS["vertex"])
_BACKENDS = {"local": 5, "vertex": 3, "ray": 2}  # by weight; a job on Ray costs the most
# An abandoned job's headless kernel is killed while it waits, which must cancel the job.
_FATES = {"succeed": 11, "raise": 4, "cancel": 4, "abandon": 1}


@dataclass(frozen=True)
class Fault:
    kind: str
    delay: float  # seconds
    late: bool = False  # it races the job's end, and so may miss
    seconds: float = 1  # that a cut lasts


@dataclass(frozen=True)
class Scenario:
    number: int
    backend: str
    fate: str
    nodes: int
    retries: int
    faults: tuple[Fault, ...]
    ends_after: float  # seconds, once the faults that are not late have struck


# Every run starts with these, so that even a short one meets each backend, fate and kind of fault.
_OPENING = [
    ("ray", "succeed", 1, ("ray reply", "rank", "ray api")),
    ("vertex", "succeed", 1, ("vertex reply", "agent", "vertex api")),
    ("vertex", "raise", 0, ("follower", "vertex storage")),
    ("local", "succeed", 0, ("kernel", "follower", "rank")),
    ("ray", "cancel", 0, ("follower",)),
    ("local", "abandon", 0, ()),
]


def scenarios(seed, count):
    return [_scenario(number, random.Random(f"{seed}-{number}")) for number in range(count)]


def _scenario(number, dice):
    if opening := number < len(_OPENING):
        backend, fate, retries, kinds = _OPENING[number]
    else:
        backend, fate = (dice.choices(list(each), list(each.values()))[0] for each in (_BACKENDS, _FATES))
        retries = dice.choice((0, 0, 1, 2))
        kinds = dice.choices((*KILLS, "follower", *CUTS[backend]), k=dice.randint(0, 3))
    faults = [
        Fault(kind, 1.5 * dice.random() ** 2, not opening and dice.random() < 0.3, dice.uniform(0.3, 2))
        for kind in kinds
        if (fate, kind) != ("abandon", "kernel")
    ]
    faults.sort(key=lambda fault: fault.late)
    return Scenario(number, backend, fate, dice.randint(1, 2), retries, tuple(faults), dice.uniform(0, 2))
