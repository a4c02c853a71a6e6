"""Renders a sweep's card in HTML. Its table of trials is also the legend of their curves."""

from __future__ import annotations

import math

from ...snapshot import SweepSnapshot
from ..content import chart, phrases, trials
from ..content.chart import RED
from . import elements
from .elements import CODE, MUTED, SECTION, div, escaped, span


def sweep_html(sweep: SweepSnapshot) -> str:
    table = trials.table(sweep)
    tally = div(f"margin-top:6px;{MUTED}", trials.tally(job.state for job in sweep.trials))
    named = (escaped(phrases.shortened(name)) for name in (*table.names, *table.metrics))
    heading = ["Trial", "State", *named, "Time", "Job", ""]
    rows = elements.table(heading, [_cells(index, row) for index, row in enumerate(table.rows)])
    charts = (_chart(table, column) for column in range(len(table.metrics)))
    return elements.frame(
        sweep.state,
        div("padding:8px 12px", elements.title(sweep), tally),
        elements.messages(*trials.messages(sweep)),
        div(SECTION, rows, div(f"font-size:12px;{MUTED}", table.left_out)),
        div(f"{SECTION};display:flex;flex-wrap:wrap;gap:8px 24px", *charts),
        elements.footer(sweep, trials.hours(sweep), sweep.trials[0].receipt if sweep.trials else ()),
    )


def _cells(index: int, row: trials.Row) -> list[str]:
    job, (colour, kind) = row.job, chart.pen(index)
    line = f"display:inline-block;width:20px;margin:0 6px 3px 0;border-top:2px {kind} {colour}"
    remark = f"min-width:160px;white-space:normal;{f'color:{RED}' if job.failure else MUTED}"
    return [
        f'<span style="{line}"></span>{row.number}',
        f"{span(f'color:{elements.colour_of(job.state)}', phrases.mark(job.state))} {job.state}",
        *map(escaped, row.values),
        *(span("font-weight:600", value) for value in row.latest),
        row.time,
        span(f"{CODE};{MUTED}", escaped(job.id)),
        div(remark, escaped(row.remark)),
    ]


def _chart(table: trials.TrialTable, column: int) -> str:
    curves = {
        index: (row.number, curve)
        for index, row in enumerate(table.rows)
        if (curve := row.curves[column]) and any(math.isfinite(value) for _, value in curve.points)
    }
    if not any(chart.is_drawable(curve) for _, curve in curves.values()):
        return ""
    name = phrases.shortened(table.metrics[column])
    picture = elements.picture(chart.overlay(curves), f"Curves of {name}, one for each trial", chart.TALL)
    return div(f"width:{chart.WIDE}px", div(MUTED, escaped(name)), picture)
