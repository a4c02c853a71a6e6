"""Converts terminal colours to HTML."""

from __future__ import annotations

import html
import itertools
from collections.abc import Iterator

from ...escapes import COLOUR, printable
from ..content.chart import AMBER, BLUE, GREEN, GREY, RED

# Black and white become the theme's own text colour.
_PALETTE = ("", RED, GREEN, AMBER, BLUE, "#b45fd6", "#179ba8", "", GREY)
_BACKGROUND_ALPHA = 0.3  # backgrounds are translucent, so that the theme's text stays readable

_EFFECTS = {
    1: ("font-weight", "bold"),
    2: ("opacity", "0.7"),
    3: ("font-style", "italic"),
    4: ("text-decoration", "underline"),
}
_CANCELS = {
    22: ("font-weight", "opacity"),
    23: ("font-style",),
    24: ("text-decoration",),
    39: ("color",),
    49: ("background-color",),
}


def to_html(text: str) -> str:
    """Escapes any text for HTML, and keeps its colours."""
    first, *others = COLOUR.split(printable(text))
    pieces = [html.escape(first, quote=False)]
    style: dict[str, str] = {}
    for escape, run in zip(others[::2], others[1::2], strict=True):
        _apply(style, (int(code or 0) for code in escape[2:-1].split(";")))
        css = ";".join(f"{name}:{value}" for name, value in style.items() if value)
        escaped = html.escape(run, quote=False)
        pieces.append(f'<span style="{css}">{escaped}</span>' if css and run else escaped)
    return "".join(pieces)


def tint(colour: str, alpha: float) -> str:
    """Makes `#rrggbb` translucent, in the one spelling that JupyterLab's sanitiser keeps."""
    red, green, blue = bytes.fromhex(colour[1:])
    return f"rgba({red},{green},{blue},{alpha})"


def _apply(style: dict[str, str], codes: Iterator[int]) -> None:
    for code in codes:
        group, index = divmod(code, 10)
        if code == 0:
            style.clear()
        elif code in _EFFECTS:
            style.update([_EFFECTS[code]])
        elif code in _CANCELS:
            style.update(dict.fromkeys(_CANCELS[code], ""))
        elif group in (3, 4, 9, 10):
            colour = _extended(codes) if index == 8 else _named(8 if code == 90 else index % 8)
            if group in (3, 9):
                style["color"] = colour
            else:
                style["background-color"] = colour and tint(colour, _BACKGROUND_ALPHA)


def _named(index: int) -> str:
    return _PALETTE[index if index <= 8 else index - 8]


def _extended(codes: Iterator[int]) -> str:
    """Reads the colour after code 38 or 48: an index into 256 colours, or red, green and blue values."""
    match [*itertools.islice(codes, 3 if next(codes, None) == 2 else 1)]:
        case [index] if index < 16:
            return _named(index)
        case [index] if index < 232:
            return _readable(*(51 * ((index - 16) // place % 6) for place in (36, 6, 1)))
        case [red, green, blue]:
            return _readable(red, green, blue)
    return GREY


def _readable(*channels: int) -> str:
    """Moves a colour towards a middle tone, so that it reads on light and dark themes."""
    mean = sum(channels) // 3
    shift = min(max(mean, 110), 140) - mean
    return "#" + bytes(min(max(channel + shift, 30), 210) for channel in channels).hex()
