"""Jobs as a table, and as JSON."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

from ...card import format_duration
from ...card.content import phrases, trials
from ...snapshot import Snapshot, Stacks, SweepSnapshot
from ...wording import counted


def table(snapshots: Sequence[Snapshot]) -> str:
    """A sweep has a row of its own, where its first job would be, with its trials below it."""
    rows: list[Sequence[str]] = [("ID", "NAME", "STATE", "BACKEND", "SHAPE", "SUBMITTED", "TIME", "LATEST")]
    groups: dict[str, list[Snapshot]] = {}
    for job in snapshots:
        groups.setdefault(job.trial.sweep if job.trial else job.id, []).append(job)
    for jobs in groups.values():
        jobs.sort(key=lambda job: job.trial.number if job.trial else 0)
        if trial := jobs[0].trial:
            sweep = SweepSnapshot(trial.sweep, trial.name, tuple(jobs), 0)
            shape, tally = counted(len(jobs), "trial"), trials.tally(job.state for job in jobs)
            rows.append((sweep.id, sweep.name, sweep.state, jobs[0].backend, shape, *_times(sweep), tally))
        rows += map(_row, jobs)
    return columns(rows)


def columns(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _times(job: phrases.Shown) -> tuple[str, str]:
    submitted = datetime.fromtimestamp(job.submitted_at).strftime("%Y-%m-%d %H:%M")
    return submitted, format_duration((job.ended_at or job.as_of) - job.submitted_at)


def _row(job: Snapshot) -> tuple[str, ...]:
    latest = "".join(f"{name[:30]}={value:.4g}" for name, value in list(_latest(job).items())[:1])
    name = f"  {job.trial.number}: {phrases.swept(job.trial)}" if job.trial else job.name
    return job.id, name, job.state, job.backend, job.shape, *_times(job), latest or job.activity[:50]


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
        "submitted_at": moment(job.submitted_at),
        "started_at": moment(job.started_at),
        "ended_at": moment(job.ended_at),
        "metrics": _latest(job),
        "error": job.failure and (str(job.failure) if detailed else job.failure.summary),
        "attempt": len(job.attempts) + 1,
        "retries": job.retries,
        "trial": job.trial and {**vars(job.trial), "values": dict(job.trial.values)},
    }
    if not detailed:
        return summary
    return summary | {
        "timeout": job.timeout,
        "deadline": moment(job.deadline),
        "attempts": [{**vars(each), "ended_at": moment(each.ended_at)} for each in job.attempts],
        "stacks": job.stacks and stacks_as_json(job.stacks),
        "usage": asdict(job.usage),
        "ranks": [vars(rank) for rank in job.ranks],
        "details": dict(job.details),
        "pull": job.pull,
        "kept": job.kept,
        "notes": job.notes,
        "warnings": job.warnings,
        "log_lines": job.log_lines,
        "artifact_count": job.artifact_count,
    }


def stacks_as_json(stacks: Stacks) -> dict[str, Any]:
    return {**asdict(stacks), "taken_at": moment(stacks.taken_at)}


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


def _latest(job: Snapshot) -> dict[str, float]:
    latest = {curve.name: curve.points[-1][1] for curve in job.curves if curve.points}
    return {name: value for name, value in latest.items() if math.isfinite(value)}


def moment(seconds: float | None) -> str | None:
    return (
        None if seconds is None else datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")
    )
