"""Works out, in the kernel, all that a job needs: code as source, values, modules, files and settings.

The entry point is `captured.capture`. `%load_ext` imports this package, so its imports are lazy.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .captured import Captured, capture
    from .programs import Call, Cell, Module, Notebook, Options, Program, Script

__all__ = ["Call", "Captured", "Cell", "Module", "Notebook", "Options", "Program", "Script", "capture"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "captured" if name in ("Captured", "capture") else "programs"
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)
