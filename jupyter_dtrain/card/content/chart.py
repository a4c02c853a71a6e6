"""Draws a metric's curve: as SVG for a notebook, or as block characters for a terminal."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Mapping, Sequence

from ...snapshot import Curve
from .phrases import format_number

# The card's colours are middle tones, which read on a light theme and on a dark one.
RED, GREEN, AMBER, BLUE, GREY = "#e5484d", "#2e9e4f", "#c27c0e", "#2b87e3", "#868686"
WIDTH, HEIGHT = 240, 96
WIDE, TALL = 320, 160  # the size of a chart with several curves
_TOP = 7
_COLOURS = (BLUE, AMBER, GREEN, "#a25ddc", "#0e9fb0", "#d6569b", "#8a9a1f", GREY)
_DASHES = {"solid": "", "dashed": ' stroke-dasharray="5 4"', "dotted": ' stroke-dasharray="0.5 3"'}
_OVERLAID_POINTS = 800
_MOST_RESTARTS = 50
_CHARACTER_WIDTH = 5.8
_BLOCKS = "▁▂▃▄▅▆▇█"


def is_drawable(curve: Curve) -> bool:
    return len(curve.points) > 1 and any(math.isfinite(value) for _, value in curve.points)


def pen(index: int) -> tuple[str, str]:
    """Returns a curve's colour and CSS line style. Neighbours differ in both, and the first 24 are unique."""
    return _COLOURS[index % len(_COLOURS)], list(_DASHES)[index % len(_DASHES)]


def svg(curve: Curve) -> str:
    """Draws one curve, with no user text in the SVG. A NaN or infinity breaks the line, with a red mark."""
    axes = _Axes([curve], WIDTH, HEIGHT)
    gaps = "".join(
        f"M{axes.x(step):.1f} {_TOP}v6" for step, value in curve.points if not math.isfinite(value)
    )
    restarts = "".join(
        f"M{axes.x(step):.1f} {_TOP}V{axes.bottom}" for step in curve.restarts[-_MOST_RESTARTS:]
    )
    marks = restarts and f'<path d="{restarts}" stroke="{AMBER}" stroke-width="1" stroke-dasharray="2 3"/>'
    return axes.frame(f'{marks}{axes.line(curve, 0)}<path d="{gaps}" stroke="{RED}"/>')


def overlay(curves: Mapping[int, tuple[int, Curve]]) -> str:
    """Draws several curves, given as (number, curve) by pen index. Numbers label the ends where they fit."""
    axes = _Axes([curve for _, curve in curves.values()], WIDE, TALL, margin=28, may_be_logarithmic=True)
    lines, labels, taken = "", "", list[tuple[float, float]]()
    for index, (number, curve) in curves.items():
        lines += axes.line(_thinned(curve, _OVERLAID_POINTS // len(curves)), index)
        x, y = axes.end(curve)
        if all(abs(y - other_y) > 8 or abs(x - other_x) > 20 for other_x, other_y in taken):
            taken.append((x, y))
            labels += f'<text x="{x + 5:.0f}" y="{y + 3:.0f}" fill="{pen(index)[0]}">{number}</text>'
    return axes.frame(lines, labels)


class _Axes:
    def __init__(
        self,
        curves: Sequence[Curve],
        width: int,
        height: int,
        margin: int = 5,
        may_be_logarithmic: bool = False,
    ) -> None:
        steps = [step for curve in curves for step, _ in curve.points]
        finite = [value for curve in curves for _, value in curve.points if math.isfinite(value)]
        self._first, self._last, self._low, self._high = min(steps), max(steps), min(finite), max(finite)
        # One trial that diverges would otherwise flatten all the others.
        self._logarithmic = may_be_logarithmic and 0 < self._low < self._high / 1000
        self._size, self.bottom, self._right = (width, height), height - 19, width - margin
        self._middle = (_TOP + self.bottom) // 2
        spread = self._low < self._high
        self._levels = {_TOP: self._high, self.bottom: self._low} if spread else {self._middle: self._low}
        longest_label = max(len(format_number(each)) for each in self._levels.values())
        self._left = 8 + round(_CHARACTER_WIDTH * longest_label)

    def x(self, step: float) -> float:
        return self._left + (self._right - self._left) * _fraction(step, self._first, self._last)

    def y(self, value: float) -> float:
        scale = math.log if self._logarithmic else float
        height = _fraction(scale(value), scale(self._low), scale(self._high))
        return self.bottom + (_TOP - self.bottom) * height

    def end(self, curve: Curve) -> tuple[float, float]:
        step, value = next(point for point in reversed(curve.points) if math.isfinite(point[1]))
        return self.x(step), self.y(value)

    def line(self, curve: Curve, index: int) -> str:
        (colour, kind), path, joined = pen(index), "", False
        for step, value in curve.points:
            if math.isfinite(value):
                place = f"{self.x(step):.1f} {self.y(value):.1f}"
                path += f"L{place}" if joined else f"M{place}h0"
            joined = math.isfinite(value)
        if not path:
            return ""
        x, y = self.end(curve)
        dot = f'<circle cx="{x:.1f}" cy="{y:.1f}" r="2.5" fill="{colour}"/>'
        return f'<path d="{path}" stroke="{colour}"{_DASHES[kind]}/>{dot}'

    def frame(self, lines: str, labels: str = "") -> str:
        (width, height), left, right = self._size, self._left, self._right
        grid = "".join(f"M{left} {y}.5H{right}" for y in (_TOP, self._middle, self.bottom))
        labels += "".join(_label(left - 6, y + 4, "end", value) for y, value in self._levels.items())
        labels += _label(left, height - 4, "start", self._first)
        labels += _label(right, height - 4, "end", self._last)
        if self._logarithmic:
            labels += f'<text x="{left - 6}" y="{self._middle + 4}" text-anchor="end">log</text>'
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}">'
            f'<path d="{grid}" stroke="{GREY}" opacity=".25"/>'
            f'<g fill="{GREY}" font-size="10" font-family="system-ui,sans-serif">{labels}</g>'
            '<g fill="none" stroke-width="1.5" stroke-linejoin="round" stroke-linecap="round">'
            f"{lines}</g></svg>"
        )


def _thinned(curve: Curve, most: int) -> Curve:
    stride = math.ceil(len(curve.points) / most)
    return Curve(curve.name, (*curve.points[:-1:stride], curve.points[-1]))


def sparkline(curve: Curve, width: int) -> str:
    """Draws at most `width` characters. Each shows the value that is furthest from its bucket's mean."""
    values = [value for _, value in curve.points]
    finite = [value for value in values if math.isfinite(value)]
    low, high, columns = min(finite), max(finite), min(width, len(values))
    heights = [_fraction(value, low, high) if math.isfinite(value) else math.nan for value in values]
    edges = [len(values) * column // columns for column in range(columns + 1)]
    blocks = [_block(heights[start:end]) for start, end in itertools.pairwise(edges)]
    steps = [step for step, _ in curve.points]
    for step in curve.restarts:
        blocks[min(bisect.bisect_left(steps, step) * columns // len(steps), columns - 1)] = "↻"
    return "".join(blocks)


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
