"""Renders a job's card in HTML."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from ...snapshot import Curve, Failure, Rank, Snapshot, Split, Stack, Stacks, Usage
from ...wording import counted, split_phrase
from ..content import chart, phrases, resources
from ..content.chart import AMBER, BLUE, GREY, RED
from . import elements
from .ansi import tint, to_html
from .elements import (
    CODE,
    FAINT,
    MUTED,
    PRE,
    ROW,
    SECTION,
    colour_of,
    div,
    escaped,
    escaped_items,
    folded,
    image,
    scrolled,
    span,
)

_MOST_CHIPS = 16  # more ranks than this are drawn as small squares
_MOST_SQUARES = 512
_LOG_BYTES = 16_000
_LOG_HEIGHT = 209  # pixels, for twelve lines
_LONGEST_STACK = 4000


def job_html(snapshot: Snapshot, traceback: bool) -> str:
    return elements.frame(
        snapshot.state,
        _header(snapshot),
        _failure(snapshot.failure, traceback) if snapshot.failure else "",
        _stacks(snapshot.stacks) if snapshot.stacks else "",
        div(SECTION, *map(_split, snapshot.splits)),
        _attempts(snapshot),
        elements.messages(snapshot.warnings, snapshot.usage.hints, snapshot.notes),
        _curves(snapshot.curves),
        _figures(snapshot.figures),
        _log(snapshot),
        _usage(snapshot.usage),
        elements.footer(snapshot, phrases.outcome(snapshot), snapshot.receipt),
    )


def _header(snapshot: Snapshot) -> str:
    limit = span(f"margin-left:auto;{MUTED}", escaped(phrases.time_limit(snapshot)))
    detail = div(f"{ROW};margin-top:6px", _ranks(snapshot.ranks), span("", escaped(snapshot.activity)), limit)
    title = elements.title(snapshot, _link(snapshot.link))
    return div("padding:8px 12px", title, detail, _squares(snapshot.ranks))


def _link(url: str) -> str:
    if not url.startswith("https://"):
        return ""
    return f'<a href="{escaped(url)}" target="_blank" rel="noopener" style="color:{BLUE}">Console</a>'


def _ranks(ranks: Sequence[Rank]) -> str:
    if not ranks:
        return ""
    chips = map(_chip, ranks if len(ranks) <= _MOST_CHIPS else ())
    summary = " · ".join(phrase for _, phrase in phrases.rank_states(ranks))
    row = span("display:flex;flex-wrap:wrap;gap:3px", *chips)
    return span(MUTED, "Ranks") + row + span(MUTED, escaped(summary))


def _squares(ranks: Sequence[Rank]) -> str:
    if not _MOST_CHIPS < len(ranks) <= _MOST_SQUARES:
        return ""
    runs = itertools.groupby(rank.state for rank in ranks)
    squares = (span(f"color:{colour_of(state)}", "■" * len([*run])) for state, run in runs)
    style = "margin-top:4px;font-family:monospace;line-height:11px;letter-spacing:2px;word-break:break-all"
    return div(style, *squares)


def _chip(rank: Rank) -> str:
    colour = colour_of(rank.state)
    title = escaped(f"rank {rank.rank}: {rank.state}, {rank.role} on node {rank.node}")
    style = f"padding:0 6px;border-radius:2px;font-size:11px;background-color:{tint(colour, 0.18)}"
    mark = span(f"color:{colour}", phrases.mark(rank.state))
    return f'<span title="{title}" style="{style}">{mark} {rank.rank}</span>'


def _failure(failure: Failure, traceback: bool) -> str:
    parts = [div("font-weight:600;white-space:pre-wrap", escaped(failure.summary))]
    if traceback:
        parts.append(div("margin-top:6px", scrolled(to_html(failure.traceback), height=320)))
        parts.append(div("margin-top:6px;white-space:pre-wrap", escaped(failure.hint)))
    return div(f"{SECTION};background-color:{tint(RED, 0.1)}", *parts)


def _stacks(stacks: Stacks) -> str:
    groups, rest = phrases.stack_groups(stacks)
    headline = span("font-weight:600", escaped(stacks.headline)) + span(MUTED, phrases.taken(stacks))
    shade = tint(GREY if stacks.reason == "asked" else AMBER, 0.1)
    return div(
        f"{SECTION};background-color:{shade}", div(ROW, headline), *map(_stack, groups), div(MUTED, rest)
    )


def _stack(stack: Stack) -> str:
    who = span("font-weight:600", escaped(stack.who))
    odd = span(f"color:{AMBER};font-weight:600", f" {phrases.ODD}" * stack.odd)
    frames = stack.frames if len(stack.frames) <= _LONGEST_STACK else f"…{stack.frames[-_LONGEST_STACK:]}"
    return folded(f"{who}: {escaped(stack.where)}{odd}", elements.element("pre", PRE, to_html(frames)))


def _split(split: Split) -> str:
    name = elements.element("code", f"{CODE};color:inherit;font-weight:600", escaped(split.name))
    return div("", name, escaped(split_phrase(split.is_training, split.shares, split.reason)))


def _attempts(snapshot: Snapshot) -> str:
    lines = escaped_items(phrases.earlier_attempts(snapshot))
    return div(f"{SECTION};font-size:12px", *(div("", line) for line in lines))


def _usage(usage: Usage) -> str:
    hours = span(f"margin-left:auto;{MUTED}", " · ".join(resources.hours(usage)))
    return div(f"{SECTION};{ROW};font-size:12px", div("min-width:0", _nodes(usage)), hours)


def _nodes(usage: Usage) -> str:
    summary = escaped(resources.summary(usage))
    if len(usage.nodes) < 2:
        return summary
    heading, *rows = resources.table(usage)
    table = elements.table(heading, rows) + div(MUTED, resources.left_out(usage))
    return folded(summary, table) if len(usage.nodes) > resources.FEW_NODES else table


def _curves(curves: Sequence[Curve]) -> str:
    charts = [_chart(curve) for curve in curves if chart.is_drawable(curve)]
    values = [_latest(curve) for curve in curves if curve.points and not chart.is_drawable(curve)]
    rows = (div("display:flex;flex-wrap:wrap;gap:8px 24px;margin:2px 0", *row) for row in (charts, values))
    return div(SECTION, *rows)


def _chart(curve: Curve) -> str:
    restarts = f", with {counted(len(curve.restarts), 'restart')}" if curve.restarts else ""
    picture = elements.picture(chart.svg(curve), f"Curve of {curve.name}{restarts}", chart.HEIGHT)
    return div(f"width:{chart.WIDTH}px", _latest(curve), picture)


def _latest(curve: Curve) -> str:
    name = span(f"{MUTED};overflow:hidden;text-overflow:ellipsis;white-space:nowrap", escaped(curve.name))
    value = span("font-weight:600", phrases.format_number(curve.points[-1][1]))
    return div("display:flex;gap:8px;min-width:0", name, value)


def _figures(figures: Sequence[str]) -> str:
    style = "max-height:320px;background-color:white"  # a transparent figure assumes a white page
    images = (div("max-width:100%", image("png", png, "A figure from the job", style)) for png in figures)
    return div(f"{SECTION};{ROW}", *images)


def _log(snapshot: Snapshot) -> str:
    tag_width = max((len(line.source) for line in snapshot.tail), default=0)
    rows: list[str] = []
    room = _LOG_BYTES
    for line in reversed(snapshot.tail):
        row = span(FAINT, escaped(line.source.ljust(tag_width + 2))) + to_html(line.text)
        room -= len(row.encode())
        if room < 0 and rows:
            break
        rows.append(row)
    earlier = snapshot.log_lines - len(rows)
    if rows and earlier > 0:
        rows.append(span(FAINT, f"… {counted(earlier, 'earlier line')}"))
    pane = scrolled("\n".join(reversed(rows)), _LOG_HEIGHT)
    return div(f"{SECTION};background-color:{tint(GREY, 0.07)}", pane)
