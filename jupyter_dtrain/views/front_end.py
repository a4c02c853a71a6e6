"""Whether this install has its JupyterLab extension. One from source lacks it where Node.js was missing."""

from __future__ import annotations

from pathlib import Path

REMEDY = "For the sidebar, the job view and the card's buttons, mend that and install jupyter-dtrain again."

_EXCUSE = Path(__file__).parents[1] / "labextension" / "unbuilt.txt"  # written by hatch_build.py


def why_unbuilt() -> str | None:
    try:
        return _EXCUSE.read_text()
    except FileNotFoundError:
        return None
