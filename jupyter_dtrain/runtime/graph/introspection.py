"""Answers questions about classes, functions and modules without importing a library."""

from __future__ import annotations

import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Mapping, Set
from contextlib import suppress
from types import ModuleType
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from ..system.module_locations import is_local

T = TypeVar("T")
_MUTABLE_CONTAINERS = (OrderedDict, dict, list, set, deque)
class_attributes = vars(type)["__dict__"].__get__  # bypasses the metaclass


def module_vars(name: str) -> dict[str, Any]:
    """Returns the globals of a loaded module, or an empty dict. Nothing is imported."""
    return getattr(sys.modules.get(name), "__dict__", {})


def importable(name: object) -> ModuleType | None:
    """Returns the loaded module of this name, if another process could import it too."""
    if not isinstance(name, str) or name not in sys.modules:
        return None
    top = name.partition(".")[0]
    about = module_vars(top)
    named_after_file = (about.get("__file__") or "").rpartition("/")[2].partition(".")[0] == top
    built_in = getattr(about.get("__spec__"), "origin", None) in ("built-in", "frozen")
    can_import = top != "__main__" and ("__path__" in about or named_after_file or built_in)
    return sys.modules[name] if can_import else None


def found_by_name(definition: Any) -> bool:
    """Returns whether a class or function can be imported by its module and qualified name."""
    found: Any = importable(getattr(definition, "__module__", None))
    for name in definition.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is definition


def closure_of(function: Any) -> dict[str, Any]:
    """Returns a function's free variables, except those that have no value yet."""
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):
            found[name] = cell.cell_contents
    return found


def full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def kinds_of(cls: type) -> list[str]:
    """Returns `package.Class` for the class and each base, nearest first. Tables of kinds use these names."""
    return [f"{str(base.__module__).partition('.')[0]}.{base.__name__}" for base in cls.__mro__]


def is_kind(cls: type, kinds: Set[str]) -> bool:
    """Returns whether the class or one of its bases has one of these names, as `kinds_of` spells them."""
    return not kinds.isdisjoint(kinds_of(cls))


def find_by_kind(table: Mapping[str, T], cls: type) -> T | None:
    """Returns the table's entry for the class, or else for its nearest base that has one."""
    return next(filter(None, map(table.get, kinds_of(cls))), None)


def per_class(function: Callable[[type], T]) -> Callable[[type], T]:
    """Caches a function's result for each class, without keeping the class alive."""
    answers: WeakKeyDictionary[type, T] = WeakKeyDictionary()

    def answer(cls: type) -> T:
        try:
            return answers[cls]
        except KeyError:
            return answers.setdefault(cls, function(cls))

    return answer


def container_base(value: object) -> Any:
    """Returns the built-in mutable container that the value's class derives from, or None."""
    return next((kind for kind in _MUTABLE_CONTAINERS if issubclass(type(value), kind)), None)


@per_class
def is_users(cls: type) -> bool:
    """Returns whether the class was defined in a cell or in one of the user's modules."""
    if cls.__module__ == "__main__":
        return True
    file = _file_of(cls)
    return bool(file and is_local(cls.__module__, file))


@per_class
def is_from_package(cls: type) -> bool:
    """Returns whether the class belongs to an installed package, and not to the user or to Python."""
    return bool(importable(cls.__module__)) and "-packages/" in _file_of(cls)


def _file_of(cls: type) -> str:
    return module_vars(cls.__module__).get("__file__") or ""


def own_attributes(value: Any) -> Any:
    """Returns an object's or a class's `__dict__`, or an empty one, without running its attribute hooks."""
    if issubclass(type(value), type):
        return class_attributes(value)
    try:
        found = object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return {}
    return found if isinstance(found, dict) else {}


def virtual_subclasses(cls: type) -> list[type]:
    """Returns the classes that are registered with an abstract base class."""
    return [each for reference in sys.modules["_abc"]._get_dump(cls)[0] if (each := reference()) is not None]
