"""Repeats, in a fresh import, the changes that the notebook made to a module or to one of its classes."""

from __future__ import annotations

from typing import Any

from .parts import Receiver, look_up


def rebind(receiver: Receiver, module: str, holder: str, name: str, value: object) -> None:
    if receiver.changes_modules:
        setattr(look_up(module, holder), name, value)


def set_item(receiver: Receiver, module: str, holder: str, key: object, value: object) -> None:
    if receiver.changes_modules:
        look_up(module, holder)[key] = value


def unbind(receiver: Receiver, module: str, holder: str, name: str) -> None:
    if receiver.changes_modules and name in vars(look_up(module, holder)):
        delattr(look_up(module, holder), name)


def refill(receiver: Receiver, module: str, holder: str, name: str, contents: Any) -> None:
    """In place, since the module's functions and objects may hold the same container."""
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
