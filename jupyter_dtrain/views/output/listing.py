"""Formats jobs as the table that `list` prints."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime

from ...card import format_duration
from ...card.content import phrases, trials
from ...card.public_json import latest_metrics
from ...snapshot import Snapshot, SweepSnapshot
from ...wording import counted, table


def job_table(snapshots: Sequence[Snapshot]) -> str:
    """Returns a row for each job. A sweep gets a row of its own, with its trials below it."""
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
    return table(rows)


def _times(job: phrases.Shown) -> tuple[str, str]:
    submitted = datetime.fromtimestamp(job.submitted_at).strftime("%Y-%m-%d %H:%M")
    return submitted, format_duration((job.ended_at or job.as_of) - job.submitted_at)


def _row(job: Snapshot) -> tuple[str, ...]:
    latest = "".join(f"{name[:30]}={value:.4g}" for name, value in list(latest_metrics(job).items())[:1])
    name = f"  {job.trial.number}: {phrases.swept(job.trial)}" if job.trial else job.name
    return job.id, name, job.state, job.backend, job.shape, *_times(job), latest or job.activity[:50]
