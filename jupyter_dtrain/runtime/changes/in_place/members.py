"""Reads, compares and overwrites an object's members: its fields, attributes and items."""

from __future__ import annotations

import operator
from collections import OrderedDict, defaultdict, deque
from collections.abc import Container, Iterator
from contextlib import suppress
from types import CellType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

from ...graph.introspection import container_base, kinds_of, own_attributes, per_class
from ...graph.reducers.classes import HEAP_TYPE, is_internal
from ...graph.reducers.tensors import HOOKS
from ...graph.sets import SETS

_ABSENT: Any = object()
_TRANSPARENT = (  # native classes that hide no mutable state from `read`
    *(object, type, FunctionType, CellType, ModuleType, tuple, frozenset, str, bytes, int, float),
    *(OrderedDict, defaultdict, dict, list, set, deque),
)
_EQUAL_IS_SAME = (int, str, bytes)
_FIELDS: dict[str, tuple[str, ...]] = {
    "builtins.function": ("__defaults__", "__kwdefaults__", "__doc__", "__name__", "__qualname__"),
    "builtins.cell": ("cell_contents",),
    "builtins.BaseException": ("args",),
    "collections.defaultdict": ("default_factory",),
    "torch.Tensor": ("requires_grad", "grad", *HOOKS),
}


class Members(NamedTuple):
    """Holds a shallow copy of what an object contains."""

    fields: dict[str, Any]  # what descriptors hold: slots, the class, a tensor's gradient
    attributes: dict[str, Any]
    items: Any  # a dict, a list or None; a set's items are the keys of a dict

    def values(self) -> Iterator[Any]:
        yield from self.fields.values()
        yield from self.attributes.values()
        yield from self.items or ()
        if type(self.items) is dict:
            yield from self.items.values()


class Edit(NamedTuple):
    """Describes how a dict or a list differs from an earlier one."""

    changed: list[tuple[Any, Any]]  # pairs of a key or index and its new value
    removed: Any  # a dict's removed keys, or the index at which a list is cut
    rest: Any  # a dict's keys if their order has changed, or what follows the cut


Edits = tuple[Any, Any, Any]  # an `Edit` or None for each part of `Members`
_NOTHING: dict[str, Any] = {}


def read(value: Any) -> Members:
    cls = type(value)
    if cls is dict or cls is list:
        return Members(_NOTHING, _NOTHING, value.copy())
    return Members(_read_fields(value), _read_attributes(value), _read_items(value))


def write(value: Any, members: Members) -> None:
    """Gives the object exactly these members, without running the hooks of its class."""
    now = read(value)
    setter: Any = type if isinstance(value, type) else object
    for name in now.fields.keys() - members.fields.keys():
        setter.__delattr__(value, name)
    for name, member in members.fields.items():
        if now.fields.get(name, _ABSENT) is not member:
            setter.__setattr__(value, name, member)
    if not _is_identical(now.attributes, members.attributes):
        _write_attributes(value, now.attributes, members.attributes)
    if members.items is not None and not _is_identical(now.items, members.items):
        _write_items(value, members.items)


def compare(before: Members, now: Members, altered: Container[int]) -> Edits | None:
    """Returns the edits from `before` to `now`, or None. A member whose id is in `altered` counts as new."""
    fields, attributes, items = (
        _compare_dicts(before.fields, now.fields, altered, ordered=False),
        _compare_dicts(before.attributes, now.attributes, altered, ordered=False),
        (_compare_lists if type(now.items) is list else _compare_dicts)(before.items, now.items, altered),
    )
    return (fields, attributes, items) if fields or attributes or items else None


def edited(before: Members, edits: Edits) -> Members:
    return Members(*(part if edit is None else _apply(part, edit) for part, edit in zip(before, edits)))


@per_class
def has_only_members(cls: type) -> bool:
    """Returns whether `read` sees the whole state of an instance, with none hidden in native code."""
    native = next(base for base in cls.__mro__ if _is_native(base))
    return native in _TRANSPARENT or native.__module__ == "types" or issubclass(cls, BaseException)


def _is_native(cls: type) -> bool:
    has_native_new = "__new__" in vars(cls) and not isinstance(cls.__new__, FunctionType)
    return has_native_new or not cls.__flags__ & HEAP_TYPE


@per_class
def _fields_of(cls: type) -> tuple[str, ...]:
    slots = (
        name
        for base in cls.__mro__
        if "__slots__" in vars(base) and base not in SETS
        for name, slot in vars(base).items()
        if isinstance(slot, MemberDescriptorType)
    )
    return (*(name for kind in kinds_of(cls) for name in _FIELDS.get(kind, ())), *slots)


def _read_fields(value: Any) -> dict[str, Any]:
    cls = type(value)
    fields: dict[str, Any] = {} if isinstance(value, type) else {"__class__": cls}
    names = _fields_of(cls)
    if "grad" in names and not getattr(value, "is_leaf", True):  # the autograd graph does not travel
        return fields
    for name in names:
        with suppress(AttributeError, ValueError):  # an empty slot or cell
            fields[name] = object.__getattribute__(value, name)
    return fields


def _read_attributes(value: Any) -> dict[str, Any]:
    if isinstance(value, type):
        own = vars(value).items()
        return {name: member for name, member in own if not is_internal(value, name, member)}
    if isinstance(value, ModuleType):
        return {name: member for name, member in vars(value).items() if not name.startswith("__")}
    return dict(own_attributes(value))


def _read_items(value: Any) -> Any:
    kind = container_base(value)
    if kind is None:
        return None
    if issubclass(kind, dict):
        return dict(kind.items(value))
    return dict.fromkeys(kind.__iter__(value)) if kind is set else list(kind.__iter__(value))


def _write_attributes(value: Any, now: dict[str, Any], attributes: dict[str, Any]) -> None:
    is_class = isinstance(value, type)
    store: Any = type.__setattr__ if is_class else dict.__setitem__
    for name in now.keys() - attributes.keys():
        type.__delattr__(value, name) if is_class else dict.pop(own_attributes(value), name)
    for name, member in attributes.items():
        if now.get(name, _ABSENT) is not member:
            store(value if is_class else own_attributes(value), name, member)


def _write_items(value: Any, items: Any) -> None:
    kind = container_base(value)
    if kind is set:  # emptying the set would change the order of the items that stay
        for item in set.difference(value, items):
            set.remove(value, item)
    else:
        kind.clear(value)
    if kind is OrderedDict:  # `OrderedDict.update` would call a subclass's `__setitem__`
        for key, item in items.items():
            kind.__setitem__(value, key, item)
    else:
        (kind.update if kind in (dict, set) else kind.extend)(value, items)


def _is_identical(one: Any, other: Any) -> bool:
    if len(one) != len(other) or not all(map(operator.is_, one, other)):
        return False
    return type(one) is list or all(map(operator.is_, one.values(), other.values()))


def _is_same(old: Any, new: Any, altered: Container[int]) -> bool:
    if old is new:
        return id(new) not in altered
    return type(old) is type(new) and type(old) in _EQUAL_IS_SAME and old == new


def _compare_dicts(before: Any, now: Any, altered: Container[int], ordered: bool = True) -> Edit | None:
    if before is now or (not altered and _is_identical(before, now)):
        return None
    changed = [(key, new) for key, new in now.items() if not _is_same(before.get(key, _ABSENT), new, altered)]
    removed = [key for key in before if key not in now]
    kept = (key for key in before if key in now)
    in_order = not ordered or all(_is_same(old, new, ()) for old, new in zip(kept, now))
    if in_order and not changed and not removed:
        return None
    return Edit(changed, removed, None if in_order else list(now))


def _compare_lists(before: list[Any], now: list[Any], altered: Container[int]) -> Edit | None:
    if not altered and _is_identical(before, now):
        return None
    pairs = enumerate(zip(before, now))
    changed = [(index, new) for index, (old, new) in pairs if not _is_same(old, new, altered)]
    cut = min(len(before), len(now))
    if len(changed) > cut // 2:
        return Edit([], 0, now)
    return Edit(changed, cut, now[cut:]) if changed or len(before) != len(now) else None


def _apply(before: Any, edit: Edit) -> Any:
    result = before[: edit.removed] + edit.rest if type(before) is list else dict(before)
    # Remove first, since a sharded parameter and the one that it replaced load as the same key.
    for key in edit.removed if type(before) is dict else ():
        result.pop(key, None)
    for key, member in edit.changed:
        result[key] = member
    if type(before) is list or edit.rest is None:
        return result
    return {key: result[key] for key in edit.rest if key in result}
