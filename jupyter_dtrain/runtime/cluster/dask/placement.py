"""Chooses a Dask worker for each node of a job. Travels as text."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

Gpu = tuple[str, str]  # its UUID and its model
Need = dict[str, Any]  # of one node: `procs`, `gpus` and their `type`


class Worker:
    def __init__(self, address: str, name: str, host: str, gpus: Sequence[Gpu]) -> None:
        self.address, self.host, self.gpus = address, host, gpus
        self.label = address if name == address else f"{name} at {address}"


class Placement:
    def __init__(self, worker: Worker, gpus: Sequence[str]) -> None:
        self.worker, self.gpus = worker, gpus


def place(needs: Sequence[Need], workers: Sequence[Worker], taken: set[str]) -> list[Placement] | None:
    """On distinct workers, spread over hosts. Of two workers that are as good, the earlier is chosen."""
    seats: dict[int, Placement] = {}
    left, taken, crowd = list(workers), set(taken), Counter[str]()
    # The hardest to please go first.
    for node in sorted(range(len(needs)), key=lambda n: (needs[n]["type"] == "gpu", -needs[n]["gpus"])):
        need = needs[node]
        offers = [
            Placement(worker, free[: need["gpus"]])
            for worker in left
            if len(free := _free_gpus(worker, need["type"], taken)) >= need["gpus"]
        ]
        if not offers:
            return None
        seat = seats[node] = min(offers, key=lambda offer: crowd[offer.worker.host])
        left.remove(seat.worker)
        taken.update(seat.gpus)
        crowd[seat.worker.host] += 1
    return [seats[node] for node in range(len(needs))]


def describe(needs: Sequence[Need], workers: Sequence[Worker]) -> tuple[str, str]:
    """What is wanted, and what is there."""
    kinds = Counter(f" with {need['type']}:{need['gpus']}" if need["gpus"] else "" for need in needs)
    wanted = " and ".join(_workers(count) + kind for kind, count in kinds.items())
    if not workers or not any(kinds):
        return wanted, _workers(len(workers))
    models = Counter(sorted(dict(gpu for worker in workers for gpu in worker.gpus).values()))
    gpus = ", ".join(f"{count} × {model}" for model, count in models.items())
    return wanted, f"{_workers(len(workers))} with {f'{gpus} in all' if gpus else 'no GPU'}"


def _free_gpus(worker: Worker, kind: str, taken: set[str]) -> list[str]:
    return [uuid for uuid, model in worker.gpus if uuid not in taken and _is_of(kind, model)]


def _is_of(kind: str, model: str) -> bool:
    """`model` is such as "NVIDIA A100-SXM4-80GB". Plain A100 means the one with 40 GB."""
    words = set(re.split(r"[\s-]+", model.upper()))
    return kind == "gpu" or (words >= set(kind.split("-")) and not (kind == "A100" and "80GB" in words))


def _workers(count: int) -> str:
    return f"{count or 'no'} worker{'s' * (count != 1)}"
