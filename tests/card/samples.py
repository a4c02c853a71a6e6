"""Snapshots to draw."""

import math
from dataclasses import replace

from jupyter_dtrain.snapshot import (
    TRIALS_APART,
    Attempt,
    Claim,
    Curve,
    Failure,
    LogLine,
    NodeUsage,
    Rank,
    Snapshot,
    Split,
    Stack,
    Stacks,
    State,
    SweepSnapshot,
    Trial,
    Usage,
)

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="


def ranks(*states):
    return tuple(Rank(rank, rank // 2, "worker", state) for rank, state in enumerate(states))


PENDING = Snapshot(
    id="k3v9x2",
    name="digits",
    state=State.PENDING,
    backend="local",
    framework="torch",
    shape="2 nodes × 2 procs",
    submitted_at=1_800_000_000,
    as_of=1_800_000_003,
    activity="1 of 2 nodes up",
)

RUNNING = replace(
    PENDING,
    state=State.RUNNING,
    started_at=PENDING.submitted_at + 5,
    as_of=PENDING.submitted_at + 192,
    activity="",
    ranks=ranks(*["running"] * 4),
    tail=(
        *(LogLine(f"rank {epoch % 2}", f"epoch {epoch} loss={2 / epoch:.3f}") for epoch in range(1, 30)),
        LogLine("rank 0", "\x1b[32msaved\x1b[0m checkpoint"),
        LogLine("rank 0", " 62%|██████▏   | 31/50 [03:07<01:54,  6.03s/it]"),
    ),
    log_lines=1234,
    curves=(
        Curve("loss", tuple((step, 2 / (1 + step / 9) + math.sin(step * step) / 20) for step in range(100))),
        Curve("accuracy", tuple((step, 0.98 - 0.8 * 0.7**step) for step in range(20))),
    ),
    pull=("model",),
    claim=Claim("kernel 42", names=("model",)),
    receipt=(
        "Sent 3 values and 2 definitions (1.2 MB)",
        "model    Net      38 kB",
        "dataset  Digits  1.1 MB",
    ),
)

SUCCEEDED = replace(
    RUNNING,
    state=State.SUCCEEDED,
    ended_at=RUNNING.as_of,
    ranks=ranks(*["succeeded"] * 4),
    artifact_count=2,
    kept=("model",),
    claim=Claim("kernel 42", bound=True, names=("model",)),
)

FAILED = replace(
    RUNNING,
    state=State.FAILED,
    ended_at=RUNNING.as_of,
    ranks=ranks("stopped", "failed", "stopped", "stopped"),
    warnings=("4 ranks, but no sign of data sharding. Each may train on the same batches.",),
    notes=("Job 8fj2la from this cell is still running.",),
    failure=Failure(
        "rank 1 failed in cell 4, line 7: ValueError: bad batch",
        "Traceback (most recent call last):\n  Cell 4, line 7\n    check(batch)\nValueError: bad batch",
        "Use a smaller batch.",
    ),
)


GIB = 2**30


def usage(nodes, gpus=8):
    loads = (0.04 if node == 1 else 0.9 + node % 7 / 100 for node in range(nodes))
    each = (
        NodeUsage(node, 11.2, 32, 41 * GIB, 128 * GIB, gpus, load, 61 * GIB, 80 * GIB)
        for node, load in enumerate(loads)
    )
    return Usage(tuple(each), nodes * 1.5, nodes * gpus * 1.5)


STALLED = replace(
    RUNNING,
    retries=2,
    attempts=(Attempt(RUNNING.as_of - 100, "node 1 was lost", "2 files, saved 40 s before"),),
    curves=tuple(replace(curve, restarts=(12,)) for curve in RUNNING.curves),
    stacks=Stacks(
        RUNNING.as_of,
        "stalled",
        "No progress for 5 min. Rank 3 is the odd one out.",
        (
            Stack("ranks 0–2", "all_reduce, cell 12 line 9", "Cell 12, line 9\n    all_reduce(total)"),
            Stack(
                "rank 3", "load_batch, cell 5 line 3", "Cell 5, line 3, in load_batch\n    queue.get()", True
            ),
        ),
    ),
    usage=replace(usage(2, 2), hints=("The GPUs of node 1 sit idle.",)),
)


def sweep_of(*jobs):
    def as_trial(number, job):
        values = (("lr", f"{10.0 ** -(1 + number // 2 % 4):g}"), ("width", str(64 << number % 2)))
        curves = tuple(
            replace(
                curve,
                points=tuple(
                    (step, value * (1 + number % 29 / 4) + number % 5 / 9) for step, value in curve.points
                ),
            )
            for curve in job.curves
        )
        trial = Trial("sweepabc", "digits", number, len(jobs), values)
        job = replace(job, submitted_at=job.submitted_at + number * TRIALS_APART)
        return replace(job, id=f"job{number:05}", name=f"digits-{number}", trial=trial, curves=curves)

    return SweepSnapshot("sweepabc", "digits", tuple(map(as_trial, range(len(jobs)), jobs)), 2)


def saying(text):
    """Returns a snapshot with `text` in every field that a user controls."""
    return replace(
        FAILED,
        **dict.fromkeys(["id", "name", "backend", "framework", "shape", "activity"], text),
        **dict.fromkeys(["notes", "warnings", "pull", "kept", "receipt", "figures"], (text, text)),
        state=State.RUNNING,
        ranks=(Rank(0, 0, text, text),),
        tail=(LogLine(text, text), LogLine("rank 0", f"\x1b[31m{text}")),
        curves=(Curve(text, ((0, 1), (1, 2))), Curve(text, ((0, 1),))),
        failure=Failure(text, text, text),
        splits=(Split(text, True, ((1, 2),)), Split(text, False, (), text)),
        attempts=(Attempt(0, text, text),),
        stacks=Stacks(0, text, text, (Stack(text, text, text, True),)),
        usage=Usage(hints=(text,)),
        claim=Claim(text, names=(text,)),
        trial=Trial(text, text, 0, 1, ((text, "1"),)),
    )
