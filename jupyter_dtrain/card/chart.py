"""A curve as a small picture: SVG for a notebook, block characters for a terminal."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from ..snapshot import Curve
from .ansi import BLUE, GREY, RED
from .phrases import format_number

WIDTH, HEIGHT = 240, 96
_TOP, _BOTTOM, _RIGHT = 7, HEIGHT - 19, WIDTH - 5
_CHARACTER_WIDTH = 5.8
_BLOCKS = "▁▂▃▄▅▆▇█"


def is_drawable(curve: Curve) -> bool:
    return len(curve.points) > 1 and any(math.isfinite(value) for _, value in curve.points)


def svg(curve: Curve) -> str:
    """Holds numbers only, never a name. A NaN or infinity breaks the line, and is marked in red."""
    steps = [step for step, _ in curve.points]
    finite = [value for _, value in curve.points if math.isfinite(value)]
    first, last, low, high = min(steps), max(steps), min(finite), max(finite)
    middle = (_TOP + _BOTTOM) // 2
    levels = {_TOP: high, _BOTTOM: low} if low < high else {middle: low}
    left = 8 + round(_CHARACTER_WIDTH * max(len(format_number(value)) for value in levels.values()))

    line, gaps = "", ""
    for is_finite, run in itertools.groupby(curve.points, key=lambda point: math.isfinite(point[1])):
        for index, (step, value) in enumerate(run):
            x = f"{left + (_RIGHT - left) * _fraction(step, first, last):.1f}"
            if is_finite:
                y = f"{_BOTTOM + (_TOP - _BOTTOM) * _fraction(value, low, high):.1f}"
                line += f"L{x} {y}" if index else f"M{x} {y}h0"
                dot = f'<circle cx="{x}" cy="{y}" r="2.5" fill="{BLUE}"/>'
            else:
                gaps += f"M{x} {_TOP}v6"

    grid = "".join(f"M{left} {y}.5H{_RIGHT}" for y in (_TOP, middle, _BOTTOM))
    labels = [_label(left - 6, y + 4, "end", value) for y, value in levels.items()]
    labels += [_label(left, HEIGHT - 4, "start", first), _label(_RIGHT, HEIGHT - 4, "end", last)]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}">'
        f'<path d="{grid}" stroke="{GREY}" opacity=".25"/>'
        f'<g fill="{GREY}" font-size="10" font-family="system-ui,sans-serif">{"".join(labels)}</g>'
        f'<g fill="none" stroke-width="1.5" stroke-linejoin="round" stroke-linecap="round">'
        f'<path d="{line}" stroke="{BLUE}"/><path d="{gaps}" stroke="{RED}"/></g>{dot}</svg>'
    )


def sparkline(curve: Curve, width: int) -> str:
    """At most `width` characters. Each shows the value in its stretch that is furthest from their mean."""
    values = [value for _, value in curve.points]
    finite = [value for value in values if math.isfinite(value)]
    low, high, columns = min(finite), max(finite), min(width, len(values))
    heights = [_fraction(value, low, high) if math.isfinite(value) else math.nan for value in values]
    edges = [len(values) * column // columns for column in range(columns + 1)]
    return "".join(_block(heights[start:end]) for start, end in itertools.pairwise(edges))


def _block(heights: Sequence[float]) -> str:
    mean = sum(heights) / len(heights)
    if math.isnan(mean):
        return "!"
    outlier = max(heights, key=lambda height: (round(abs(height - mean), 6), height))
    return _BLOCKS[round(outlier * (len(_BLOCKS) - 1))]


def _fraction(value: float, low: float, high: float) -> float:
    span = high / 2 - low / 2  # halved, as the difference of two large floats may overflow
    return (value / 2 - low / 2) / span if span else 0.5


def _label(x: int, y: int, anchor: str, value: float) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{format_number(value)}</text>'
