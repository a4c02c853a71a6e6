"""Provides the building blocks of HTML cards.

An untrusted notebook loses <style>, inline <svg> and CSS variables. So styles are inline and pictures are
data URIs. To suit any theme, text inherits its colour and backgrounds are translucent.
"""

from __future__ import annotations

import base64
import html
import time
from collections.abc import Iterable, Iterator, Sequence

from ...escapes import uncoloured
from ..content import phrases
from ..content.chart import AMBER, BLUE, GREEN, GREY, RED
from .ansi import tint

_MOST_ITEMS = 40
_LONGEST_TEXT = 1000

_STATE_COLOURS = {"running": BLUE, "succeeded": GREEN, "failed": RED}
RULE = f"1px solid {tint(GREY, 0.3)}"
MUTED = "opacity:0.7"
ROW = "display:flex;flex-wrap:wrap;align-items:baseline;gap:4px 12px"
SECTION = f"padding:8px 12px;border-top:{RULE}"
FAINT = "opacity:0.55"
CODE = "font-family:Menlo,Consolas,monospace;font-size:12px;background-color:transparent;padding:0"
PRE = f"{CODE};color:inherit;margin:0;line-height:1.45;white-space:pre-wrap;word-break:normal"


def frame(state: str, *sections: str) -> str:
    style = (
        f"border:{RULE};border-left:3px solid {colour_of(state)};border-radius:2px;margin:2px 0;"
        "font-size:13px;line-height:1.5;overflow-wrap:break-word;word-break:break-word;overflow:hidden"
    )
    # Without the last two classes, MathJax would typeset whatever lies between two dollar signs.
    classes = "dtrain-card tex2jax_ignore mathjax_ignore"
    return f'<div class="{classes}" style="{style}">{"".join(sections)}</div>'


def title(shown: phrases.Shown, *extras: str) -> str:
    state = f"{phrases.mark(shown.state)} {shown.state.capitalize()}"
    return div(
        ROW,
        span(f"color:{colour_of(shown.state)};font-weight:600", state),
        span("font-weight:600", escaped(shown.name or shown.id)),
        span(MUTED, escaped(" · ".join(phrases.facts(shown)))),
        *extras,
        span("margin-left:auto", phrases.elapsed(shown)),
    )


def messages(warnings: Sequence[str], hints: Sequence[str], notes: Sequence[str]) -> str:
    alerts = (
        div("white-space:pre-wrap", span(f"color:{AMBER};font-weight:600", label), item)
        for label, items in (("Warning ", warnings), ("Hint ", hints))
        for item in escaped_items(items)
    )
    muted = (div(f"white-space:pre-wrap;{MUTED}", note) for note in escaped_items(notes))
    return div(f"{SECTION};background-color:{tint(AMBER, 0.1)}", *alerts) + div(SECTION, *muted)


def footer(shown: phrases.Shown, outcome: Sequence[str], receipt: Sequence[str]) -> str:
    typed = (element("code", CODE, f"%{escaped(command)}") for command in phrases.commands(shown))
    # A saved notebook or a reloaded page still says "Running", so show when that was true.
    as_of = time.strftime("as of %b %d, %H:%M:%S %Z", time.localtime(shown.as_of))
    row = [
        span("", escaped(" · ".join(outcome))),
        span(f"{ROW};gap:0 16px;{MUTED}", *typed),
        span(f"margin-left:auto;{MUTED}", "" if shown.state.finished else as_of),
    ]
    return div(f"{SECTION};font-size:12px", _receipt(receipt), div(ROW, *row))


def _receipt(receipt: Sequence[str]) -> str:
    details = element("pre", PRE, "\n".join(escaped_items(receipt[1:])))
    return folded("".join(escaped_items(receipt[:1])), details, MUTED)


def folded(summary: str, details: str, style: str = "") -> str:
    if not details:
        return div(style, summary)
    summary = element("summary", f"cursor:pointer;{style}", summary)
    return element("details", "", summary + div("padding:4px 14px", details))


def table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Builds a table from HTML cells. It sets every style, since each front end has its own for tables."""
    cell = "padding:1px 16px 1px 0;text-align:left;vertical-align:top"
    lines = [
        "".join(f'<th style="{cell};font-weight:400;{MUTED}">{each}</th>' for each in heading),
        *("".join(f'<td style="{cell}">{each}</td>' for each in row) for row in rows),
    ]
    body = "".join(element("tr", "background-color:transparent", line) for line in lines)
    style = "margin:0;border-collapse:collapse;color:inherit;font-size:12px;white-space:nowrap"
    return div("overflow-x:auto", element("table", style, body))


def picture(svg: str, description: str, height: int) -> str:
    return image("svg+xml", base64.b64encode(svg.encode()).decode(), description, f"height:{height}px")


def scrolled(markup: str, height: int) -> str:
    """Wraps preformatted text in a pane that starts scrolled to its end, by CSS alone."""
    style = f"max-height:{height}px;overflow-y:auto;display:flex;flex-direction:column-reverse"
    return div(style, div("flex-shrink:0", element("pre", PRE, markup)))


def image(kind: str, data: str, description: str, style: str) -> str:
    source = f"data:image/{kind};base64,{html.escape(data)}"
    style = f"display:block;margin:0;max-width:100%;{style}"
    return f'<img src="{source}" alt="{escaped(description)}" style="{style}">'


def colour_of(state: str) -> str:
    return _STATE_COLOURS.get(state, GREY)


def escaped(text: str) -> str:
    """Escapes and shortens a user's text. All user text must pass through here or, for logs, `to_html`."""
    return html.escape(uncoloured(text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + "…"))


def escaped_items(items: Sequence[str]) -> Iterator[str]:
    yield from map(escaped, items[:_MOST_ITEMS])
    if len(items) > _MOST_ITEMS:
        yield f"… and {len(items) - _MOST_ITEMS:,} more"


def div(style: str, *children: str) -> str:
    return element("div", style, "".join(children))


def span(style: str, *children: str) -> str:
    return element("span", style, "".join(children))


def element(tag: str, style: str, content: str) -> str:
    """Returns an element, or "" if it has no content, so that empty sections vanish."""
    attribute = style and f' style="{style}"'
    return content and f"<{tag}{attribute}>{content}</{tag}>"
