"""Restores ordinary instances without running the hooks that their classes define for everyday use.

Pickle's defaults call `__new__`, `__getattr__`, `__setitem__` and even `__init__` on a half-made object, with
arguments that the class may not expect, and they copy a `__dict__` that others share.
"""

from __future__ import annotations

import copyreg
from collections import Counter, OrderedDict, defaultdict, deque
from types import FunctionType
from typing import Any

from ..introspection import container_base, found_by_name, is_kind, per_class
from ..reduction import Reduction, then
from .attributes import with_dropped_attributes

_CALL_THE_CLASS = [kind.__reduce__ for kind in (BaseException, OrderedDict, defaultdict, Counter, set)]
_ADD_ITEMS = ("append", "extend", "__setitem__")
_BUILT_IN_SLOTS = {BaseException: "args", defaultdict: "default_factory"}
# These classes' own pickles, like all of Patsy's, raise or evaluate a formula again as they load.
_SENT_AS_ATTRIBUTES = {"statsmodels.ModelData", "accelerate.ConvertOutputsToFp32"}


def reduce_instance(value: Any) -> Reduction:
    """Returns the object's own reduction, or a safer one if its class relies on Python's default."""
    if is_sent_as_attributes(type(value)):
        return reduce_attributes(value)
    return with_dropped_attributes(value, _reduction(value))


def reduce_attributes(value: Any) -> Reduction:
    """Returns a reduction of the object's attributes and items, ignoring its own pickle."""
    return then(_bare, (type(value),), _restore, (vars(value), {}, _items(value)))


@per_class
def is_sent_as_attributes(cls: type) -> bool:
    hooks = (getattr(cls, name, None) for name in ("__getstate__", "__reduce__"))
    is_patsys = any(str(getattr(hook, "__module__", "")).startswith("patsy.") for hook in hooks)
    return is_patsys or is_kind(cls, _SENT_AS_ATTRIBUTES)


def _reduction(value: Any) -> Reduction:
    cls: Any = type(value)
    if cls in copyreg.dispatch_table:
        return copyreg.dispatch_table[cls](value)
    if cls.__reduce_ex__ is not object.__reduce_ex__:
        return cls.__reduce_ex__(value, 5)
    if cls.__reduce__ in _CALL_THE_CLASS and _is_python(cls.__init__) and not _restores_itself(cls):
        slots = {
            name: getattr(value, name) for kind, name in _BUILT_IN_SLOTS.items() if isinstance(value, kind)
        }
        return then(_bare, (cls,), _restore, (getattr(value, "__dict__", None), slots, _items(value)))

    if cls.__reduce__ is deque.__reduce__ and _is_python(cls.__init__) and not _restores_itself(cls):
        attributes = getattr(value, "__dict__", None)
        return then(_bare_deque, (cls, value.maxlen), _restore, (attributes, {}, _items(value)))

    reduction: Any = cls.__reduce_ex__(value, 5)
    if cls.__reduce__ is not object.__reduce__ or _restores_itself(cls):
        return reduction
    _, args, state, *_ = reduction
    hooks_items = container_base(value) and any(_is_python(getattr(cls, name, None)) for name in _ADD_ITEMS)
    has_hooks = hasattr(cls, "__getattr__") or state is value or hooks_items
    is_at_risk = has_hooks and not _is_python(cls.__new__)
    if not is_at_risk and found_by_name(cls):
        return reduction
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    if attributes is None and cls.__dictoffset__ and not _is_python(getattr(cls, "__getstate__", None)):
        attributes = vars(value)  # the `__dict__` is empty, but another object may share it
    args = (cls, tuple(tuple.__iter__(value))) if issubclass(cls, tuple) else args
    return then(_bare, args, _restore, (attributes, slots, _items(value)))


def _is_python(method: object) -> bool:
    return isinstance(method, FunctionType)


def _restores_itself(cls: type) -> bool:
    if _is_python(getattr(cls, "__getnewargs__", None)) and not issubclass(cls, tuple):
        return True
    restore = getattr(cls, "__setstate__", None)
    return hasattr(cls, "__getnewargs_ex__") or restore not in (None, BaseException.__setstate__)


def _items(value: object) -> list[Any] | None:
    kind = container_base(value)
    return kind and list(kind.items(value) if issubclass(kind, dict) else kind.__iter__(value))


def _bare(cls: type, *args: object) -> Any:
    new: Any = next(base.__new__ for base in cls.__mro__ if not _is_python(base.__new__))
    return new(cls, *args)


def _bare_deque(cls: type, most: int | None) -> Any:
    deque.__init__(made := _bare(cls), (), most)
    return made


def _restore(instance: Any, state: tuple[Any, dict[str, Any], list[Any] | None]) -> None:
    attributes, slots, items = state
    if attributes is not None:
        object.__setattr__(instance, "__dict__", attributes)
    for name, value in slots.items():
        object.__setattr__(instance, name, value)
    kind = container_base(instance) if items else None
    if kind in (list, set, deque):
        (kind.update if kind is set else kind.extend)(instance, items or ())
    elif kind:
        for key, value in items or ():
            kind.__setitem__(instance, key, value)
