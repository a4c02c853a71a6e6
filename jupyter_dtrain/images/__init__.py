"""Builds container images directly in a registry. See docs/how-to/images.md.

This package is cheap to import: it leaves out `publishing`, which needs `requests`.
"""

from __future__ import annotations

import sys

from .errors import ImageError
from .manifests import JOB_FOLDER
from .reference import problem_with

DEFAULT_BASE = "python:{}.{}-slim".format(*sys.version_info)

__all__ = ["DEFAULT_BASE", "JOB_FOLDER", "ImageError", "problem_with"]
