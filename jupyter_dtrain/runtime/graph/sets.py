"""Keeps the iteration order of sets in another process, where strings have other hashes."""

from __future__ import annotations

import copy
import enum
import json
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from itertools import chain, filterfalse
from pathlib import Path
from typing import Any

from .introspection import is_from_package, per_class
from .reduction import RECEIVER, Invoke, Receiver, Reduction

ORDERS = "values/set-orders.json"  # in the bundle


class _EqualToPlain(type):
    """Makes a class equal to the built-in one, for `type(x) == set` and for type tables such as PyYAML's."""

    _plain: type

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls._plain

    def __hash__(cls) -> int:
        return hash(cls._plain)


class _OrderedMixin:
    """Iterates over the items that the set arrived with, in their order, and then over newer ones."""

    __slots__ = ()
    _plain: Any
    _order: dict[Any, None]  # the items in reverse order, so that `pop` is quick

    def __new__(cls, items: Iterable[Any] = ()) -> Any:
        made = cls._plain.__new__(cls, items)
        made._order = {}
        return made

    def __iter__(self) -> Iterator[Any]:
        is_member = self._plain.__contains__.__get__(self)
        newer = filterfalse(self._order.__contains__, self._plain.__iter__(self))
        return chain(filter(is_member, reversed(self._order)), newer)

    def __repr__(self) -> str:
        if not (items := list(self)):
            return repr(self._plain())
        shown = "{" + repr(items)[1:-1] + "}"
        return shown if self._plain is set else f"frozenset({shown})"

    def __reduce__(self) -> Reduction:
        """Returns a plain set's reduction, so that the user's own pickles load anywhere."""
        return self._plain, (list(self),)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if self._plain is frozenset:
            return _new(type(self), copy.deepcopy(list(self), memo))
        made = memo[id(self)] = OrderedSet()
        _fill(made, copy.deepcopy(list(self), memo))
        return made

    def copy(self) -> Any:
        return _new(type(self), list(self))

    __copy__ = copy


class OrderedSet(_OrderedMixin, set[Any], metaclass=_EqualToPlain):
    __slots__ = ("_order",)
    _plain = set

    def pop(self) -> Any:
        while self._order:
            if (item := self._order.popitem()[0]) in self:
                self.remove(item)
                return item
        return set.pop(self)


class OrderedFrozenSet(_OrderedMixin, frozenset[Any], metaclass=_EqualToPlain):
    __slots__ = ("_order",)
    _plain = frozenset


OrderedSet.__name__, OrderedFrozenSet.__name__ = "set", "frozenset"  # as messages and listings show them
SETS = (set, frozenset)  # the two ordered classes compare equal to these


class SetSender:
    """Makes the stand-ins for the user's sets."""

    def __init__(self) -> None:
        # If `orders` is a list, set orders that depend on the hash seed go there instead of into the stream.
        self.orders: list[list[int]] | None = None
        self._of_libraries: dict[int, Any] = {}

    def note_state(self, value: object, reduction: Reduction) -> None:
        """Records the sets that are a library's attributes. They stay plain for its native code."""
        if type(reduction) is not tuple or len(reduction) < 3 or not _has_library_base(type(value)):
            return
        state = reduction[2][0] if type(reduction[2]) is tuple and reduction[2] else reduction[2]
        for name, member in state.items() if type(state) is dict else ():
            if type(member) in (set, frozenset) and (str(name)[0] == "_" or is_from_package(type(value))):
                self._of_libraries[id(member)] = member

    def stand_in(self, value: Any) -> object:
        """Returns an ordered replacement for a set, or None for other values and stable orders."""
        cls = type(value)
        if cls not in SETS:
            return None
        is_plain = not issubclass(cls, _OrderedMixin)
        if is_plain and (len(value) < 2 or id(value) in self._of_libraries):
            return None
        items: Any = list(value)
        kinds = set(map(type, items))
        if is_plain and kinds <= {int, bool} and list(set(items)) == items:
            return None
        is_hash_dependent = all(issubclass(each, (str, bytes, enum.Enum, tuple)) for each in kinds)
        if self.orders is not None and is_hash_dependent:
            fixed = sorted(items) if kinds == {str} else sorted(items, key=repr)
            places = {id(item): place for place, item in enumerate(fixed)}
            self.orders.append([places[id(item)] for item in items])
            items = Invoke(_reordered, RECEIVER, fixed, len(self.orders) - 1)
        if issubclass(cls, frozenset):
            return Invoke(_new, OrderedFrozenSet, items)
        return Invoke(OrderedSet).then(_fill_when_hashable, (RECEIVER, items))


def _new(cls: Any, items: list[Any]) -> Any:
    made = cls(items)
    made._order = dict.fromkeys(reversed(items))
    return made


def _fill(target: OrderedSet, items: list[Any]) -> None:
    target._order = dict.fromkeys(reversed(items))
    target.update(items)


def _fill_when_hashable(target: OrderedSet, state: tuple[Receiver, list[Any]]) -> None:
    receiver, items = state
    try:
        _fill(target, items)
    except AttributeError:  # in a cycle, an item may still lack the attributes that it hashes
        receiver.postponed.append(partial(_fill, target, items))


def _reordered(receiver: Receiver, items: list[Any], number: int) -> list[Any]:
    return [items[place] for place in _orders_in(receiver.bundle)[number]]


@lru_cache(maxsize=1)
def _orders_in(bundle: Path) -> Any:
    return json.loads((bundle / ORDERS).read_bytes())


@per_class
def _has_library_base(cls: type) -> bool:
    return any(map(is_from_package, cls.__mro__))
