"""Repeats, on a fresh import, the changes that the notebook made to a module or to one of its classes.

The stream calls these functions as it loads. Stored pickles name them, so don't change their signatures.
"""

from __future__ import annotations

import sys
from collections import OrderedDict
from typing import Any, NamedTuple

from ..system.import_hooks import import_if_possible
from .reduction import Receiver, look_up

_originals: dict[tuple[int, str], Any] = {}  # what patches replaced, by the holder's id and the name


class PathStep(NamedTuple):
    """Describes one step from an object to something that it holds."""

    kind: str  # "attribute", "item", "member" of a list or set, "dispatch" on a class, or virtual "subclass"
    key: Any = None
    table: Any = None  # the type of the step's target, if it is a plain dict, list or set


def rebind(receiver: Receiver, module: str, holder: str, name: str, value: object) -> None:
    """Assigns an attribute as a cell's statement did, so that properties and `__setattr__` hooks run."""
    if receiver.changes_modules:
        _note_original(look_up(module, holder), name)
        setattr(look_up(module, holder), name, value)


def set_item(receiver: Receiver, module: str, holder: str, key: object, value: object) -> None:
    if receiver.changes_modules:
        look_up(module, holder)[key] = value


def unbind(receiver: Receiver, module: str, holder: str, name: str) -> None:
    if receiver.changes_modules and name in vars(look_up(module, holder)):
        delattr(look_up(module, holder), name)


def refill(receiver: Receiver, module: str, holder: str, name: str, contents: Any) -> None:
    """Replaces a container's contents in place, since other objects in the module may hold it too."""
    original = getattr(look_up(module, holder), name)
    target = receiver.own_part(original)
    if target is original and not receiver.changes_modules:
        return
    if isinstance(target, list):
        target[:] = contents
    else:
        container = target if isinstance(target, (dict, set)) else vars(target)
        container.clear()
        container.update(contents)


def call(receiver: Receiver, module: str, path: str, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    if receiver.changes_modules:
        look_up(module, path)(*args, **keywords)


def put(receiver: Receiver, shown: str, module: str, path: list[PathStep], value: object) -> None:
    """Stores a value at the path in a library where it was found, bypassing the holder's setter hooks."""
    if not receiver.changes_modules:
        return
    *way, last = path
    try:
        holder = look_up(module)
        for step in way:
            holder = _follow(holder, step)
    except (ImportError, AttributeError, LookupError, TypeError):
        print(f"The kernel had changed {shown}, which does not exist here.", file=sys.stderr)
        return
    if last.kind == "attribute":
        _note_original(holder, last.key)
        (type if isinstance(holder, type) else object).__setattr__(holder, last.key, value)
    elif last.kind == "item":
        (OrderedDict if isinstance(holder, OrderedDict) else dict).__setitem__(holder, last.key, value)
    elif last.kind == "dispatch":
        holder.register(last.key, value)
    elif last.kind == "subclass":
        holder.register(value)
    elif value not in holder:
        holder.add(value) if isinstance(holder, set) else holder.insert(last.key, value)


def put_module(receiver: Receiver, name: str, module: Any) -> None:
    if receiver.changes_modules:
        sys.modules[name] = module


def import_all(names: list[str]) -> None:
    for name in names:
        import_if_possible(name)


def original(module: str, path: str) -> Any:
    """Returns what a library had under a name before a patch replaced it."""
    holder, _, name = path.rpartition(".")
    owner = look_up(module, holder)
    return _originals[id(owner), name] if (id(owner), name) in _originals else getattr(owner, name)


def _note_original(holder: object, name: str) -> None:
    if name in getattr(holder, "__dict__", ()):
        _originals.setdefault((id(holder), name), vars(holder)[name])


def _follow(holder: Any, step: PathStep) -> Any:
    """Follows one step, and creates a table that the library would create only at its first use."""
    if step.kind == "item":
        if step.table and not dict.__contains__(holder, step.key):
            holder[step.key] = step.table()
        return dict.__getitem__(holder, step.key)
    found = getattr(holder, step.key, None) if step.table else getattr(holder, step.key)
    is_inherited = isinstance(holder, type) and step.key not in vars(holder)
    if step.table and (found is None or is_inherited):
        found = step.table(found or ())
        setattr(holder, step.key, found)
    return found
