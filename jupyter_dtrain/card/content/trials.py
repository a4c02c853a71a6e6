"""Builds the table of a sweep's trials, whose size is bounded however large the grid is."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ...snapshot import Curve, Snapshot, State, SweepSnapshot, Usage
from . import phrases, resources

MOST_ROWS = 24
_MOST_METRICS = 3
_MOST_MESSAGES = 5
_LONGEST_REMARK = 200
_PREFERRED = (State.RUNNING, State.SUCCEEDED, State.FAILED)


@dataclass(frozen=True)
class Row:
    job: Snapshot
    number: int
    values: list[str]
    curves: list[Curve | None]  # one for each of the table's metrics

    @property
    def latest(self) -> list[str]:
        return [phrases.format_number(curve.points[-1][1]) if curve else "" for curve in self.curves]

    @property
    def time(self) -> str:
        return phrases.elapsed(self.job) if self.job.started_at else ""

    @property
    def remark(self) -> str:
        job = self.job
        stall = job.stacks.headline if job.stacks and job.stacks.reason == "stalled" else ""
        text = job.failure.summary if job.failure else stall or job.activity or phrases.attempt(job)
        return phrases.shortened(text, _LONGEST_REMARK)


@dataclass(frozen=True)
class TrialTable:
    names: list[str]  # the names of the swept variables
    metrics: list[str]
    rows: list[Row]
    left_out: str


def table(sweep: SweepSnapshot, most: int = MOST_ROWS) -> TrialTable:
    reported = Counter(curve.name for job in sweep.trials for curve in job.curves if curve.points)
    metrics = [name for name, _ in reported.most_common(_MOST_METRICS)]
    rows = [_row(job, index, metrics) for index, job in enumerate(sweep.trials)]
    loss = next((index for index, name in enumerate(metrics) if "loss" in name.lower()), None)
    ranked = _most_useful_first(rows, loss, most)
    rest = tally(row.job.state for row in ranked[most:])
    first = sweep.trials[0].trial if sweep.trials else None
    return TrialTable(
        [name for name, _ in first.values] if first else [],
        metrics,
        sorted(ranked[:most], key=lambda row: row.number),
        rest and f"Not shown: {rest}. dtrain list shows them all.",
    )


def tally(states: Iterable[str]) -> str:
    counts = Counter(states)
    return " · ".join(f"{counts[state]:,} {state}" for state in State if counts[state])


def messages(sweep: SweepSnapshot) -> tuple[list[str], list[str], list[str]]:
    """Returns the trials' distinct warnings, hints and notes. Trials share one cell, so most are repeats."""
    warnings = dict.fromkeys(warning for job in sweep.trials for warning in job.warnings)
    hints = dict.fromkeys(hint for job in sweep.trials for hint in job.usage.hints)
    notes = dict.fromkeys(note for job in sweep.trials for note in job.notes)
    return list(warnings)[:_MOST_MESSAGES], list(hints)[:_MOST_MESSAGES], list(notes)[:_MOST_MESSAGES]


def hours(sweep: SweepSnapshot) -> list[str]:
    used = [job.usage for job in sweep.trials]
    return resources.hours(
        Usage((), sum(each.node_hours for each in used), sum(each.gpu_hours for each in used))
    )


def _row(job: Snapshot, index: int, metrics: Sequence[str]) -> Row:
    curves = {curve.name: curve for curve in job.curves if curve.points}
    values = [phrases.shortened(value) for _, value in job.trial.values] if job.trial else []
    return Row(job, job.trial.number if job.trial else index, values, [curves.get(name) for name in metrics])


def _most_useful_first(rows: Sequence[Row], loss: int | None, most: int) -> list[Row]:
    """Sorts rows by state, then lowest loss. The `_PREFERRED` states share the first `most` rows equally."""

    def score(row: Row) -> float:
        curve = row.curves[loss] if loss is not None and row.job.state.finished else None
        return math.inf if not curve or math.isnan(curve.points[-1][1]) else curve.points[-1][1]

    groups = [sorted((row for row in rows if row.job.state == state), key=score) for state in _PREFERRED]
    share = max(1, most // len(groups))
    return [
        *(row for group in groups for row in group[:share]),
        *(row for group in groups for row in group[share:]),
        *(row for row in rows if row.job.state not in _PREFERRED),
    ]
