"""Finds the path to an object or a secret inside a value, such as `trainer.sinks['live'][0]`."""

from __future__ import annotations

import functools
import re
from collections import deque
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from .introspection import closure_of, found_by_name, own_attributes
from .pickler import PickledValue

_MAX_OBJECTS = 300_000
_MAX_PARTS = 100
_SCALARS = (int, float, bool, str, bytes, type(None))
_MAX_PATH_LENGTH = 200
_MIN_SECRET_LENGTH = 6  # a shorter text would match by chance


def chain_to(
    root: object, is_target: Callable[[Any], bool], skip: Container[int] = ()
) -> list[tuple[str, Any]]:
    """Returns the steps and objects on the shortest path to a target, or [] if none is found."""
    pending: deque[tuple[str, Any, Any, int]] = deque([("", root, None, 0)])
    seen = {id(root): root}
    while pending and len(seen) < _MAX_OBJECTS:
        link = pending.popleft()
        if is_target(link[1]):
            chain = []
            while link:
                chain.append(link[:2])
                link = link[2]
            return chain[::-1]
        for step, part in parts_of(link[1]) if link[3] < _MAX_PATH_LENGTH else ():
            if id(part) not in seen and id(part) not in skip:
                seen[id(part)] = part
                pending.append((step, part, link, link[3] + len(step)))
    return []


def path_to(name: str, root: object, is_target: Callable[[Any], bool]) -> str:
    """Returns the shortest path to a target, or only the name if none is found."""
    return name + "".join(step for step, _ in chain_to(root, is_target))


def path_of(name: str, root: object, target: object) -> str:
    return path_to(name, root, lambda value: value is target)


def reachable(root: object, limit: int) -> Iterator[Any]:
    """Yields the root and the objects nearest to it, up to about `limit` of them."""
    found, seen = [root], {id(root)}
    for value in found:
        yield value
        for _, part in islice(parts_of(value), _MAX_PARTS) if len(found) < limit else ():
            if type(part) not in _SCALARS and id(part) not in seen:
                seen.add(id(part))
                found.append(part)


def parts_of(value: Any) -> Iterator[tuple[str, Any]]:
    """Yields each object that a value holds, with the step to it, without running the value's code."""
    cls = type(value)
    if issubclass(cls, ModuleType) or (issubclass(cls, (type, FunctionType)) and found_by_name(value)):
        return
    if issubclass(cls, dict):
        for key, item in dict.items(value):
            yield (f"[{key!r:.40}]" if type(key) in (str, int) else "[…]"), item
            yield ".keys()", key
    for kind in (list, tuple, deque, set, frozenset):
        if issubclass(cls, kind):
            yield from ((f"[{index}]", item) for index, item in enumerate(kind.__iter__(value)))
    if cls is FunctionType:
        yield from ((f".<closure>.{variable}", item) for variable, item in closure_of(value).items())
    special = {
        FunctionType: ("__defaults__", "__kwdefaults__"),
        MethodType: ("__self__", "__func__"),
        property: ("fget", "fset"),
        staticmethod: ("__func__",),
        classmethod: ("__func__",),
        functools.partial: ("func", "args", "keywords"),
    }
    yield from ((f".{attribute}", getattr(value, attribute)) for attribute in special.get(cls, ()))
    yield from ((f".{attribute}", item) for attribute, item in list(own_attributes(value).items()))
    for base in cls.__mro__:
        for attribute, slot in vars(base).items() if "__slots__" in vars(base) else ():
            if isinstance(slot, MemberDescriptorType):
                with suppress(AttributeError):
                    yield f".{attribute}", slot.__get__(value)
    if issubclass(cls, type):
        yield from ((f".__bases__[{index}]", base) for index, base in enumerate(value.__bases__))
    yield ".__class__", cls


class Secrets:
    """Searches text, bytes and pickled values for the values of known secrets."""

    def __init__(self, secrets: Mapping[str, str]) -> None:
        stripped = {name: value.strip() for name, value in secrets.items()}
        self._values = {name: value for name, value in stripped.items() if len(value) >= _MIN_SECRET_LENGTH}
        self._names = {
            value.encode(encoding, "surrogatepass"): name
            for name, value in self._values.items()
            for encoding in ("utf-8", "utf-32-le")  # NumPy stores text as UTF-32
        }
        self._overlap = max(map(len, self._names), default=0)

    def __bool__(self) -> bool:
        return bool(self._names)

    def in_text(self, text: str) -> str | None:
        return next((name for name, value in self._values.items() if value in text), None)

    def in_bytes(self, data: Any) -> str | None:
        return next((name for form, name in self._names.items() if re.search(re.escape(form), data)), None)

    def name_in(self, record: PickledValue) -> str | None:
        return next(filter(None, map(self.in_bytes, self._pieces(record))), None) if self else None

    def is_in(self, value: object) -> bool:
        return type(value) is str and self.in_text(value) is not None

    def _pieces(self, record: PickledValue) -> Iterator[Any]:
        yield from record.pickled
        for extent in record.extents:
            tail = b""
            for chunk in (extent.compact or extent).chunks() if extent.may_hold_text else ():
                yield from (chunk, tail + bytes(chunk[: self._overlap]))
                tail = bytes(chunk[-self._overlap :])
