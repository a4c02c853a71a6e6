"""Distinguishes the user's own modules, which go in the bundle, from installed ones, which nodes install."""

from __future__ import annotations

import os

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_INSTALLED = [f"{os.sep}{name}{os.sep}" for name in ("site-packages", "dist-packages", "lib-dynload")]
OUR_PACKAGE = __name__.partition(".")[0]


def is_standard(file: str) -> bool:
    """Tells whether a file of code is in Python's standard library."""
    is_inside = file.startswith((_STANDARD_LIBRARY, "<frozen "))
    return is_inside and not any(folder in file for folder in _INSTALLED)


def is_local(name: str, place: str | os.PathLike[str]) -> bool:
    path = os.fspath(place)
    if name.partition(".")[0] == OUR_PACKAGE or path.startswith(_STANDARD_LIBRARY):
        return False
    return os.path.exists(path) and not any(folder in path for folder in _INSTALLED)
