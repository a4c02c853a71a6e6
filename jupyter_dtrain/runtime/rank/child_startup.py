"""Puts the folder `startup` on the path of the Pythons that a rank starts."""

from __future__ import annotations

import os


def enable() -> None:
    """Makes each Python that this process starts run the `sitecustomize` in that folder."""
    folder = os.path.join(os.path.dirname(__file__), "startup")
    path = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    if folder not in path:
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, *path]))
