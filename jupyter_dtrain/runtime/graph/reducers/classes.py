"""Rebuilds classes that can't be imported by name from their live attributes. No class body runs again.

There are three stages, because an attribute may hold an instance, which needs its methods in order to load:
an empty skeleton, then the methods, then the data.
"""

from __future__ import annotations

import abc
import enum
import re
import types
import typing
from typing import Any

from ..introspection import found_by_name, importable, virtual_subclasses
from ..reduction import RECEIVER, Invoke, Receiver, Reduction, Unsendable, fills_definition, look_up, then
from ..sender import Sender
from . import generated, libraries
from .class_statements import reduce_by_statement
from .skeletons import library_metaclass, new_class

HEAP_TYPE = 1 << 9
_SKELETON = ("__module__", "__doc__", "__slots__", "__orig_bases__")
# Attributes that Python, abc and typing add to a class. They vary by version, so the receiver makes its own.
_INTERNAL_NAMES = re.compile(
    r"__(dict|weakref|slotnames|static_attributes|firstlineno|annotations|annotate_func|annotations_cache)__"
    r"|_abc_impl|__abstractmethods__|__parameters__|_is_protocol|__protocol_attrs__|__\w*proto_members\w*__"
)
_METHODS = (types.FunctionType, staticmethod, classmethod, property)
_UNNAMED = {value: name for name, value in vars(types).items() if isinstance(value, type)}


def reduce_class(sender: Sender, cls: type) -> Reduction:
    if cls is enum.EnumMeta:  # its own name, EnumType, is unknown before Python 3.11
        return look_up, ("enum", "EnumMeta")
    if cls.__module__ == "pathlib._local":  # only Python 3.13 has that module
        return look_up, ("pathlib", cls.__name__)
    if found_by_name(cls) or cls in (type(None), type(...), type(NotImplemented)):
        return NotImplemented
    origin = importable(cls.__module__)
    if not cls.__flags__ & HEAP_TYPE or (origin and _UNNAMED.get(cls)):
        if cls in _UNNAMED:
            return look_up, ("types", _UNNAMED[cls])
        raise Unsendable(f"a built-in class ({cls.__qualname__}) that can't be imported")
    alias = next((name for name, value in vars(origin).items() if value is cls), None) if origin else None
    if alias and "<locals>" not in cls.__qualname__:
        return look_up, (cls.__module__, alias)

    if cls in sender.by_statement:
        return reduce_by_statement(sender, cls)

    sender.note_class(cls)
    own = {name: value for name, value in vars(cls).items() if not is_internal(cls, name, value)}
    seed = {name: own.pop(name) for name in _SKELETON if name in own}
    if annotations := generated.annotations_of(cls):
        own["__annotations__"] = annotations
    special = generated.skeleton_of(cls, seed, own)
    skeleton = special or Invoke(new_class, type(cls), cls.__name__, cls.__bases__, seed)
    regenerate = generated.take_dataclass(sender, cls, own)
    written = (name for name, value in own.items() if not generated.wraps_generated(value))
    methods = {name: own.pop(name) for name in list(written) if isinstance(own[name], _METHODS)}
    stages = [
        Invoke(_set_attributes, cls, methods),
        regenerate,
        generated.state_of(cls),
        Invoke(_set_attributes, cls, own),
        _abstract_state(cls),
        libraries.registration_of(cls),
    ]
    names = cls.__qualname__, cls.__module__, seed.get("__doc__")
    recipe = RECEIVER, sender.token(cls), *skeleton.call, names
    return then(_define, recipe, _finish, (list(vars(cls)), stages))


def is_internal(cls: type, name: str, value: Any) -> bool:
    """Returns whether Python, `abc` or `typing` put this attribute into the class."""
    if isinstance(value, (types.MemberDescriptorType, types.GetSetDescriptorType)):
        return value.__objclass__ is cls
    from_typing = name in ("__init__", "__subclasshook__") and generated.written_in(value, "typing")
    return bool(_INTERNAL_NAMES.fullmatch(name)) or from_typing


def _abstract_state(cls: type) -> Invoke | None:
    if not isinstance(cls, abc.ABCMeta):
        return None
    virtual = sorted(virtual_subclasses(cls), key=lambda subclass: subclass.__qualname__)
    return Invoke(_restore_abstract, cls, sorted(getattr(cls, "__abstractmethods__", ())), virtual)


@fills_definition
def _restore_abstract(cls: abc.ABCMeta, abstract: list[str], virtual: list[type]) -> None:
    _set_attributes(cls, {"__abstractmethods__": frozenset(abstract)})
    for subclass in virtual:
        cls.register(subclass)


def _define(receiver: Receiver, token: int | None, make: Any, args: Any, names: tuple[str, str, Any]) -> Any:
    own = receiver.own_definition(token, names[0])
    return _adopt(receiver, token, make(*args), *names) if own is None else own


def _adopt(
    receiver: Receiver, token: int | None, cls: type, qualified_name: str, module: str, doc: Any
) -> type:
    _set_attributes(cls, {"__qualname__": qualified_name, "__module__": module, "__doc__": doc})
    if token is not None:
        receiver.definitions.setdefault(token, cls)  # in a cycle through a base, pickle keeps the first
    return cls


@fills_definition
def _set_attributes(cls: type, attributes: dict[str, Any]) -> None:
    assign: Any = library_metaclass(type(cls)).__setattr__
    for name, value in attributes.items():
        assign(cls, name, value)


@fills_definition
def _finish(cls: Any, state: tuple[list[str], object]) -> None:
    """Restores the order of a class's attributes. The stages in `state` have already run as they loaded."""
    if vars(cls).get("_is_protocol") and "__protocol_attrs__" in vars(cls):
        type(cls).__init__(cls, cls.__name__, cls.__bases__, {})
        if vars(cls).get("_is_runtime_protocol"):
            typing.runtime_checkable(cls)
    if type(cls) is type:
        for name in state[0]:
            if name in vars(cls) and not name.startswith("__"):
                value = vars(cls)[name]
                delattr(cls, name)
                setattr(cls, name, value)
