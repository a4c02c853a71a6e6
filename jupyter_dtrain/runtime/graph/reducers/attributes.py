"""Sends the attributes that the user gave an object, where its library's pickle would drop them."""

from __future__ import annotations

import dis
import enum
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType, MemberDescriptorType
from typing import Any

from ..introspection import is_kind, is_users, per_class
from ..reduction import Reduction
from ..walking import CONTAINERS, walk

_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__")
_DATA_KINDS = {"numpy.ndarray", "pandas.NDFrame", "pandas.Index", "patsy.DesignInfo"}


def with_dropped_attributes(value: Any, reduction: Reduction) -> Reduction:
    """Returns the reduction, extended to restore the user's attributes that it omits."""
    if type(reduction) is not tuple or not _inherits_pickle(type(value)):
        return reduction
    make, args, state, items, pairs, fill = (*reduction, None, None, None, None)[:6]
    dropped = dropped_attributes(value, state)
    return (make, args, (fill, state, dropped), items, pairs, _restore) if dropped else reduction


def dropped_attributes(value: Any, state: Any = None) -> dict[str, Any]:
    """Returns the user's attributes of a library's object, or of a subclass's, that `state` does not hold."""
    cls = type(value)
    if not _inherits_pickle(cls):
        return {}
    found = dict(object.__getattribute__(value, "__dict__")) if cls.__dictoffset__ else {}
    for name in _users_slots(cls):
        with suppress(AttributeError):  # the slot is empty
            found[name] = object.__getattribute__(value, name)
    for part in state if type(state) is tuple else (state,):
        for name in found.keys() & part.keys() if type(part) is dict else ():
            del found[name]
    return {
        name: member
        for name, member in found.items()
        if _is_users_name(cls, name) and (is_users(cls) or _is_data(member))
    }


def put_attributes(value: Any, attributes: dict[str, Any]) -> None:
    """Sets attributes without running the hooks of the object's class."""
    for name, member in attributes.items():
        if name in _users_slots(type(value)):
            object.__setattr__(value, name, member)
        elif type(value).__dictoffset__:
            object.__getattribute__(value, "__dict__")[name] = member


def _restore(value: Any, saved: tuple[Any, Any, dict[str, Any]]) -> None:
    fill, state, dropped = saved
    if state is not None and (fill := fill or getattr(type(value), "__setstate__", None)):
        fill(value, state)
    elif state is not None:
        attributes, slots = state if type(state) is tuple else (state, {})
        vars(value).update(attributes or {})
        for name, member in slots.items():
            setattr(value, name, member)
    if not is_users(type(value)):  # keep what the library's pickle rebuilt: other parts may refer to it
        dropped = {name: dropped[name] for name in dropped if name not in getattr(value, "__dict__", ())}
    put_attributes(value, dropped)


@per_class
def _inherits_pickle(cls: type) -> bool:
    """Returns whether instances can have attributes, and a library decides what their pickles keep."""
    owners = [base for base in cls.__mro__[:-1] if not vars(base).keys().isdisjoint(_HOOKS)]
    has_attributes = bool(cls.__dictoffset__ or _users_slots(cls)) and not issubclass(cls, (enum.Enum, type))
    return has_attributes and bool(owners) and not any(map(is_users, owners))


@per_class
def _users_slots(cls: type) -> list[str]:
    members = (each for base in filter(is_users, cls.__mro__) for each in vars(base).items())
    return [name for name, member in members if type(member) is MemberDescriptorType]


def _is_data(value: object) -> bool:
    parts = walk([value], enters=lambda part: type(part) in CONTAINERS).values()
    return all(type(part) in CONTAINERS or is_kind(type(part), _DATA_KINDS) for part in parts)


def _is_users_name(cls: type, name: object) -> bool:
    cache = _name_cache(cls)
    if name not in cache:
        cache[name] = (
            type(name) is str
            and not any(_manages(base, name) for base in cls.__mro__ if not is_users(base))
            and (name[:1] != "_" or any(_mentions(base, name) for base in filter(is_users, cls.__mro__)))
        )
    return cache[name]


@per_class
def _name_cache(cls: type) -> dict[object, bool]:
    return {}


def _mentions(cls: type, name: str) -> bool:
    return name in vars(cls) or any(name in (*code.co_names, *code.co_consts) for code in _methods(cls))


def _manages(cls: type, name: str) -> bool:
    """Returns whether the class itself manages the attribute, and so may omit it from a pickle on purpose."""
    if hasattr(type(vars(cls).get(name)), "__get__"):  # such as a cached property
        return True
    for code in _methods(cls):
        if code.co_name in _HOOKS and name in _constants(code):
            return True
        steps = list(dis.get_instructions(code)) if name in code.co_names and code.co_argcount else []
        for before, step in zip(steps, steps[1:]):
            target = before.argval[-1] if type(before.argval) is tuple and before.argval else before.argval
            if (step.opname, step.argval, target) == ("STORE_ATTR", name, code.co_varnames[0]):
                return True
    return False


def _constants(code: CodeType) -> Iterator[object]:
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _constants(constant)
        else:
            yield from constant if type(constant) in (tuple, frozenset) else (constant,)


def _methods(cls: type) -> Iterator[CodeType]:
    for member in vars(cls).values():
        for function in (member.fget, member.fset) if type(member) is property else (member,):
            while type(function) is FunctionType:
                yield function.__code__
                function = vars(function).get("__wrapped__")
