"""Finds and loads backends, through the entry-point group that has this package's name.

A backend starts a job's agents on some machines. `base` defines its interface.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
from collections.abc import Mapping
from typing import Any

from ..errors import DTrainError, Refused
from ..spec.flags import Flag, convert_all, flags_of
from ..spec.values import suggest
from .base import (
    AttemptPaths,
    Backend,
    Check,
    Cluster,
    MachineType,
    NodeLayout,
    NodePython,
    PlanInput,
    Status,
)

__all__ = [
    "AttemptPaths",
    "Backend",
    "Check",
    "Cluster",
    "MachineType",
    "NodeLayout",
    "NodePython",
    "PlanInput",
    "Status",
]

_LOCAL = f"{__name__}.local:LocalBackend"


def reference_to(name: str) -> str:
    """Returns the "module:class" of the backend that --backend names."""
    if name == "local":  # reading every distribution's entry points would double the time to a first rank
        return _LOCAL
    if name not in (known := installed()):
        close = suggest(name, known) or f" Installed are: {', '.join(known)}."
        raise Refused(f"--backend {name}: no such backend.{close}")
    return known[name]


def load(reference: str) -> type[Backend[Any]]:
    module, _, name = reference.partition(":")
    try:
        backend: type[Backend[Any]] = getattr(importlib.import_module(module), name)
    except Exception as error:
        raise DTrainError(
            f"The backend {reference} can't be loaded: {error}. Reinstall its package."
        ) from None
    return backend


def is_here(reference: str) -> bool:
    """Tells whether this Python can load the backend. The Jupyter server's may lack one that a kernel has."""
    try:
        return bool(load(reference))
    except DTrainError:
        return False


def create(reference: str, options: Mapping[str, Any], credentials: Mapping[str, str]) -> Backend[Any]:
    """Returns a backend with its options parsed. `credentials` are keyed by their variables' names."""
    backend, problems = load(reference), list[str]()
    flags = flags_of(backend.Options)
    given = {
        each.field: credentials[each.credential] for each in flags.values() if each.credential in credentials
    }
    converted = convert_all(flags, {**options, **given}, problems)
    Refused.raise_for(problems)
    return backend(backend.Options(**converted))


@functools.cache
def installed() -> dict[str, str]:
    from importlib.metadata import entry_points

    return {"local": _LOCAL, **{entry.name: entry.value for entry in entry_points(group=__name__)}}


def loadable() -> dict[str, type[Backend[Any]]]:
    """Returns the installed backends that load, by name. A broken backend is reported when chosen."""
    found = {}
    for name, reference in installed().items():
        with contextlib.suppress(DTrainError):
            found[name] = load(reference)
    return found


def all_flags(chosen: str | None = None) -> dict[str, Flag]:
    """Returns the flags of all backends.

    A shared flag uses the `chosen` backend's parser, or accepts any value if that backend lacks the flag.
    """
    by_backend = {name: flags_of(backend.Options) for name, backend in loadable().items()}
    found: dict[str, Flag] = {}
    for key, each in (item for flags in by_backend.values() for item in flags.items()):
        shared = key in found and each.kind == "value"
        found[key] = dataclasses.replace(each, parse=lambda value: value) if shared else each
    return found | by_backend.get(chosen or "local", {})
