"""Decides whether a job is distributed: whether its ranks share the batches of code written for one."""

from __future__ import annotations

from collections.abc import Sequence

from ..capture import Captured, Module, Program
from ..runtime.protocol.launch import Node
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
