"""Tells whether a class is the user's own or a library's."""

from __future__ import annotations

import sys

from ..system.module_locations import is_local
from .parts import importable, per_class


@per_class
def is_users(cls: type) -> bool:
    """Tells whether it was defined in a cell or in one of the user's modules."""
    if cls.__module__ == "__main__":
        return True
    file = _file_of(cls)
    return bool(file and is_local(cls.__module__, file))


@per_class
def is_from_package(cls: type) -> bool:
    """Tells whether it belongs to an installed package, and not to the user or to Python."""
    return bool(importable(cls.__module__)) and "-packages/" in _file_of(cls)


def _file_of(cls: type) -> str:
    return getattr(sys.modules.get(cls.__module__), "__dict__", {}).get("__file__") or ""
