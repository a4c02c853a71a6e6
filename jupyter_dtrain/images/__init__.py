"""Container images, made straight in a registry. See docs/how-to/images.md.

This is cheap to import: what needs the network is loaded when it is first used.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from .errors import ImageError
from .reference import problem_with

if TYPE_CHECKING:
    from .publishing import pin, publish

JOB_FOLDER = "/opt/dtrain/job"  # where an image has its bundle
DEFAULT_BASE = "python:{}.{}-slim".format(*sys.version_info)

__all__ = ["DEFAULT_BASE", "JOB_FOLDER", "ImageError", "pin", "problem_with", "publish"]


def __getattr__(name: str) -> Any:
    if name not in ("pin", "publish"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import publishing

    return getattr(publishing, name)
