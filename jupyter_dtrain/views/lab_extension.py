"""Tells whether this install has its JupyterLab extension. A source install without Node.js lacks it."""

from __future__ import annotations

from pathlib import Path

FIX = "For the sidebar, the job view and the card's buttons, fix that and install jupyter-dtrain again."

_REASON_FILE = Path(__file__).parents[1] / "labextension" / "unbuilt.txt"  # written by hatch_build.py


def why_unbuilt() -> str | None:
    try:
        return _REASON_FILE.read_text()
    except FileNotFoundError:
        return None
