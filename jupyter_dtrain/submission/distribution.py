"""Decides whether a job is distributed: whether its ranks share the batches of code written for one."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from ..capture import Captured, Module, Program
from ..runtime.graph.introspection import kinds_of
from ..runtime.protocol.launch import Node
from ..wording import counted
from . import frameworks
from .config import JobConfig


def has_torch_ranks(framework: str, nodes: Sequence[Node], captured: Captured) -> bool:
    """Returns whether the job has several ranks that compute with torch, so that it could be distributed."""
    on_torch = frameworks.uses_torch(captured.packages) or frameworks.keras_is_on_torch(captured.packages)
    return framework == "torch" and on_torch and sum(node.procs for node in nodes) > 1


def obstacle(program: Program, config: JobConfig, captured: Captured) -> str:
    """Returns why a job of several torch ranks is not distributed, or "" if it is."""
    if not config.spec.distribute:
        return "it has --distribute=false"
    if frameworks.spawns_ranks(captured.references):
        return "its code starts its own ranks"
    if captured.rank_sign:
        return f"its code {captured.rank_sign}"
    if isinstance(program, Module) and program.name.partition(".")[0] in captured.packages:
        return f"{program.name} is in an installed package, which may know about ranks"
    for pool in config.pools:
        if pool.role not in ("primary", "worker"):
            return f"it has a {pool.role} pool"
        if pool.accelerator and pool.accelerator.count and not pool.accelerator.gpus:
            return "it runs on TPUs"
    return ""


def absent_gpus(captured: Captured, nodes: Sequence[Node]) -> Iterator[str]:
    """Yields a problem for each variable that names a GPU which a distributed rank would not see."""
    own = max(1, *(node.gpus // node.procs for node in nodes))
    for name, value in captured.variables.items():
        is_device = type(value) is str or kinds_of(type(value))[0] == "torch.device"
        if is_device and (found := re.fullmatch(r"cuda:(\d+)", str(value))) and int(found[1]) >= own:
            yield (
                f"`{name}` is {value}, but each rank of a distributed job sees only its own "
                f'{counted(own, "GPU")}, from cuda:0. Set `{name}` to "cuda" in this cell.'
            )
