"""Jobs as a table, and as JSON."""

from __future__ import annotations

import math
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from ..card import format_duration
from ..snapshot import Snapshot


def table(snapshots: Sequence[Snapshot]) -> str:
    heading = ("ID", "NAME", "STATE", "BACKEND", "SHAPE", "SUBMITTED", "TIME", "LATEST")
    return columns([heading, *map(_row, snapshots)])


def columns(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _row(job: Snapshot) -> tuple[str, ...]:
    submitted = datetime.fromtimestamp(job.submitted_at).strftime("%Y-%m-%d %H:%M")
    took = format_duration((job.ended_at or job.as_of) - job.submitted_at)
    latest = "".join(f"{name[:30]}={value:.4g}" for name, value in list(_latest(job).items())[:1])
    return job.id, job.name, job.state, job.backend, job.shape, submitted, took, latest or job.activity[:50]


def as_json(job: Snapshot, *, detailed: bool = False) -> dict[str, Any]:
    """These keys are public: scripts depend on them."""
    summary = {
        "id": job.id,
        "name": job.name,
        "state": job.state,
        "activity": job.activity,
        "backend": job.backend,
        "link": job.link or None,
        "framework": job.framework,
        "shape": job.shape,
        "submitted_at": _moment(job.submitted_at),
        "started_at": _moment(job.started_at),
        "ended_at": _moment(job.ended_at),
        "metrics": _latest(job),
        "error": job.failure and (str(job.failure) if detailed else job.failure.summary),
    }
    details = {
        "ranks": [vars(rank) for rank in job.ranks],
        "details": dict(job.details),
        "pull": job.pull,
        "notes": job.notes,
        "warnings": job.warnings,
        "log_lines": job.log_lines,
        "artifact_count": job.artifact_count,
    }
    return summary | details if detailed else summary


def _latest(job: Snapshot) -> dict[str, float]:
    latest = {curve.name: curve.points[-1][1] for curve in job.curves if curve.points}
    return {name: value for name, value in latest.items() if math.isfinite(value)}


def _moment(seconds: float | None) -> str | None:
    return (
        None if seconds is None else datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")
    )
