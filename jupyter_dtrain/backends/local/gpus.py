"""Shares this machine's GPUs among a job's nodes."""

from __future__ import annotations

from collections.abc import Sequence

from ...runtime.launch import ENGINES, Node
from ...runtime.machine import usable_cores
from ...spec import Pool
from ...wording import counted
from ..base import Layout


def lay_out(pools: Sequence[Pool], framework: str, gpus: Sequence[str]) -> Layout:
    nodes = [pool for pool in pools for _ in range(pool.replicas)]
    asked = [pool.accelerator.gpus if pool.accelerator else None for pool in nodes]
    unspecified = asked.count(None)
    spare = max(0, len(gpus) - sum(count or 0 for count in asked)) // max(1, unspecified)
    shares = [spare if count is None else count for count in asked]
    procs = [pool.procs or share or 1 for pool, share in zip(nodes, shares, strict=True)]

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

    laid_out, free = [], iter(gpus)
    for pool, count, share, ranks in zip(nodes, asked, shares, procs, strict=True):
        shared_by_all = framework == "none" and count is None and not share
        env = (
            {"CUDA_VISIBLE_DEVICES": ",".join(next(free) for _ in range(share))}
            if gpus and not shared_by_all
            else {}
        )
        laid_out.append(Node(pool.role, ranks, max(1, usable_cores() // len(nodes)), env))
    return Layout(tuple(laid_out), tuple(notes))
