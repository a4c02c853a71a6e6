"""Builds container images directly in a registry. See docs/how-to/images.md.

This package is cheap to import: `pin` and `publish`, which need `requests`, load on first use.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from .errors import ImageError
from .manifests import JOB_FOLDER
from .reference import problem_with

if TYPE_CHECKING:
    from .publishing import pin, publish

DEFAULT_BASE = "python:{}.{}-slim".format(*sys.version_info)

__all__ = ["DEFAULT_BASE", "JOB_FOLDER", "ImageError", "pin", "problem_with", "publish"]


def __getattr__(name: str) -> Any:
    if name not in ("pin", "publish"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import publishing

    return getattr(publishing, name)
