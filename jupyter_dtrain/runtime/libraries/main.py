"""Adapts each training library when the job imports it."""

from __future__ import annotations

import functools
from contextlib import suppress
from importlib import import_module
from types import ModuleType

from ..system.import_hooks import when_imported

# A library's module, and the function of this package that is called with it. Functions are given by name, so
# that a job loads none for a library that it doesn't use. Those of one module run in this order.
_ADAPTERS: tuple[tuple[str, str], ...] = (
    # Worlds
    # Curves
    # Checkpoints
)


def start() -> None:
    """Runs in each rank, and in each Python that a rank starts if the code spawns its own ranks."""
    for library, adapter in _ADAPTERS:
        when_imported(library, functools.partial(_adapt, adapter))


def _adapt(adapter: str, library: ModuleType) -> None:
    file, _, function = adapter.rpartition(".")
    with suppress(AttributeError, ImportError):  # this version of the library lacks what is adapted
        getattr(import_module(f".{file}", __package__), function)(library)
