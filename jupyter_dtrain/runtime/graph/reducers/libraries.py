"""Reduces objects of pandas, Ray and JAX whose own pickles rely on this process, and library sentinels."""

from __future__ import annotations

import sys
from contextlib import suppress
from types import FunctionType
from typing import Any

from ...system.module_locations import is_local
from ..introspection import closure_of, importable, per_class
from ..reduction import Invoke, Reduction, fills_definition, look_up
from ..sender import Sender
from .attributes import with_dropped_attributes


def reduce_text_column(sender: Sender, column: Any) -> Reduction:
    """Sends a pandas column of paths as a list, so that they are found and rebased like other strings."""
    first = column[0] if len(column) else None
    if isinstance(first, str) and sender.names_a_file(first):
        return look_up("pandas", "array"), (list(column), column.dtype)
    return NotImplemented


def reduce_frame(sender: Sender, frame: Any) -> Reduction:
    """Sends a copy of a frame that shares columns, since pandas would not know to copy them on write."""
    pandas = sys.modules["pandas"]
    major = int(pandas.__version__.split(".")[0])
    copies_on_write = major > 2 or (major == 2 and pandas.options.mode.copy_on_write is True)
    if copies_on_write and any(block.refs.has_reference() for block in frame._mgr.blocks):
        return with_dropped_attributes(frame, frame.copy().__reduce_ex__(5))
    return NotImplemented


def reduce_remote_function(sender: Sender, remote: Any) -> Reduction:
    """Applies `ray.remote` afresh, since Ray's wrappers remember the cluster that they last used."""
    sender.note_module("ray")
    return _remote, (remote._function, dict(remote._default_options))


def reduce_actor_class(sender: Sender, actor: Any) -> Reduction:
    sender.note_module("ray")
    return _remote, (actor.__ray_metadata__.modified_class.__ray_actor_class__, dict(actor._default_options))


def _remote(definition: Any, options: dict[str, Any]) -> Any:
    remote = look_up("ray", "remote")
    return remote(**options)(definition) if options else remote(definition)


def sentinel_name(value: object) -> str | None:
    """Returns the name of a library's stateless object that it compares by identity, or None."""
    sentinels = _sentinels(type(value))
    name = sentinels and sentinels.get(id(value))
    return name if name and vars(sys.modules[type(value).__module__]).get(name) is value else None


@per_class
def _sentinels(cls: type) -> dict[int, str]:
    module = importable(cls.__module__)
    is_library = module and not is_local(cls.__module__, vars(module).get("__file__") or "")
    if not (is_library and cls.__dictoffset__):
        return {}
    if issubclass(cls, (type, dict, list, set, FunctionType)) or cls.__reduce__ is not object.__reduce__:
        return {}
    found = {name: value for name, value in list(vars(module).items()) if type(value) is cls}
    return {id(it): name for name, it in found.items() if not object.__getattribute__(it, "__dict__")}


def registration_of(cls: type) -> Invoke | None:
    """Returns the call that registers the class with JAX as a pytree, if it is registered here."""
    entry = getattr(sys.modules.get("jax._src.tree_util"), "_registry", {}).get(cls)
    if entry is None:
        return None
    made = closure_of(entry.to_iter) if type(entry.to_iter) is FunctionType else {}
    if {"data_fields", "meta_fields"} <= made.keys():
        fields = list(made["data_fields"]), list(made["meta_fields"])
        return Invoke(_register_pytree, cls, *fields, "register_dataclass")
    if with_keys := made.get("flatten_with_keys") or getattr(cls, "tree_flatten_with_keys", None):
        return Invoke(_register_pytree, cls, with_keys, entry.from_iter, "register_pytree_with_keys")
    return Invoke(_register_pytree, cls, entry.to_iter, entry.from_iter)


@fills_definition
def _register_pytree(cls: type, flatten: Any, unflatten: Any, how: str = "register_pytree_node") -> None:
    with suppress(ValueError):  # a base class has already registered it
        look_up("jax", f"tree_util.{how}")(cls, flatten, unflatten)
