"""Gives tokens to the objects in the user's own modules, which each side gets from its own import."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from ..graph.fingerprints import fingerprint
from ..graph.introspection import is_kind
from ..graph.walking import belongs_to_process, is_code, is_constant
from .in_place import members

_MAX_OBJECTS = 20_000  # per module; further objects come back as copies


def objects_in(name: str) -> Iterator[tuple[str, Any]]:
    """Yields the module and what it holds, each with its path as its token."""
    pending: deque[tuple[str, Any]] = deque([(f"{name}:", sys.modules[name])])
    seen: set[int] = set()
    while pending and len(seen) < _MAX_OBJECTS:
        path, value = pending.popleft()
        yield path, value
        if id(value) not in seen and not belongs_to_process(type(value)):
            seen.add(id(value))
            pending += [(f"{path}[{key!r}]", part) for key, part in _parts(value) if _belongs(part, name)]


def module_of(token: str) -> str:
    return token.partition(":")[0]


def _parts(value: Any) -> Iterator[tuple[object, Any]]:
    fields, attributes, items = members.read(value)
    yield from ((name, part) for name, part in (*fields.items(), *attributes.items()) if name != "__class__")
    if isinstance(value, tuple) or type(items) is list:
        yield from enumerate(items or value)
    elif items:
        yield from ((key, part) for key, part in items.items() if type(key) in (str, int))
    if type(value) is type(_parts):
        yield "__closure__", value.__closure__


def _belongs(value: Any, module: str) -> bool:
    if is_constant(value):
        return False
    if is_code(value):
        return not isinstance(value, ModuleType) and value.__module__ == module
    cls = type(value)
    if cls.__module__ in ("builtins", "collections", "types", module) or is_kind(cls, _WEIGHT_KINDS):
        return True
    return not fingerprint(value).has_handle  # a client's or console's internals belong to its process


_WEIGHT_KINDS = {"torch.Module", "torch.Tensor", "numpy.ndarray"}
