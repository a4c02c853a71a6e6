"""Creates an empty class without running the notebook's metaclasses or subclass hooks again."""

from __future__ import annotations

import abc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..introspection import found_by_name


def new_class(meta: type, name: str, bases: tuple[type, ...], seed: dict[str, Any]) -> Any:
    """Creates an empty class. The notebook's metaclasses and hooks have already run, and are bypassed."""
    library: Any = library_metaclass(meta)
    inherited = [base for direct in bases for base in direct.__mro__[:-1]]
    try:
        with without_subclass_hooks([base for base in inherited if not found_by_name(base)]):
            cls = library.__new__(meta, name, bases, dict(seed))
            library.__init__(cls, name, bases, dict(seed))
            return cls
    except Exception:  # a library's hook requires keywords or attributes, which arrive later
        with without_subclass_hooks(inherited):
            return (abc.ABCMeta if issubclass(meta, abc.ABCMeta) else type).__new__(meta, name, bases, seed)


@contextmanager
def without_subclass_hooks(classes: list[type]) -> Iterator[None]:
    hooks = {cls: vars(cls)["__init_subclass__"] for cls in classes if "__init_subclass__" in vars(cls)}
    hooks = {cls: hook for cls, hook in hooks.items() if isinstance(hook, classmethod)}
    for cls in hooks:
        type.__delattr__(cls, "__init_subclass__")
    try:
        yield
    finally:
        for cls, hook in hooks.items():
            type.__setattr__(cls, "__init_subclass__", hook)


def library_metaclass(meta: type) -> type:
    return next(base for base in meta.__mro__ if issubclass(base, type) and found_by_name(base))
