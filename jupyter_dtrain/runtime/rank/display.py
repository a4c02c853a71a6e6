"""Implements `display` in a job: figures and images go to the card, and the rest to the log."""

from __future__ import annotations

import base64
import io
import sys
from typing import Any

from ..frameworks.process_groups import own_rank
from ..protocol import rank_channel

_LARGEST_PNG = 300_000


def display(*objects: object, **options: object) -> None:
    for shown in objects:
        figures = sys.modules.get("matplotlib.figure")
        if figures and isinstance(shown, figures.Figure):
            show_figure(shown)
        elif not (hasattr(type(shown), "_repr_png_") and show_png(shown._repr_png_())):  # type: ignore[attr-defined]
            print(repr(shown))


def show_figure(figure: Any) -> None:
    if not (rank_channel.in_job() and own_rank() == 0):
        return
    for dots_per_inch in (100, 70, 45, 25):
        png = io.BytesIO()
        figure.savefig(png, format="png", dpi=dots_per_inch, bbox_inches="tight")
        if show_png(png.getvalue()):
            return
    print("This figure is too large for the card. Save it with savefig() to keep it as an artifact.")


def show_open_figures() -> None:
    """Shows and closes pyplot's figures, as a notebook does at `plt.show()` and at the end of a cell."""
    pyplot = sys.modules.get("matplotlib.pyplot")
    if pyplot:
        for number in pyplot.get_fignums():
            show_figure(pyplot.figure(number))
        pyplot.close("all")


def show_png(png: object) -> bool:
    if not (isinstance(png, bytes) and len(png) <= _LARGEST_PNG and rank_channel.in_job()):
        return False
    if own_rank() == 0:
        rank_channel.report("figure", png=base64.b64encode(png).decode())
    return True
