"""The card of a job or of a sweep, whichever it is given."""

from __future__ import annotations

from ..escapes import uncoloured
from ..snapshot import SweepSnapshot
from .content.phrases import Shown
from .html.job import job_html
from .html.sweep import sweep_html
from .text import terminal
from .text.job import job_lines
from .text.sweep import sweep_lines


def render_html(shown: Shown, *, traceback: bool = True) -> str:
    """The card for a notebook. With `traceback=False`, a failure shows only its summary."""
    return sweep_html(shown) if isinstance(shown, SweepSnapshot) else job_html(shown, traceback)


def render_text(
    shown: Shown,
    *,
    colour: bool = False,
    width: int = 100,
    height: int | None = None,
    log: bool = True,
    traceback: bool = True,
) -> str:
    """The card, with no line wider than `width`, and no more lines than `height`."""
    room, below = max(1, width - len(terminal.INDENT)), None if height is None else max(0, height - 1)
    if isinstance(shown, SweepSnapshot):
        body = sweep_lines(shown, room, below)
    else:
        body = job_lines(shown, room, below, log=log, traceback=traceback)
    lines = [terminal.title(shown), *(terminal.INDENT + line for line in body)]
    text = "\n".join(terminal.clip(line, width).rstrip() for line in lines)
    return text if colour else uncoloured(text)
