"""The card in HTML.

An untrusted notebook loses <style>, inline <svg> and CSS variables. So styles are inline, pictures are data
URIs, and the theme shows through: text takes its colour, and surfaces are translucent.
"""

from __future__ import annotations

import base64
import html
import itertools
import time
from collections.abc import Iterator, Sequence

from ..escapes import uncoloured
from ..snapshot import Curve, Failure, Rank, Snapshot
from . import chart, phrases
from .ansi import AMBER, BLUE, GREEN, GREY, RED, tint, to_html

_MOST_CHIPS = 16  # more ranks than this are drawn as small squares
_MOST_SQUARES = 512
_LOG_BYTES = 16_000
_LOG_HEIGHT = 209  # twelve lines
_MOST_ITEMS = 40
_LONGEST_TEXT = 1000

_STATE_COLOURS = {"running": BLUE, "succeeded": GREEN, "failed": RED}
_RULE = f"1px solid {tint(GREY, 0.3)}"
_MUTED = "opacity:0.7"
_ROW = "display:flex;flex-wrap:wrap;align-items:baseline;gap:4px 12px"
_SECTION = f"padding:8px 12px;border-top:{_RULE}"
_FAINT = "opacity:0.55"
_CODE = "font-family:Menlo,Consolas,monospace;font-size:12px;background-color:transparent;padding:0"
_PRE = f"{_CODE};color:inherit;margin:0;line-height:1.45;white-space:pre-wrap;word-break:normal"


def render_html(snapshot: Snapshot, *, traceback: bool = True) -> str:
    """The card for a notebook. With `traceback=False`, a failure shows only its summary."""
    sections = [
        _header(snapshot),
        _failure(snapshot.failure, traceback) if snapshot.failure else "",
        _messages(snapshot),
        _curves(snapshot.curves),
        _figures(snapshot.figures),
        _log(snapshot),
        _footer(snapshot),
    ]
    style = (
        f"border:{_RULE};border-left:3px solid {_colour(snapshot.state)};border-radius:2px;margin:2px 0;"
        "font-size:13px;line-height:1.5;overflow-wrap:break-word;word-break:break-word;overflow:hidden"
    )
    # Without the last two classes, MathJax would typeset whatever lies between two dollar signs.
    classes = "dtrain-card tex2jax_ignore mathjax_ignore"
    return f'<div class="{classes}" style="{style}">{"".join(sections)}</div>'


def _header(snapshot: Snapshot) -> str:
    state = f"{phrases.mark(snapshot.state)} {snapshot.state.capitalize()}"
    title = [
        _span(f"color:{_colour(snapshot.state)};font-weight:600", state),
        _span("font-weight:600", _text(snapshot.name or snapshot.id)),
        _span(_MUTED, _text(" · ".join(phrases.facts(snapshot)))),
        _link(snapshot.link),
        _span("margin-left:auto", phrases.elapsed(snapshot)),
    ]
    activity = _span("", _text(snapshot.activity))
    detail = _div(f"{_ROW};margin-top:6px", _ranks(snapshot.ranks), activity)
    return _div("padding:8px 12px", _div(_ROW, *title), detail, _squares(snapshot.ranks))


def _link(url: str) -> str:
    if not url.startswith("https://"):
        return ""
    return f'<a href="{_text(url)}" target="_blank" rel="noopener" style="color:{BLUE}">Console</a>'


def _ranks(ranks: Sequence[Rank]) -> str:
    if not ranks:
        return ""
    chips = map(_chip, ranks if len(ranks) <= _MOST_CHIPS else ())
    summary = " · ".join(phrase for _, phrase in phrases.rank_states(ranks))
    row = _span("display:flex;flex-wrap:wrap;gap:3px", *chips)
    return _span(_MUTED, "Ranks") + row + _span(_MUTED, _text(summary))


def _squares(ranks: Sequence[Rank]) -> str:
    if not _MOST_CHIPS < len(ranks) <= _MOST_SQUARES:
        return ""
    runs = itertools.groupby(rank.state for rank in ranks)
    squares = (_span(f"color:{_colour(state)}", "■" * len([*run])) for state, run in runs)
    style = "margin-top:4px;font-family:monospace;line-height:11px;letter-spacing:2px;word-break:break-all"
    return _div(style, *squares)


def _chip(rank: Rank) -> str:
    colour = _colour(rank.state)
    title = _text(f"rank {rank.rank}: {rank.state}, {rank.role} on node {rank.node}")
    style = f"padding:0 6px;border-radius:2px;font-size:11px;background-color:{tint(colour, 0.18)}"
    mark = _span(f"color:{colour}", phrases.mark(rank.state))
    return f'<span title="{title}" style="{style}">{mark} {rank.rank}</span>'


def _failure(failure: Failure, traceback: bool) -> str:
    parts = [_div("font-weight:600;white-space:pre-wrap", _text(failure.summary))]
    if traceback:
        parts.append(_div("margin-top:6px", _scrolled(to_html(failure.traceback), height=320)))
        parts.append(_div("margin-top:6px;white-space:pre-wrap", _text(failure.hint)))
    return _div(f"{_SECTION};background-color:{tint(RED, 0.1)}", *parts)


def _messages(snapshot: Snapshot) -> str:
    label = _span(f"color:{AMBER};font-weight:600", "Warning ")
    warnings = (_div("white-space:pre-wrap", label, warning) for warning in _texts(snapshot.warnings))
    notes = (_div(f"white-space:pre-wrap;{_MUTED}", note) for note in _texts(snapshot.notes))
    return _div(f"{_SECTION};background-color:{tint(AMBER, 0.1)}", *warnings) + _div(_SECTION, *notes)


def _curves(curves: Sequence[Curve]) -> str:
    charts = [_chart(curve) for curve in curves if chart.is_drawable(curve)]
    values = [_latest(curve) for curve in curves if curve.points and not chart.is_drawable(curve)]
    rows = (_div("display:flex;flex-wrap:wrap;gap:8px 24px;margin:2px 0", *row) for row in (charts, values))
    return _div(_SECTION, *rows)


def _chart(curve: Curve) -> str:
    data = base64.b64encode(chart.svg(curve).encode()).decode()
    picture = _image("svg+xml", data, f"Curve of {curve.name}", f"height:{chart.HEIGHT}px")
    return _div(f"width:{chart.WIDTH}px", _latest(curve), picture)


def _latest(curve: Curve) -> str:
    name = _span(f"{_MUTED};overflow:hidden;text-overflow:ellipsis;white-space:nowrap", _text(curve.name))
    value = _span("font-weight:600", phrases.format_number(curve.points[-1][1]))
    return _div("display:flex;gap:8px;min-width:0", name, value)


def _figures(figures: Sequence[str]) -> str:
    style = "max-height:320px;background-color:white"  # a transparent figure expects white paper
    images = (_div("max-width:100%", _image("png", png, "A figure from the job", style)) for png in figures)
    return _div(f"{_SECTION};{_ROW}", *images)


def _log(snapshot: Snapshot) -> str:
    tag_width = max((len(line.source) for line in snapshot.tail), default=0)
    rows: list[str] = []
    room = _LOG_BYTES
    for line in reversed(snapshot.tail):
        row = _span(_FAINT, _text(line.source.ljust(tag_width + 2))) + to_html(line.text)
        room -= len(row.encode())
        if room < 0 and rows:
            break
        rows.append(row)
    earlier = snapshot.log_lines - len(rows)
    if rows and earlier > 0:
        rows.append(_span(_FAINT, f"… {phrases.counted(earlier, 'earlier line')}"))
    pane = _scrolled("\n".join(reversed(rows)), _LOG_HEIGHT)
    return _div(f"{_SECTION};background-color:{tint(GREY, 0.07)}", pane)


def _footer(snapshot: Snapshot) -> str:
    typed = (_element("code", _CODE, f"%{_text(command)}") for command in phrases.commands(snapshot))
    # A saved notebook, or a reloaded page, goes on saying "Running".
    as_of = time.strftime("as of %b %d, %H:%M:%S %Z", time.localtime(snapshot.as_of))
    row = [
        _span("", _text(" · ".join(phrases.outcome(snapshot)))),
        _span(f"{_ROW};gap:0 16px;{_MUTED}", *typed),
        _span(f"margin-left:auto;{_MUTED}", "" if snapshot.state.finished else as_of),
    ]
    return _div(f"{_SECTION};font-size:12px", _receipt(snapshot.receipt), _div(_ROW, *row))


def _receipt(receipt: Sequence[str]) -> str:
    if len(receipt) < 2:
        return _div(_MUTED, *_texts(receipt))
    summary = f'<summary style="cursor:pointer;{_MUTED}">{_text(receipt[0])}</summary>'
    details = _div("padding:4px 14px", _element("pre", _PRE, "\n".join(_texts(receipt[1:]))))
    return f"<details>{summary}{details}</details>"


def _scrolled(markup: str, height: int) -> str:
    """Preformatted text. A reversed column starts out scrolled to its end, with no script."""
    style = f"max-height:{height}px;overflow-y:auto;display:flex;flex-direction:column-reverse"
    return _div(style, _div("flex-shrink:0", _element("pre", _PRE, markup)))


def _image(kind: str, data: str, description: str, style: str) -> str:
    source = f"data:image/{kind};base64,{html.escape(data)}"
    style = f"display:block;margin:0;max-width:100%;{style}"
    return f'<img src="{source}" alt="{_text(description)}" style="{style}">'


def _colour(state: str) -> str:
    return _STATE_COLOURS.get(state, GREY)


def _text(text: str) -> str:
    """The way in for all that users wrote or named, bar logs and tracebacks, which `to_html` escapes."""
    return html.escape(uncoloured(text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + "…"))


def _texts(items: Sequence[str]) -> Iterator[str]:
    yield from map(_text, items[:_MOST_ITEMS])
    if len(items) > _MOST_ITEMS:
        yield f"… and {len(items) - _MOST_ITEMS:,} more"


def _div(style: str, *children: str) -> str:
    return _element("div", style, "".join(children))


def _span(style: str, *children: str) -> str:
    return _element("span", style, "".join(children))


def _element(tag: str, style: str, content: str) -> str:
    """Nothing at all when it has no content, so that empty sections vanish."""
    attribute = style and f' style="{style}"'
    return content and f"<{tag}{attribute}>{content}</{tag}>"
