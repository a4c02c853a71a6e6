"""Reduces standard-library objects that pickle refuses, gets wrong, or writes for one Python version only."""

from __future__ import annotations

import functools
import gc
import operator
import pathlib
import types
import typing
import weakref
from types import FunctionType
from typing import Any

from ..introspection import found_by_name, importable
from ..reduction import Reduction, Unsendable, add_attributes, look_up, then
from ..sender import Sender


def reduce_module(sender: Sender, module: types.ModuleType) -> Reduction:
    name = module.__name__
    if vars(module) is not sender.namespace and name != "__main__" and not importable(name.partition(".")[0]):
        raise Unsendable(f"a module ({name}) that can't be imported by its name", "Load it inside the cell.")
    sender.note_module(name)
    return look_up, (name,)


def reduce_path(sender: Sender, path: pathlib.PurePath) -> Reduction:
    sender.note_path(str(path))
    if not type(path).__module__.startswith("pathlib"):
        return NotImplemented
    return _path, (type(path).__name__, str(path))


def reduce_property(sender: Sender, value: Any) -> Reduction:
    return type(value), (value.fget, value.fset, value.fdel, value.__doc__), getattr(value, "__dict__", None)


def reduce_method_wrapper(sender: Sender, value: Any) -> Reduction:
    return type(value), (value.__func__,)


def reduce_cached_property(sender: Sender, value: Any) -> Reduction:
    return type(value), (value.func,), {"attrname": value.attrname}


def reduce_dispatching_method(sender: Sender, method: Any) -> Reduction:
    return type(method), (method.func,), {"dispatcher": method.dispatcher}


def reduce_context_manager(sender: Sender, manager: Any) -> Reduction:
    """Sends a context manager by its arguments if it has not been entered, as when it is a decorator."""
    if "func" not in vars(manager):
        return NotImplemented
    return type(manager), (manager.func, manager.args, manager.kwds)


def reduce_mapping_proxy(sender: Sender, proxy: Any) -> Reduction:
    return type(proxy), (gc.get_referents(proxy)[0],)


def reduce_dict_view(sender: Sender, view: Any) -> Reduction:
    return operator.methodcaller(type(view).__name__.partition("_")[2]), (gc.get_referents(view)[0],)


def reduce_weak_reference(sender: Sender, reference: Any) -> Reduction:
    return (_weak, (reference(),)) if type(reference) is weakref.ref else NotImplemented


def reduce_weak_proxy(sender: Sender, proxy: Any) -> Reduction:
    """Sends a proxy's target, which is found through a bound method, since a proxy forwards lookups."""
    try:
        return weakref.proxy, (proxy.__sizeof__.__self__,)
    except ReferenceError:
        return weakref.proxy, (set(),)  # the set is freed after loading, so the proxy is dead


def reduce_weak_mapping(sender: Sender, mapping: Any) -> Reduction:
    return type(mapping), (), None, None, iter(list(mapping.items()))


def reduce_struct(sender: Sender, packer: Any) -> Reduction:
    return type(packer), (packer.format,)


def reduce_type_variable(sender: Sender, variable: Any) -> Reduction:
    if getattr(importable(variable.__module__), variable.__name__, None) is variable:
        return NotImplemented
    options = {key: getattr(variable, f"__{key}__", None) for key in ("bound", "covariant", "contravariant")}
    kind: Any = type(variable)
    make = functools.partial(kind, **{name: value for name, value in options.items() if value})
    return make, (variable.__name__, *getattr(variable, "__constraints__", ()))


def reduce_new_type(sender: Sender, kind: Any) -> Reduction:
    return NotImplemented if found_by_name(kind) else (typing.NewType, (kind.__name__, kind.__supertype__))


def reduce_type_alias(sender: Sender, alias: Any) -> Reduction:
    if importable(alias.__module__):
        return NotImplemented
    kind: Any = type(alias)
    return functools.partial(kind, type_params=alias.__type_params__), (alias.__name__, alias.__value__)


def reduce_forward_reference(sender: Sender, reference: Any) -> Reduction:
    return typing.ForwardRef, (reference.__forward_arg__,)


def reduce_union(sender: Sender, union: Any) -> Reduction:
    return _union, (union.__args__,)


def _path(kind: str, text: str) -> Any:
    return getattr(pathlib, kind)(text)


def _weak(target: object) -> Any:
    return weakref.ref(set() if target is None else target)


def _union(members: tuple[Any, ...]) -> Any:
    return functools.reduce(operator.or_, members) if hasattr(types, "UnionType") else typing.Union[members]


def reduce_mock_call(sender: Sender, call: Any) -> Reduction:
    """Sends a mock's record of a call. A half-made one would recurse in its `__getattr__`."""
    return then(_mock_call, (type(call), tuple(call)), add_attributes, vars(call))


def is_autospecced(function: FunctionType) -> bool:
    return "_checksig_" in function.__globals__ and "mock" in vars(function)


def reduce_autospecced(sender: Sender, function: FunctionType) -> Reduction:
    """Sends a function that `autospec=True` made. It has no source, and only calls its mock."""
    return then(_caller_of_mock, (function.__name__,), add_attributes, vars(function))


def _mock_call(cls: Any, parts: tuple[Any, ...]) -> Any:
    return tuple.__new__(cls, parts)


def _caller_of_mock(name: str) -> Any:
    def call(*args: Any, **keywords: Any) -> Any:
        return vars(call)["mock"](*args, **keywords)

    call.__name__ = call.__qualname__ = name
    return call
