"""Replaces built-in functions and methods, in ways that binding, pickling and torch.compile don't notice."""

from __future__ import annotations

import copyreg
import ctypes
import functools
import gc
import pkgutil
import sys
from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any

_replaced: dict[int, str] = {}  # the module and name of each replaced function, by its id


class Replacement:
    """Stands in for a module's built-in function. Unlike a Python function, it is no method in a class."""

    def __init__(self, module: str, name: str, handle: Callable[..., Any]) -> None:
        """Takes the function's place. `handle` gets the function, and then each call's arguments."""
        self._original, self._handle = getattr(sys.modules[module], name), handle
        functools.update_wrapper(self, self._original, updated=())
        self.__module__, self._name = module, name
        _replaced.setdefault(id(self._original), f"{module}:{name}")
        copyreg.pickle(BuiltinFunctionType, _reduce_builtin)
        setattr(sys.modules[module], name, self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._handle(self._original, *args, **kwargs)

    def __reduce__(self) -> str:
        return self._name

    def __eq__(self, other: object) -> bool:  # for tables such as `os.supports_fd`
        return other is self or other == self._original

    def __hash__(self) -> int:
        return hash(self._original)


def _reduce_builtin(function: Any) -> Any:
    """Reduces a built-in function, also one that a library took before its name led to a replacement."""
    name = _replaced.get(id(function))
    return (pkgutil.resolve_name, (name,)) if name else function.__reduce__()


def set_method(cls: type, name: str, method: object) -> None:
    """Sets a method of a built-in class. A subclass in its place would end up in the user's values."""
    try:
        setattr(cls, name, method)
    except TypeError:
        gc.get_referents(vars(cls))[0][name] = method
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(cls))


def is_compiling() -> bool:
    """Tells whether torch.compile is tracing the caller, which must then not look at the stack."""
    compiler = sys.modules.get("torch.compiler")
    return hasattr(compiler, "is_dynamo_compiling") and bool(compiler.is_dynamo_compiling())  # type: ignore[union-attr]
