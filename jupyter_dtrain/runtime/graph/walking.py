"""Finds every object that some values hold, without running any of their code."""

from __future__ import annotations

import enum
import gc
import sys
import weakref
from collections.abc import Callable, Container, Iterable
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, ModuleType, TracebackType
from typing import Any

from .introspection import find_by_kind, found_by_name, is_kind, per_class
from .sets import SETS

SCALARS = frozenset({int, float, complex, bool, str, bytes, type(None)})
CONTAINERS = frozenset({dict, list, tuple, *SETS})

# These packages' objects never change, so a copy is as good as the original.
_CONSTANT_PACKAGES = {"datetime", "decimal", "fractions", "uuid", "re", "pyarrow", "typing", "pathlib"}
_CONSTANT_KINDS = {
    *("builtins.range", "numpy.generic", "numpy.dtype"),
    *("torch.dtype", "torch.device", "torch.Size"),
}
# These packages' objects belong to the process, and following them would reach all of it.
_PROCESS_PACKAGES = {"IPython", "ipykernel", "comm", "zmq", "tornado", "asyncio", "logging", "jupyter_dtrain"}
_LEAVES = (enum.Enum, CodeType, FrameType, TracebackType)

Parts = Callable[[Any], Iterable[Any]]


def walk(
    roots: Iterable[Any],
    own_modules: Container[str] = (),
    enters: Callable[[Any], bool] | None = None,
) -> dict[int, Any]:
    """Returns, by id, the roots and what they hold, without constants and libraries' classes and functions.

    It does not follow a function to its globals. Of modules, it looks only into `own_modules`.
    """
    found: dict[int, Any] = {}
    layer, main = list(roots), vars(sys.modules["__main__"])
    while layer:
        containers: list[Any] = []
        following: list[Any] = []
        for value in layer:
            cls = type(value)
            if cls in SCALARS or id(value) in found or value is main:
                continue
            if cls in CONTAINERS:
                found[id(value)] = value
                if enters is None or enters(value):
                    containers.append(value)
            elif (parts := _parts_by_class(cls)) and not is_installed(value, own_modules):
                found[id(value)] = value
                if enters is None or enters(value):
                    following += parts(value)
        layer = gc.get_referents(*containers) + following
    return found


def is_constant(value: object) -> bool:
    return type(value) in SCALARS or _is_constant_class(type(value))


def is_code(value: object) -> bool:
    return issubclass(type(value), (type, FunctionType, ModuleType))


def is_installed(value: Any, own_modules: Container[str] = ()) -> bool:
    """Returns whether this is a library's module, or one of its classes or functions."""
    if issubclass(type(value), ModuleType):
        return vars(value).get("__name__") not in own_modules
    if type(value) is BuiltinFunctionType:
        return value.__self__ is None or is_code(value.__self__)
    return is_code(value) and value.__module__ not in own_modules and found_by_name(value)


def belongs_to_process(cls: type) -> bool:
    return _package(cls) in _PROCESS_PACKAGES


def _package(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]


@per_class
def _is_constant_class(cls: type) -> bool:
    return _package(cls) in _CONSTANT_PACKAGES or is_kind(cls, _CONSTANT_KINDS)


@per_class
def _parts_by_class(cls: type) -> Parts | None:
    if _is_constant_class(cls) or cls in weakref.ProxyTypes:  # a dead proxy raises even in `isinstance`
        return None
    if issubclass(cls, _LEAVES) or belongs_to_process(cls):
        return lambda value: [type(value)]
    return find_by_kind(_PARTS, cls) or gc.get_referents


def _of_function(function: FunctionType) -> Iterable[Any]:
    return function.__closure__, function.__defaults__, function.__kwdefaults__, *vars(function).values()


def _of_class(cls: type) -> Iterable[Any]:
    """Returns a class's bases and attributes, without Python's own records such as a dataclass's fields."""
    own = (each for name, each in vars(cls).items() if is_code(each) or not name.startswith(("__", "_abc_")))
    return (type(cls), *cls.__bases__, *own)


def _of_module(module: ModuleType) -> Iterable[Any]:
    return [value for name, value in vars(module).items() if not name.startswith("__")]


def _of_array(array: Any) -> Iterable[Any]:
    elements = array.ravel().tolist() if array.dtype == object else ()
    return (type(array), *getattr(array, "__dict__", {}).values(), *elements)


def _of_tensor(tensor: Any) -> Iterable[Any]:
    try:
        gradient = tensor.grad if tensor.is_leaf else None  # `gc.get_referents` omits it
    except RuntimeError:  # a view whose base has changed since, as FSDP leaves in its modules
        gradient = None
    return (*gc.get_referents(tensor), gradient)


def _of_frame(frame: Any) -> Iterable[Any]:
    """Returns the objects in a frame's cells, but not its arrays, which pandas copies on write."""
    arrays = (block.values for block in getattr(frame._mgr, "blocks", ()))
    return [item for array in arrays if hasattr(array, "flat") for item in _of_array(array)]


def _of_weak_reference(reference: Any) -> Iterable[Any]:
    return [weakref.ref.__call__(reference)]


_PARTS: dict[str, Parts] = {
    "builtins.function": _of_function,
    "builtins.type": _of_class,
    "builtins.module": _of_module,
    "numpy.ndarray": _of_array,
    "torch.Tensor": _of_tensor,
    "pandas.NDFrame": _of_frame,
    **dict.fromkeys(["weakref.ReferenceType", "builtins.weakref"], _of_weak_reference),
}
