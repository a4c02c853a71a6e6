"""Renders snapshots as the JSON of `--json` and the REST API. Scripts depend on these keys."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

from ..snapshot import Snapshot, Stacks, SweepSnapshot
from .content.phrases import split_line


def as_json(job: Snapshot, *, detailed: bool = False) -> dict[str, Any]:
    summary = {
        "id": job.id,
        "name": job.name,
        "state": job.state,
        "activity": job.activity,
        "backend": job.backend,
        "link": job.link or None,
        "framework": job.framework,
        "shape": job.shape,
        "submitted_at": iso_time(job.submitted_at),
        "started_at": iso_time(job.started_at),
        "ended_at": iso_time(job.ended_at),
        "metrics": latest_metrics(job),
        "error": job.failure and (str(job.failure) if detailed else job.failure.summary),
        "attempt": len(job.attempts) + 1,
        "retries": job.retries,
        "trial": job.trial and {**vars(job.trial), "values": dict(job.trial.values)},
    }
    if not detailed:
        return summary
    return summary | {
        "timeout": job.timeout,
        "deadline": iso_time(job.deadline),
        "attempts": [{**vars(each), "ended_at": iso_time(each.ended_at)} for each in job.attempts],
        "stacks": job.stacks and stacks_as_json(job.stacks),
        "usage": asdict(job.usage),
        "ranks": [vars(rank) for rank in job.ranks],
        "details": dict(job.details),
        "pull": job.pull,
        "kept": job.kept,
        "splits": [{**vars(each), "text": split_line(each)} for each in job.splits],
        "notes": job.notes,
        "warnings": job.warnings,
        "log_lines": job.log_lines,
        "artifact_count": job.artifact_count,
    }


def stacks_as_json(stacks: Stacks) -> dict[str, Any]:
    return {**asdict(stacks), "taken_at": iso_time(stacks.taken_at)}


def sweep_as_json(sweep: SweepSnapshot) -> dict[str, Any]:
    return {
        "id": sweep.id,
        "name": sweep.name,
        "state": sweep.state,
        "max_parallel": sweep.max_parallel,
        "counts": Counter(job.state for job in sweep.trials),
        "node_hours": sum(job.usage.node_hours for job in sweep.trials),
        "gpu_hours": sum(job.usage.gpu_hours for job in sweep.trials),
        "trials": [as_json(job) for job in sweep.trials],
    }


def latest_metrics(job: Snapshot) -> dict[str, float]:
    latest = {curve.name: curve.points[-1][1] for curve in job.curves if curve.points}
    return {name: value for name, value in latest.items() if math.isfinite(value)}


def iso_time(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")
