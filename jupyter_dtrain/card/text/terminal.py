"""Provides the building blocks of text cards: colours, wrapping, clipping and tables."""

from __future__ import annotations

import os
import textwrap
import unicodedata
from collections.abc import Sequence

from ... import wording
from ...escapes import COLOUR, uncoloured
from ..content import phrases

BOLD, DIM, RED, GREEN, YELLOW, BLUE, RESET = (f"\x1b[{code}m" for code in (1, 2, 31, 32, 33, 34, 0))
STATE_COLOURS = {"running": BLUE, "succeeded": GREEN, "failed": RED}
INDENT = "  "


def wants_colour() -> bool:
    return not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def title(shown: phrases.Shown) -> str:
    state = f"{phrases.mark(shown.state)} {shown.state}"
    name, facts = paint(BOLD, shown.name or shown.id), paint(DIM, " · ".join(phrases.facts(shown)))
    colour = BOLD + STATE_COLOURS.get(shown.state, "")
    return f"{paint(colour, state)}  {name}  {phrases.elapsed(shown)}  {facts}"


def messages(warnings: Sequence[str], hints: Sequence[str], notes: Sequence[str], room: int) -> list[str]:
    kinds = [(YELLOW, "Warning: ", warnings), (YELLOW, "Hint: ", hints), (DIM, "", notes)]
    paragraphs = (wrap(colour, label + text, room) for colour, label, texts in kinds for text in texts)
    return [line for lines in paragraphs for line in lines]


def dim_line(each: Sequence[str], room: int) -> list[str]:
    """Returns the phrases dimmed, on one line if they fit and otherwise on one line each."""
    together = " · ".join(filter(None, each))
    return [paint(DIM, line) for line in ([together] if len(together) <= room else each) if line]


def table(heading: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """Aligns cells, which may be coloured, under a dimmed heading."""
    return wording.table([[paint(DIM, each) for each in heading], *rows], columns).split("\n")


def columns(line: str) -> int:
    """Returns a line's width in a terminal, where colours take no room and some characters take two."""
    plain = uncoloured(line)
    return len(plain) if plain.isascii() else sum(map(_character_columns, plain))


def paint(colour: str, text: str) -> str:
    """Returns text as one line in one colour, without any escapes of its own."""
    plain = uncoloured(text).replace("\n", " ").expandtabs()
    return colour + plain + RESET if colour and plain else plain


def wrap(colour: str, text: str, room: int) -> list[str]:
    lines = []
    for paragraph in uncoloured(text).expandtabs().splitlines():
        fits = room * len(paragraph) // max(1, columns(paragraph))  # fewer characters fit if they are wide
        lines += textwrap.wrap(paragraph, max(1, fits), break_on_hyphens=False) or [""]
    return [paint(colour, line) for line in lines]


def clip(line: str, width: int) -> str:
    """Cuts a line to a width, and resets any colour that it leaves on."""
    if columns(line) > width:
        parts, room = COLOUR.split(line), width - 1
        for index in range(0, len(parts), 2):  # text and colours alternate
            kept = [character for character in parts[index] if (room := room - columns(character)) >= 0]
            parts[index] = "".join(kept)
        line = "".join(parts) + "…"
    return line + RESET if "\x1b" in line.rpartition(RESET)[2] else line


def _character_columns(character: str) -> int:
    return 0 if unicodedata.combining(character) else 1 + (unicodedata.east_asian_width(character) in "WF")
