"""The small pieces that every reducer is built from."""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

Reduction = Any  # what `__reduce__` returns, or NotImplemented to leave the object to its own

Stage = TypeVar("Stage", bound="Callable[..., Any]")

RECEIVER: Any = object()  # as an argument in a reduction, it arrives as the `Receiver`


class Unsendable(Exception):
    """A value can't leave its process. `what` completes "`x` is …", and `fix` is a sentence."""

    def __init__(self, what: str, fix: str = "") -> None:
        super().__init__(what)
        self.what, self.fix = what, fix


class Invoke:
    """Arrives as the result of a call."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self.call: Reduction = function, args

    def then(self, fill: Callable[[Any, Any], object], state: Any) -> Invoke:
        """Adds a second step, as the function `then` does, and returns this call."""
        self.call = then(self.call[0], self.call[1], fill, state)
        return self

    def __reduce__(self) -> Reduction:
        return self.call


class Early(Invoke):
    """A call that is made before any other value loads, since an import may depend on it."""


class Receiver:
    """The side that loads a graph."""

    def __init__(self, namespace: dict[str, Any], bundle: Path) -> None:
        self.namespace = namespace  # the globals of the notebook's functions
        self.bundle = bundle
        self.workdir = os.getcwd()  # where paths into the sender's working folder now lead
        self.definitions: dict[int, Any] = {}  # rebuilt classes and functions, by the sender's token
        self.postponed: list[Callable[[], object]] = []  # until the current value is whole
        self.changes_modules = True
        self.redefined: dict[object, type] = {}  # the classes whose statements have run here

    def look_up(self, token: int | str) -> Any:
        """Returns an object that this side had before the other did."""
        raise KeyError(token)

    def own_definition(self, token: int | None, name: str) -> Any:
        """Returns a class or function that this side has already, in place of the one that is sent."""

    def file_to_copy(self, path: str) -> str | None:
        """Returns the file that a mapped array is to be a private copy of, or None to map `path` itself."""

    def own_part(self, part: Any) -> Any:
        """Returns what to use for an object that belongs to one of the user's modules."""
        return part


def fills_definition(stage: Stage) -> Stage:
    """Marks a step that fills in its first argument, and so is skipped for an `own_definition`."""
    vars(stage)["fills_definition"] = True
    return stage


def module_part(receiver: Receiver, part: Any) -> Any:
    return receiver.own_part(part)


def then(
    make: Callable[..., Any], args: tuple[Any, ...], fill: Callable[[Any, Any], object], state: Any
) -> Reduction:
    """Rebuild in two steps, so that `state` may lead back to the object."""
    return make, args, state, None, None, fill


def add_attributes(value: Any, attributes: Mapping[str, Any]) -> None:
    vars(value).update(attributes)


def new_instance(cls: Any) -> Any:
    return cls.__new__(cls)


def itself(value: Any) -> Any:
    return value


def look_up(module: str, path: str = "") -> Any:
    __import__(module)
    found = sys.modules[module]
    for name in filter(None, path.split(".")):
        found = getattr(found, name)
    return found


@contextmanager
def gc_paused() -> Iterator[None]:
    """Dumping and loading make many live objects, which the collector would scan again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def bound(namespace: dict[str, Any], values: Mapping[str, Any], *also: str) -> Iterator[None]:
    """Binds globals for the length of the block. The names in `also` get their old values back too."""
    before = {name: namespace[name] for name in (*values, *also) if name in namespace}
    namespace.update(values)
    try:
        yield
    finally:
        for name in {*values, *also} - before.keys():
            namespace.pop(name, None)
        namespace.update(before)
