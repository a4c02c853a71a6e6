"""Renders a sweep's card in text."""

from __future__ import annotations

from ...snapshot import State, SweepSnapshot
from ..content import chart, phrases, trials
from . import terminal
from .terminal import BLUE, DIM, RED, STATE_COLOURS, paint, wrap

_SPARKLINE_WIDTH = 12


def sweep_lines(sweep: SweepSnapshot, room: int, height: int | None) -> list[str]:
    """Returns the lines below the title. To fit `height`, it shows fewer trials."""
    for most in range(min(trials.MOST_ROWS, len(sweep.trials)), 1, -1):
        lines = _lines(sweep, room, most)
        if height is None or len(lines) <= height:
            return lines
    return _lines(sweep, room, 1)[:height]


def _lines(sweep: SweepSnapshot, room: int, most: int) -> list[str]:
    table = trials.table(sweep, most)
    heading = ["trial", "job", "state", *map(phrases.shortened, (*table.names, *table.metrics)), "time", ""]
    first, *rows = terminal.table(heading, [_cells(row) for row in table.rows])
    lines = [
        *wrap("", " · ".join([trials.tally(job.state for job in sweep.trials), *trials.hours(sweep)]), room),
        first,
    ]
    for row, line in zip(table.rows, rows, strict=True):
        lines.append(line)
        if row.job.state != State.PENDING:  # a failure or a stall gets its own lines, to have room
            lines += (f"    {each}" for each in wrap(RED if row.job.failure else DIM, row.remark, room - 4))
    lines += wrap(DIM, table.left_out, room) + terminal.messages(*trials.messages(sweep), room)
    return lines + terminal.dim_line(phrases.commands(sweep), room)


def _cells(row: trials.Row) -> list[str]:
    job, curve = row.job, row.curves[0] if row.curves else None
    drawn = chart.sparkline(curve, _SPARKLINE_WIDTH) if curve and chart.is_drawable(curve) else ""
    return [
        str(row.number),
        paint("", job.id),
        paint(STATE_COLOURS.get(job.state, ""), f"{phrases.mark(job.state)} {job.state}"),
        *(paint("", value) for value in row.values),
        *row.latest,
        row.time,
        paint(DIM, row.remark) if job.state == State.PENDING else paint(BLUE, drawn),
    ]
