"""Replaces functions and methods, in ways that binding, pickling and torch.compile don't notice."""

from __future__ import annotations

import contextlib
import copyreg
import ctypes
import functools
import gc
import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType
from typing import Any

from . import state

_LAZY = f"{__package__}.split.lazy"  # imported only once the code has imported torch
_replaced: dict[int, str] = {}  # the module and name of each replaced function, by its id


class Call:
    """Holds a call, whose arguments can be read and replaced whether given by position or by name."""

    def __init__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._function, self.args, self.kwargs = function, args, kwargs

    def __call__(self) -> Any:
        return self._function(*self.args, **self.kwargs)

    def with_whole_tensors(self) -> Call:
        """Returns the call with its lazy tensors gathered, so that one rank can make it alone."""
        if state.is_in_step() and (lazy := sys.modules.get(_LAZY)):
            return Call(self._function, *lazy.all_whole((self.args, self.kwargs)))
        return self

    def argument(self, index: int, name: str, default: Any = None) -> Any:
        """Returns the argument that was given at position `index` or as `name`, or else `default`."""
        return self.args[index] if index < len(self.args) else self.kwargs.get(name, default)

    def replacing(self, index: int, name: str, value: object) -> Call:
        """Returns a copy of the call, with `value` for the argument at position `index` or called `name`."""
        if index < len(self.args):
            return Call(self._function, (*self.args[:index], value, *self.args[index + 1 :]), self.kwargs)
        return Call(self._function, self.args, {**self.kwargs, name: value})


Handler = Callable[[Call], Any]


def wrap(owner: Any, name: str, handler: Handler, *aliases: Any) -> None:
    """Sends each call of `owner.name` to `handler`, if this version of the library has that function.

    `aliases` are other modules or classes that may hold the same function under the same name.
    """
    if (original := getattr(owner, name, None)) is None:
        return

    def handle(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return handler(Call(function, args, kwargs))

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return handler(Call(original, args, kwargs))

    is_builtin = inspect.isbuiltin(original) and inspect.ismodule(owner)
    replacement = Replacement(owner.__name__, name, handle) if is_builtin else wrapper
    setattr(owner, name, replacement)
    # A value from the kernel refers to the function by the module that defines it.
    for each in (sys.modules.get(getattr(original, "__module__", "")), *aliases):
        if getattr(each, name, None) is original:
            setattr(each, name, replacement)


class Replacement:
    """Replaces a module's built-in function. Unlike a Python function, it is not bound as a method."""

    def __init__(self, module: str, name: str, handle: Callable[..., Any]) -> None:
        """Installs itself in the module. `handle` gets the original, and then each call's arguments."""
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
    """Pickles a built-in function by name, even if that name now leads to its replacement."""
    name = _replaced.get(id(function))
    return (pkgutil.resolve_name, (name,)) if name else function.__reduce__()


def set_method(cls: type, name: str, method: object) -> None:
    """Sets a method of a built-in class. A subclass in its place would end up in the user's values."""
    try:
        setattr(cls, name, method)
    except TypeError:
        gc.get_referents(vars(cls))[0][name] = method
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(cls))


@contextlib.contextmanager
def setting(owner: object, name: str, value: object) -> Iterator[None]:
    """Gives an attribute a value for the length of a block."""
    old = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, old)


def is_compiling() -> bool:
    """Tells whether torch.compile is tracing the caller, which must then not look at the stack."""
    compiler = sys.modules.get("torch.compiler")
    return hasattr(compiler, "is_dynamo_compiling") and bool(compiler.is_dynamo_compiling())  # type: ignore[union-attr]
