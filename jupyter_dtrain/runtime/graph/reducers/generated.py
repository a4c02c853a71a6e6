"""Rebuilds enums, dataclasses and similar classes by regenerating their methods, which have no source."""

from __future__ import annotations

import collections
import enum
import sys
import typing
from contextlib import suppress
from types import FunctionType
from typing import Any

from ..introspection import found_by_name, kinds_of
from ..reduction import Invoke, fills_definition, look_up
from ..sender import Sender
from .skeletons import new_class, without_subclass_hooks

_MEMBER_INTERNALS = ("_value_", "_name_", "__objclass__", "_sort_order_", "_inverted_")
_FIELD_OPTIONS = ("default", "default_factory", "init", "repr", "hash", "compare", "metadata")
_DATACLASS_OPTIONS = ("init", "repr", "eq", "order", "unsafe_hash", "frozen")


def skeleton_of(cls: Any, seed: dict[str, Any], own: dict[str, Any]) -> Invoke | None:
    """Returns the call that creates a special kind of class, and removes what it generates from `own`."""
    if isinstance(cls, enum.EnumMeta):
        _drop(own, lambda name, value: name in cls.__members__ or _is_enum_internal(name, value))
        boundary = getattr(vars(cls).get("_boundary_"), "value", None)
        by_name: Any = cls.__members__
        members = [(name, member._value_, _data_of(member)) for name, member in by_name.items()]
        return Invoke(_new_enum, type(cls), cls.__name__, cls.__bases__, members, boundary)
    if tuple in cls.__bases__ and "_field_defaults" in own:
        _drop(own, lambda name, value: name in (*cls._fields, "__new__") or written_in(value, "collections"))
        return Invoke(_new_named_tuple, cls.__name__, cls._fields, cls.__new__.__defaults__)
    if type(cls).__name__ == "_TypedDictMeta":
        return Invoke(_new_typed_dict, cls.__name__)
    if "flax.PyTreeNode" in kinds_of(cls):
        fields = sys.modules["dataclasses"].fields(cls)
        marks = {field.name: dict(field.metadata) for field in fields if field.name in annotations_of(cls)}
        return Invoke(_new_pytree_node, type(cls), cls.__name__, cls.__bases__, seed, marks)
    return None


def state_of(cls: Any) -> Invoke | None:
    """Returns the call that restores the attributes of an enum's members."""
    if not isinstance(cls, enum.EnumMeta):
        return None
    members: Any = cls.__members__
    state = {
        name: {key: value for key, value in vars(member).items() if key not in _MEMBER_INTERNALS}
        for name, member in members.items()
    }
    return Invoke(_fill_members, cls, state)


def take_dataclass(sender: Sender, cls: Any, own: dict[str, Any]) -> Invoke | None:
    """Removes what `dataclass` generated from `own`, and returns the call that generates it again."""
    if "__dataclass_params__" not in own or "__dataclass_fields__" not in own:
        return None
    missing, parameters = sys.modules["dataclasses"].MISSING, own.pop("__dataclass_params__")
    fields = []
    for field in own.pop("__dataclass_fields__").values():
        options = {name: it for name in _FIELD_OPTIONS if (it := getattr(field, name)) is not missing}
        options["metadata"] = dict(options["metadata"])
        if getattr(field, "kw_only", None) is True:
            options["kw_only"] = True
        fields.append((field.name, field._field_type.name, field.type, options))
    methods = _drop(own, lambda name, value: _has_no_file(value) or written_in(value, "dataclasses"))
    for name, wrapper in own.items():  # a wrapper, such as Flax's around `__init__`, is set after the call
        if inner := wraps_generated(wrapper):
            sender.replace(inner, Invoke(getattr, cls, name))
            methods.append(name)
    settings = {name: getattr(parameters, name) for name in _DATACLASS_OPTIONS}
    return Invoke(_regenerate_dataclass, cls, fields, settings, methods)


def annotations_of(cls: type) -> dict[str, Any]:
    if "__annotate_func__" in vars(cls):
        with suppress(NameError):
            return cls.__annotations__
    found = vars(cls).get("__annotations__")
    return found if isinstance(found, dict) else {}


def written_in(value: Any, module: str) -> bool:
    function = getattr(value, "__func__", value) if isinstance(value, (classmethod, staticmethod)) else value
    return isinstance(function, type(written_in)) and function.__globals__.get("__name__") == module


def _has_no_file(value: Any) -> bool:
    if not isinstance(value, type(written_in)):
        return False
    is_generated_repr = value.__name__ == "__repr__" and _has_no_file(vars(value).get("__wrapped__"))
    return is_generated_repr or (value.__code__.co_filename == "<string>" and value.__name__.startswith("__"))


def wraps_generated(wrapper: Any) -> Any:
    """Returns the generated method inside a library's wrapper, or None."""
    while type(wrapper) is FunctionType and (wrapper := vars(wrapper).get("__wrapped__")):
        if _has_no_file(wrapper):
            return wrapper
    return None


def _drop(own: dict[str, Any], is_generated: Any) -> list[str]:
    names = [name for name, value in own.items() if is_generated(name, value)]
    for name in names:
        del own[name]
    return names


def _is_enum_internal(name: str, value: Any) -> bool:
    if name in ("__new__", "__new_member__") or written_in(value, "enum"):
        return True
    is_sunder = name[0] == name[-1] == "_" and not name.startswith("__")
    is_own_hook = name in ("_missing_", "_generate_next_value_")
    return (is_sunder and not is_own_hook) or (name.startswith("__") and hasattr(value, "__objclass__"))


def _data_of(member: Any) -> tuple[Any, ...]:
    """Returns the arguments that create an enum's member as an instance of its mixed-in type, such as int."""
    kind = member._member_type_
    return tuple(kind.__getnewargs__(member)) if hasattr(kind, "__getnewargs__") else ()


def _new_enum(meta: Any, name: str, bases: tuple[type, ...], members: list[Any], boundary: str | None) -> Any:
    remaining = iter(members)

    def new(cls: Any, *args: object) -> Any:
        _, value, data = next(remaining)
        member = cls._member_type_.__new__(cls, *data)
        member._value_ = value
        return member

    body: Any = enum.EnumMeta.__prepare__(name, bases)
    body["__new__"], body["__init__"] = new, lambda *args: None
    for member, value, _ in members:
        body[member] = value
    options: dict[str, Any] = {}
    if boundary and hasattr(enum, "FlagBoundary"):
        options["boundary"] = enum.FlagBoundary(boundary)
    notebooks_bases = [base for direct in bases for base in direct.__mro__ if not found_by_name(base)]
    with without_subclass_hooks(notebooks_bases):
        cls = enum.EnumMeta.__new__(meta, name, bases, body, **options)
    for temporary in {"__init__", "__new_member__"} & set(vars(cls)):
        type.__delattr__(cls, temporary)
    return cls


@fills_definition
def _fill_members(cls: Any, state: dict[str, dict[str, Any]]) -> None:
    for name, attributes in state.items():
        vars(cls[name]).update(attributes)


def _new_named_tuple(name: str, fields: tuple[str, ...], defaults: tuple[Any, ...] | None) -> Any:
    return collections.namedtuple(name, fields, rename=True, defaults=defaults)


def _new_pytree_node(meta: Any, name: str, bases: Any, seed: dict[str, Any], marks: dict[str, Any]) -> Any:
    """Creates a Flax node that already has its fields, since Flax's hook tells JAX of them only once."""
    field = look_up("dataclasses", "field")
    fields = {each: field(metadata=metadata, kw_only=True) for each, metadata in marks.items()}
    return new_class(meta, name, bases, {**seed, **fields, "__annotations__": dict.fromkeys(marks, object)})


def _new_typed_dict(name: str) -> Any:
    make: Any = typing.TypedDict
    return make(name, {})


@fills_definition
def _regenerate_dataclass(cls: Any, fields: list[Any], settings: dict[str, bool], methods: list[str]) -> None:
    """Copies methods from a new dataclass, since decorating `cls` would disturb its slots and defaults."""
    import dataclasses

    # Annotate by kind of field: the string "ClassVar[int]" means nothing without the notebook's imports.
    kinds = {"_FIELD": object, "_FIELD_CLASSVAR": typing.ClassVar, "_FIELD_INITVAR": dataclasses.InitVar}
    body: dict[str, Any] = {name: dataclasses.field(**options) for name, _, _, options in fields}
    body["__annotations__"] = {name: kinds[kind] for name, kind, _, _ in fields}
    body["__qualname__"], body["__doc__"] = cls.__qualname__, "-"
    if hasattr(cls, "__post_init__"):
        body["__post_init__"] = None
    wanted = {**settings, "init": "__init__" in methods}
    twin: Any = dataclasses.dataclass(**wanted)(type(cls.__name__, (), body))
    twin.__dataclass_params__.init = settings["init"]
    for name, _, annotation, _ in fields:
        twin.__dataclass_fields__[name].type = annotation
        if "__init__" in methods and name in twin.__init__.__annotations__:
            twin.__init__.__annotations__[name] = annotation

    made = {"__getstate__": _slots_of, "__setstate__": _set_slots, **vars(twin)}
    for name in (*methods, "__dataclass_fields__", "__dataclass_params__"):
        if name in made:
            type.__setattr__(cls, name, made[name])
            for cell in getattr(made[name], "__closure__", None) or ():
                if cell.cell_contents is twin:
                    cell.cell_contents = cls


def _slots_of(instance: Any) -> list[Any]:
    return [getattr(instance, field.name) for field in sys.modules["dataclasses"].fields(instance)]


def _set_slots(instance: Any, values: list[Any]) -> None:
    for field, value in zip(sys.modules["dataclasses"].fields(instance), values):
        object.__setattr__(instance, field.name, value)
