"""Chooses a Dask worker for each node of a job. Sent as text."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

Gpu = tuple[str, str]  # UUID and model
Need = dict[str, Any]  # what one node needs: `procs`, `gpus` and the GPUs' `type`


class Worker:
    def __init__(self, address: str, name: str, host: str, gpus: Sequence[Gpu]) -> None:
        self.address, self.host, self.gpus = address, host, gpus
        self.label = address if name == address else f"{name} at {address}"


class Placement:
    def __init__(self, worker: Worker, gpus: Sequence[str]) -> None:
        self.worker, self.gpus = worker, gpus


def place(needs: Sequence[Need], workers: Sequence[Worker], taken: set[str]) -> list[Placement] | None:
    """Gives each node its own worker, or returns None. Spreads over hosts, then prefers earlier workers."""
    placements: dict[int, Placement] = {}
    left, taken, nodes_on_host = list(workers), set(taken), Counter[str]()
    # Nodes that need a certain model, or many GPUs, choose first.
    for node in sorted(range(len(needs)), key=lambda n: (needs[n]["type"] == "gpu", -needs[n]["gpus"])):
        need = needs[node]
        candidates = [
            Placement(worker, free[: need["gpus"]])
            for worker in left
            if len(free := _free_gpus(worker, need["type"], taken)) >= need["gpus"]
        ]
        if not candidates:
            return None
        chosen = placements[node] = min(
            candidates, key=lambda candidate: nodes_on_host[candidate.worker.host]
        )
        left.remove(chosen.worker)
        taken.update(chosen.gpus)
        nodes_on_host[chosen.worker.host] += 1
    return [placements[node] for node in range(len(needs))]


def describe(needs: Sequence[Need], workers: Sequence[Worker]) -> tuple[str, str]:
    """Returns a phrase for what the job needs, and one for what the cluster has."""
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
    """Tells whether a model such as "NVIDIA A100-SXM4-80GB" is of that kind. Plain A100 has 40 GB."""
    words = set(re.split(r"[\s-]+", model.upper()))
    return kind == "gpu" or (words >= set(kind.split("-")) and not (kind == "A100" and "80GB" in words))


def _workers(count: int) -> str:
    return f"{count or 'no'} worker{'s' * (count != 1)}"
