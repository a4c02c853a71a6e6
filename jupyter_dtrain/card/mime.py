"""The card as one notebook output, in each form that a front end may prefer."""

from __future__ import annotations

import dataclasses
import json
import os
from typing import Any

from ..snapshot import SweepSnapshot
from .content.phrases import Shown
from .render import render_html, render_text

MIME_TYPE = "application/vnd.dtrain.job+json"
_LOG_LINES = 20


def mime_bundle(snapshot: Shown, *, traceback: bool = True, for_lab: bool = False) -> dict[str, Any]:
    bundle: dict[str, Any] = {
        "text/html": render_html(snapshot, traceback=traceback),
        "text/plain": render_text(snapshot, traceback=traceback),
    }
    if for_lab or not _in_vs_code():  # where a type that it doesn't know can hide the HTML
        bundle[MIME_TYPE] = {"id": snapshot.id, "snapshot": _as_json(snapshot)}
    return bundle


def _as_json(snapshot: Shown) -> Any:
    """Without the bulk that the HTML already holds. JSON has no NaN or Infinity, so those become strings."""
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
    # A Jupyter server that was started from VS Code's terminal passes its variables on too.
    return not {"VSCODE_PID", "VSCODE_CWD"}.isdisjoint(os.environ) and "JPY_SESSION_NAME" not in os.environ
