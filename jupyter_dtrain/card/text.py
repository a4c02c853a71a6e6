"""The card in text, for a terminal and for front ends that show no HTML."""

from __future__ import annotations

import textwrap
import unicodedata
from collections.abc import Sequence

from ..escapes import COLOUR, printable, uncoloured
from ..snapshot import Curve, Snapshot
from . import chart, phrases

_BOLD, _DIM, _RED, _GREEN, _YELLOW, _BLUE, _RESET = (f"\x1b[{code}m" for code in (1, 2, 31, 32, 33, 34, 0))
_STATE_COLOURS = {"running": _BLUE, "succeeded": _GREEN, "failed": _RED}
_INDENT = "  "
_LOG_LINES = 15
_FEWEST_LOG_LINES = 3
_SPARKLINE_WIDTH = 40
_LONGEST_NAME = 28


def render_text(
    snapshot: Snapshot,
    *,
    colour: bool = False,
    width: int = 100,
    height: int | None = None,
    log: bool = True,
    traceback: bool = True,
) -> str:
    """The card, with no line wider than `width`. To fit `height`, the least telling parts shrink first."""
    room = max(1, width - len(_INDENT))
    status = _status(snapshot, room)
    messages = _messages(snapshot, room)
    curves = _curves(snapshot.curves, room)
    tail = _log(snapshot) if log else []
    failure = _failure(snapshot, room, traceback)
    footer = _footer(snapshot, room)
    body = [status, messages, curves, tail, failure, footer]

    if height is not None:
        for section, fewest in [
            (tail, _FEWEST_LOG_LINES),
            *((section, 0) for section in (curves, messages, tail, footer, failure, status)),
        ]:
            excess = 1 + sum(map(len, body)) - height
            for _ in range(min(excess, len(section) - fewest)):
                section.pop(0 if section is tail else -1)

    lines = [_title(snapshot), *(_INDENT + line for section in body for line in section)]
    text = "\n".join(_clip(line, width).rstrip() for line in lines)
    return text if colour else uncoloured(text)


def columns(line: str) -> int:
    """How wide a line is in a terminal."""
    plain = uncoloured(line)
    return len(plain) if plain.isascii() else sum(map(_character_columns, plain))


def _title(snapshot: Snapshot) -> str:
    state = f"{phrases.mark(snapshot.state)} {snapshot.state}"
    return "  ".join(
        [
            _paint(_BOLD + _STATE_COLOURS.get(snapshot.state, ""), state),
            _paint(_BOLD, snapshot.name or snapshot.id),
            phrases.elapsed(snapshot),
            _paint(_DIM, " · ".join(phrases.facts(snapshot))),
        ]
    )


def _status(snapshot: Snapshot, room: int) -> list[str]:
    states = phrases.rank_states(snapshot.ranks)
    ranks = " · ".join(_paint(_STATE_COLOURS.get(state, ""), phrase) for state, phrase in states)
    return [*([f"Ranks: {ranks}"] if ranks else []), *_wrap("", snapshot.activity, room)]


def _messages(snapshot: Snapshot, room: int) -> list[str]:
    warnings = (line for warning in snapshot.warnings for line in _wrap(_YELLOW, f"Warning: {warning}", room))
    notes = (line for note in (*snapshot.notes, *snapshot.receipt[:1]) for line in _wrap(_DIM, note, room))
    return [*warnings, *notes]


def _curves(curves: Sequence[Curve], room: int) -> list[str]:
    named = [(_clip(_paint("", curve.name), _LONGEST_NAME), curve) for curve in curves if curve.points]
    name_width = max((columns(name) for name, _ in named), default=0)
    lines = []
    for name, curve in named:
        label = (
            f"{name}{' ' * (name_width - columns(name))} {phrases.format_number(curve.points[-1][1]):>10}  "
        )
        width = min(_SPARKLINE_WIDTH, room - columns(label))
        drawn = chart.sparkline(curve, width) if width > 0 and chart.is_drawable(curve) else ""
        lines.append(label + _paint(_BLUE, drawn))
    return lines


def _log(snapshot: Snapshot) -> list[str]:
    shown = snapshot.tail[-_LOG_LINES:]
    tag_width = max((len(line.source) for line in shown), default=0)
    return [f"{_paint(_DIM, f'{line.source:{tag_width}} │')} {printable(line.text)}" for line in shown]


def _failure(snapshot: Snapshot, room: int, traceback: bool) -> list[str]:
    failure = snapshot.failure
    if failure is None:
        return []
    details = [*_wrap("", failure.traceback, room), *_wrap(_YELLOW, failure.hint, room)]
    return _wrap(_BOLD + _RED, failure.summary, room) + (details if traceback else [])


def _footer(snapshot: Snapshot, room: int) -> list[str]:
    figures = [f"{phrases.counted(len(snapshot.figures), 'figure')} not shown"] if snapshot.figures else []
    commands = phrases.commands(snapshot)
    together = " · ".join(commands)
    return [
        *_wrap("", " · ".join(phrases.outcome(snapshot) + figures), room),
        *_wrap("", snapshot.link, room),
        *(_paint(_DIM, line) for line in ([together] if len(together) <= room else commands)),
    ]


def _paint(colour: str, text: str) -> str:
    plain = uncoloured(text).replace("\n", " ").expandtabs()
    return colour + plain + _RESET if colour and plain else plain


def _wrap(colour: str, text: str, room: int) -> list[str]:
    lines = []
    for paragraph in uncoloured(text).expandtabs().splitlines():
        fits = room * len(paragraph) // max(1, columns(paragraph))  # fewer characters, when they are wide
        lines += textwrap.wrap(paragraph, max(1, fits), break_on_hyphens=False) or [""]
    return [_paint(colour, line) for line in lines]


def _clip(line: str, width: int) -> str:
    """Cut a line to a width, and end any colour that it leaves on."""
    if columns(line) > width:
        parts, room = COLOUR.split(line), width - 1
        for index in range(0, len(parts), 2):  # text and colours alternate
            kept = [character for character in parts[index] if (room := room - columns(character)) >= 0]
            parts[index] = "".join(kept)
        line = "".join(parts) + "…"
    return line + _RESET if "\x1b" in line.rpartition(_RESET)[2] else line


def _character_columns(character: str) -> int:
    return 0 if unicodedata.combining(character) else 1 + (unicodedata.east_asian_width(character) in "WF")
