"""Shares this machine's GPUs among a job's nodes."""

from __future__ import annotations

from collections.abc import Sequence

from ...runtime.protocol.launch import ENGINES, Node
from ...runtime.system.gpus import VISIBLE_VARIABLE, is_slice
from ...runtime.system.machine import usable_cores
from ...spec import Pool
from ...wording import counted
from ..base import NodeLayout


def lay_out(pools: Sequence[Pool], framework: str, gpus: Sequence[str]) -> NodeLayout:
    """Returns the nodes with their GPUs, ranks and cores, and notes on what had to be ignored."""
    gpus = [name for name in gpus if not is_slice(name)] or gpus  # a job can't mix GPUs and MIG slices
    sliced = any(map(is_slice, gpus))
    nodes = [pool for pool in pools for _ in range(pool.replicas)]
    asked = [pool.accelerator.gpus if pool.accelerator else None for pool in nodes]
    unspecified = asked.count(None)
    spare = max(0, len(gpus) - sum(count or 0 for count in asked)) // max(1, unspecified)
    shares = [
        min(spare, _most_gpus(pool, framework, sliced) or spare) if count is None else count
        for pool, count in zip(nodes, asked, strict=True)
    ]
    procs = [
        1 if framework == "tensorflow" else pool.procs or share or 1
        for pool, share in zip(nodes, shares, strict=True)
    ]

    notes = []
    wanted = ", ".join(
        dict.fromkeys(str(pool.accelerator) for pool in pools if pool.accelerator and pool.accelerator.count)
    )
    # NCCL refuses two ranks on one GPU, so a job that named no accelerator is better off on the CPU.
    crowded = framework not in ("none", *ENGINES) and any(
        count is None and share < ranks for count, share, ranks in zip(asked, shares, procs, strict=True)
    )
    if sum(shares) > len(gpus) or (wanted and not any(shares)):
        shares = [0] * len(nodes)
        present = counted(len(gpus), "GPU")
        notes.append(
            f"Ignored --accelerator {wanted}: this machine has {present}, so the job runs on the CPU."
        )
    elif crowded and gpus:
        shares = [0] * len(nodes)
        notes.append(
            f"This machine has fewer GPUs ({len(gpus)}) than the job has ranks, so the job runs on the CPU."
        )
    elif wanted:
        notes.append(f"--accelerator {wanted} takes this machine's GPUs, whatever their type.")
    if sliced and any(shares) and framework not in ("none", *ENGINES):
        notes.append(
            "This machine's GPUs are MIG slices, and a rank can use one. NCCL can't join slices, so "
            "torch ranks use Gloo. Code that calls init_process_group() must name no backend."
        )

    laid_out, free = [], iter(gpus)
    for pool, count, share, ranks in zip(nodes, asked, shares, procs, strict=True):
        shared_by_all = framework == "none" and count is None and not share
        visible = ",".join(next(free) for _ in range(share))
        env = {VISIBLE_VARIABLE: visible} if gpus and not shared_by_all else {}
        cores = max(1, usable_cores() // len(nodes))
        laid_out.append(Node(pool.role, ranks, cores, env, gpus=share if count else 0))
    return NodeLayout(tuple(laid_out), tuple(notes))


def _most_gpus(pool: Pool, framework: str, sliced: bool) -> int | None:
    """Returns how many GPUs a node that named no accelerator can use, or None for any number."""
    if framework in ENGINES:
        return None
    if framework == "tensorflow":  # one process uses all of a node's GPUs, but sees only one MIG slice
        return 1 if sliced else None
    return pool.procs or (1 if sliced and framework != "none" else None)
