"""Snapshots to draw."""

import math
from dataclasses import replace

from jupyter_dtrain.snapshot import Curve, Failure, LogLine, Rank, Snapshot, State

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


def saying(text):
    """A snapshot with `text` in every place that a user has a say in."""
    return replace(
        FAILED,
        **dict.fromkeys(["id", "name", "backend", "framework", "shape", "activity"], text),
        **dict.fromkeys(["notes", "warnings", "pull", "receipt", "figures"], (text, text)),
        state=State.RUNNING,
        ranks=(Rank(0, 0, text, text),),
        tail=(LogLine(text, text), LogLine("rank 0", f"\x1b[31m{text}")),
        curves=(Curve(text, ((0, 1), (1, 2))), Curve(text, ((0, 1),))),
        failure=Failure(text, text, text),
    )
