"""Renders a job's card in text, for a terminal and for front ends that show no HTML."""

from __future__ import annotations

from collections.abc import Sequence

from ...escapes import printable
from ...snapshot import Curve, Snapshot, Stacks, Usage
from ...wording import counted
from ..content import chart, phrases, resources
from . import terminal
from .terminal import BLUE, BOLD, DIM, RED, STATE_COLOURS, YELLOW, clip, columns, paint, wrap

_LOG_LINES = 15
_FEWEST_LOG_LINES = 3
_SPARKLINE_WIDTH = 40
_LONGEST_NAME = 28


def job_lines(snapshot: Snapshot, room: int, height: int | None, *, log: bool, traceback: bool) -> list[str]:
    """Returns the lines below the title. To fit `height`, the least useful sections shrink first."""
    status = _status(snapshot, room)
    messages = _messages(snapshot, room)
    curves = _curves(snapshot.curves, room)
    tail = _log(snapshot) if log else []
    usage = _usage(snapshot.usage, room)
    stacks = _stacks(snapshot.stacks, room) if snapshot.stacks else []
    failure = _failure(snapshot, room, traceback)
    footer = _footer(snapshot, room)
    body = [status, messages, curves, tail, usage, stacks, failure, footer]

    if height is not None:
        for section, fewest in [
            (tail, _FEWEST_LOG_LINES),
            *((section, 0) for section in (usage, curves, messages, tail, footer, stacks, failure, status)),
        ]:
            excess = sum(map(len, body)) - height
            for _ in range(min(excess, len(section) - fewest)):
                section.pop(0 if section is tail else -1)
    return [line for section in body for line in section]


def _status(snapshot: Snapshot, room: int) -> list[str]:
    states = phrases.rank_states(snapshot.ranks)
    ranks = " · ".join(paint(STATE_COLOURS.get(state, ""), phrase) for state, phrase in states)
    limit = wrap(DIM, phrases.time_limit(snapshot), room)
    return [*([f"Ranks: {ranks}"] if ranks else []), *wrap("", snapshot.activity, room), *limit]


def _messages(snapshot: Snapshot, room: int) -> list[str]:
    attempts = (line for each in phrases.earlier_attempts(snapshot) for line in wrap("", each, room))
    notes = (*snapshot.notes, *snapshot.receipt[:1])
    splits = (line for each in snapshot.splits for line in wrap("", phrases.split_line(each), room))
    return [*splits, *attempts, *terminal.messages(snapshot.warnings, snapshot.usage.hints, notes, room)]


def _stacks(stacks: Stacks, room: int) -> list[str]:
    groups, rest = phrases.stack_groups(stacks)
    lines = wrap(BOLD, f"{stacks.headline} ({phrases.taken(stacks)})", room)
    for group in groups:
        text = f"{group.who}: {group.where}"
        lines += wrap(YELLOW, f"{text} {phrases.ODD}", room) if group.odd else wrap("", text, room)
    return lines + wrap(DIM, rest, room)


def _usage(usage: Usage, room: int) -> list[str]:
    hours = " · ".join(resources.hours(usage))
    if not 1 < len(usage.nodes) <= resources.FEW_NODES:
        return terminal.dim_line([resources.summary(usage), hours], room)
    heading, *rows = resources.table(usage)
    return terminal.table(heading, rows) + wrap(DIM, hours, room)


def _curves(curves: Sequence[Curve], room: int) -> list[str]:
    named = [(clip(paint("", curve.name), _LONGEST_NAME), curve) for curve in curves if curve.points]
    name_width = max((columns(name) for name, _ in named), default=0)
    lines = []
    for name, curve in named:
        padding, latest = " " * (name_width - columns(name)), phrases.format_number(curve.points[-1][1])
        label = f"{name}{padding} {latest:>10}  "
        width = min(_SPARKLINE_WIDTH, room - columns(label))
        drawn = chart.sparkline(curve, width) if width > 0 and chart.is_drawable(curve) else ""
        lines.append(label + paint(BLUE, drawn))
    return lines


def _log(snapshot: Snapshot) -> list[str]:
    shown = snapshot.tail[-_LOG_LINES:]
    tag_width = max((len(line.source) for line in shown), default=0)
    return [f"{paint(DIM, f'{line.source:{tag_width}} │')} {printable(line.text)}" for line in shown]


def _failure(snapshot: Snapshot, room: int, traceback: bool) -> list[str]:
    failure = snapshot.failure
    if failure is None:
        return []
    details = [*wrap("", failure.traceback, room), *wrap(YELLOW, failure.hint, room)]
    return wrap(BOLD + RED, failure.summary, room) + (details if traceback else [])


def _footer(snapshot: Snapshot, room: int) -> list[str]:
    figures = [f"{counted(len(snapshot.figures), 'figure')} not shown"] if snapshot.figures else []
    return [
        *wrap("", " · ".join(phrases.outcome(snapshot) + figures), room),
        *wrap("", snapshot.link, room),
        *terminal.dim_line(phrases.commands(snapshot), room),
    ]
