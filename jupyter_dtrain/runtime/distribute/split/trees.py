"""Takes a call's arguments and results apart into their leaves, and puts them together with other leaves."""

from __future__ import annotations

import copy
import enum
from collections.abc import Hashable, Iterable, Iterator
from types import ModuleType
from typing import Any

import torch

_DEEPEST, _MOST_PARTS = 8, 512
_SCALARS = (bool, int, float, str)


def flatten(value: Any) -> tuple[list[Any], Hashable]:
    """Returns the leaves, and an outline that is equal for values of the same structure."""
    leaves: list[Any] = []
    return leaves, _outline(value, leaves, 0)


def with_leaves(value: Any, leaves: Iterable[Any]) -> Any:
    """Returns `value` with other leaves. A container is copied only if something in it changes."""
    return _replace(value, iter(leaves), 0)


def containers(value: Any, depth: int = 0) -> Iterator[Any]:
    """Yields the lists and dictionaries that hold the leaves, those of objects' attributes too."""
    parts = _parts(value, depth)
    if parts is not None:
        yield value if isinstance(value, (list, tuple)) else parts
        for part in parts.values():
            yield from containers(part, depth + 1)


def is_sequence_of_scalars(value: Any) -> bool:
    """Tells whether a value is like a batch's lengths or texts, and so counts as one leaf."""
    shortest = 1 if type(value) is list else 6  # a shorter tuple is more likely a shape
    is_long = type(value) in (list, tuple) and len(value) >= shortest
    return is_long and all(type(each) in _SCALARS for each in value)


def _outline(value: Any, leaves: list[Any], depth: int) -> Any:
    # As a closure, this would be a reference cycle, which would keep every step's tensors for a while.
    parts = _parts(value, depth)
    if parts is None:
        leaves.append(value)
        return value.ndim if isinstance(value, torch.Tensor) else type(value)
    return type(value), tuple([(key, _outline(part, leaves, depth + 1)) for key, part in parts.items()])


def _replace(value: Any, leaves: Iterator[Any], depth: int) -> Any:
    old = _parts(value, depth)
    if old is None:
        return next(leaves)
    new = {key: _replace(part, leaves, depth + 1) for key, part in old.items()}
    changed = {key: part for key, part in new.items() if part is not old[key]}
    if not changed:
        return value
    if isinstance(value, (tuple, list)):
        return getattr(value, "_make", type(value))(list(new.values()))
    result = copy.copy(value)
    target = result if isinstance(value, dict) else vars(result)
    for key, part in changed.items():
        target[key] = part
    return result


def _parts(value: Any, depth: int) -> dict[Any, Any] | None:
    """Returns a container's items or an object's attributes by key, or None if the value is a leaf."""
    if isinstance(value, torch.Tensor) or depth > _DEEPEST or is_sequence_of_scalars(value):
        return None
    if isinstance(value, (tuple, list)):
        return dict(enumerate(value)) if len(value) <= _MOST_PARTS else None
    if not isinstance(value, dict):
        if callable(value) or isinstance(value, (ModuleType, enum.Enum)):
            return None
        value = getattr(value, "__dict__", None)
    return value if isinstance(value, dict) and len(value) <= _MOST_PARTS else None
