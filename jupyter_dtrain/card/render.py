"""Renders the card of a job or a sweep as HTML, as text, or as a notebook output that has both."""

from __future__ import annotations

import dataclasses
import json
import os
from typing import Any

from ..escapes import uncoloured
from ..snapshot import SweepSnapshot
from .content.phrases import Shown
from .html.job import job_html
from .html.sweep import sweep_html
from .text import terminal
from .text.job import job_lines
from .text.sweep import sweep_lines

MIME_TYPE = "application/vnd.dtrain.job+json"
_LOG_LINES = 20


def render_html(shown: Shown, *, traceback: bool = True) -> str:
    """Returns the card for a notebook. With `traceback=False`, a failure shows only its summary."""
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
    """Returns the card as text, with no line wider than `width` and no more lines than `height`."""
    room, below = max(1, width - len(terminal.INDENT)), None if height is None else max(0, height - 1)
    if isinstance(shown, SweepSnapshot):
        body = sweep_lines(shown, room, below)
    else:
        body = job_lines(shown, room, below, log=log, traceback=traceback)
    lines = [terminal.title(shown), *(terminal.INDENT + line for line in body)]
    text = "\n".join(terminal.clip(line, width).rstrip() for line in lines)
    return text if colour else uncoloured(text)


def mime_bundle(snapshot: Shown, *, traceback: bool = True, for_lab: bool = False) -> dict[str, Any]:
    """Returns the card as one notebook output, in each form that a front end may prefer."""
    bundle: dict[str, Any] = {
        "text/html": render_html(snapshot, traceback=traceback),
        "text/plain": render_text(snapshot, traceback=traceback),
    }
    if for_lab or not _in_vs_code():  # in VS Code, an unknown type can hide the HTML
        bundle[MIME_TYPE] = {"id": snapshot.id, "snapshot": _as_json(snapshot)}
    return bundle


def _as_json(snapshot: Shown) -> Any:
    """Returns the snapshot for the Lab extension, without large fields that the HTML has. NaN is a string."""
    if isinstance(snapshot, SweepSnapshot):
        moments = {"submitted_at": snapshot.submitted_at, "as_of": snapshot.as_of}
        return {"state": snapshot.state.value, **moments, "trials": len(snapshot.trials)}
    tail, receipt = snapshot.tail[-_LOG_LINES:], snapshot.receipt[:1]
    usage = dataclasses.replace(snapshot.usage, nodes=())
    slim = dataclasses.replace(
        snapshot, ranks=(), figures=(), stacks=None, tail=tail, receipt=receipt, usage=usage
    )
    # An unpaired surrogate, as from an undecodable file name, would make the notebook impossible to save.
    encoded = json.dumps(dataclasses.asdict(slim), ensure_ascii=False).encode(errors="replace")
    return json.loads(encoded, parse_constant=str)


def _in_vs_code() -> bool:
    # Exclude kernels of a Jupyter server started in VS Code's terminal, which inherit VS Code's variables.
    return not {"VSCODE_PID", "VSCODE_CWD"}.isdisjoint(os.environ) and "JPY_SESSION_NAME" not in os.environ
