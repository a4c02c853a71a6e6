"""Defines the building blocks of every reducer: deferred calls, the `Receiver` and `Unsendable`."""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from .moved import present_name

Reduction = Any  # what `__reduce__` returns, or NotImplemented for the object's own pickle

Stage = TypeVar("Stage", bound="Callable[..., Any]")

RECEIVER: Any = object()  # as an argument in a reduction, it arrives as the `Receiver`


class Unsendable(Exception):
    """Raised when a value can't leave its process. `what` completes "`x` is …"; `fix` is a sentence."""

    def __init__(self, what: str, fix: str = "") -> None:
        super().__init__(what)
        self.what, self.fix = what, fix


class Invoke:
    """Pickles as a call, so that it loads as the call's result."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self.call: Reduction = function, args

    def then(self, fill: Callable[[Any, Any], object], state: Any) -> Invoke:
        """Adds a second step, as the function `then` does, and returns this call."""
        self.call = then(self.call[0], self.call[1], fill, state)
        return self

    def __reduce__(self) -> Reduction:
        return self.call


class Early(Invoke):
    """Marks a call that must run before any other value loads, since an import may depend on it."""


class Receiver:
    """Holds the state of the side that loads a graph. Subclasses refine how references resolve."""

    def __init__(self, namespace: dict[str, Any], bundle: Path) -> None:
        self.namespace = namespace  # the globals of the notebook's functions
        self.bundle = bundle
        self.workdir = os.getcwd()  # where paths into the sender's working folder now lead
        self.definitions: dict[int, Any] = {}  # rebuilt classes and functions, by the sender's token
        self.postponed: list[Callable[[], object]] = []  # run once the current value has loaded
        self.changes_modules = True
        self.redefined: dict[object, type] = {}  # the classes whose statements have run here

    def look_up(self, token: int | str) -> Any:
        """Returns the object that a token names, which this side already has."""
        raise KeyError(token)

    def own_definition(self, token: int | None, name: str) -> Any:
        """Returns this side's own class or function to use instead of the one sent, or None."""

    def file_to_copy(self, path: str) -> str | None:
        """Returns the file that an array should map copy-on-write, or None to map `path` itself."""

    def own_part(self, part: Any) -> Any:
        """Returns the object to use in place of one that belongs to a module of the user's."""
        return part


def fills_definition(stage: Stage) -> Stage:
    """Marks a step that fills in its first argument, and so must be skipped for an `own_definition`."""
    vars(stage)["fills_definition"] = True
    return stage


def module_part(receiver: Receiver, part: Any) -> Any:
    return receiver.own_part(part)


def then(
    make: Callable[..., Any], args: tuple[Any, ...], fill: Callable[[Any, Any], object], state: Any
) -> Reduction:
    """Returns a reduction that calls `make` and then `fill`, so that `state` may refer to the object."""
    return make, args, state, None, None, fill


def add_attributes(value: Any, attributes: Mapping[str, Any]) -> None:
    vars(value).update(attributes)


def new_instance(cls: Any) -> Any:
    return cls.__new__(cls)


def itself(value: Any) -> Any:
    return value


def look_up(module: str, path: str = "") -> Any:
    module, path = present_name(module, path)
    __import__(module)
    found = sys.modules[module]
    for name in filter(None, path.split(".")):
        found = getattr(found, name)
    return found


@contextmanager
def gc_paused() -> Iterator[None]:
    """Pauses the garbage collector, which would repeatedly scan the many objects that pickling creates."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def bound(namespace: dict[str, Any], values: Mapping[str, Any], *also: str) -> Iterator[None]:
    """Binds globals for the duration of the block. The names in `also` are restored afterwards too."""
    before = {name: namespace[name] for name in (*values, *also) if name in namespace}
    namespace.update(values)
    try:
        yield
    finally:
        for name in {*values, *also} - before.keys():
            namespace.pop(name, None)
        namespace.update(before)
