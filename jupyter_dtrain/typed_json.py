"""Reads frozen dataclasses back from their JSON, and checks each value against its field's type."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import is_dataclass
from enum import Enum
from types import NoneType
from typing import Any, TypeVar, get_args, get_type_hints

T = TypeVar("T")


def read_as(kind: Callable[..., T], saved: Any) -> T:
    """Returns the `kind` that `saved` describes. Raises `TypeError`, `ValueError` or `KeyError` otherwise."""
    value: T = _reader(kind)(saved)
    return value


@functools.cache
def _reader(kind: Any) -> Callable[[Any], Any]:
    """Returns a function that makes a value of this type from its JSON."""
    if isinstance(kind, type) and issubclass(kind, Enum):
        return kind
    if is_dataclass(kind) and isinstance(kind, type):
        fields = {name: _reader(hint) for name, hint in get_type_hints(kind).items()}
        return lambda saved: kind(**{name: fields[name](each) for name, each in _only(dict, saved).items()})
    parts = [_reader(part) for part in get_args(kind) if part not in (..., NoneType)]
    if NoneType in get_args(kind):
        return lambda saved: None if saved is None else parts[0](saved)
    if ... in get_args(kind):
        return lambda saved: tuple(map(parts[0], _only((list, tuple), saved)))
    if parts:
        return lambda saved: tuple([read(each) for read, each in zip(parts, saved, strict=True)])
    return functools.partial(_only, (int, float) if kind in (int, float) else kind)


def _only(kind: type | tuple[type, ...], value: Any) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"expected {kind}, not {type(value)}")
    return value
