"""Ordinary instances, restored without running the hooks that their classes define for everyday use."""

from __future__ import annotations

import copyreg
from types import FunctionType
from typing import Any

from .parts import Reduction, found_by_name, then


def reduce_instance(value: Any) -> Reduction:
    """The object's own reduction, or a safer one where Python's default would misfire on loading."""
    cls: Any = type(value)
    registered = copyreg.dispatch_table.get(cls)
    reduction: Any = registered(value) if registered else cls.__reduce_ex__(value, 5)
    if isinstance(reduction, str) or registered or cls.__reduce_ex__ is not object.__reduce_ex__:
        return reduction
    if cls.__reduce__ is BaseException.__reduce__ and isinstance(cls.__init__, FunctionType):
        return then(_new_exception, (cls, value.args), _restore, (vars(value), None, None))
    if cls.__reduce__ is not object.__reduce__ or hasattr(cls, "__setstate__"):
        return reduction
    make, args, state, items, pairs = reduction
    # Pickle would call `__getattr__` and `__setitem__` on a half-made object, and copy a shared `__dict__`.
    is_at_risk = hasattr(cls, "__getattr__") or state is value or not found_by_name(cls)
    if (
        is_at_risk
        and (state is None or isinstance(state, dict))
        and not isinstance(cls.__new__, FunctionType)
    ):
        items = None if items is None else list.copy(value)
        pairs = None if pairs is None else dict(dict.items(value))
        return then(make, args, _restore, (state, items, pairs))
    return reduction


def _new_exception(cls: Any, args: tuple[Any, ...]) -> Any:
    error = Exception.__new__(cls) if issubclass(cls, Exception) else BaseException.__new__(cls)
    error.args = args
    return error


def _restore(instance: Any, contents: tuple[Any, Any, Any]) -> None:
    attributes, items, pairs = contents
    if items:
        list.extend(instance, items)
    if pairs:
        dict.update(instance, pairs)
    if attributes is not None:
        object.__setattr__(instance, "__dict__", attributes)
