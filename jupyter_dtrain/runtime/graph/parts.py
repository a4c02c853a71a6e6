"""The small pieces that every reducer is built from."""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

Reduction = Any  # what `__reduce__` returns, or NotImplemented to leave the object to its own

T = TypeVar("T")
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
        self.call = function, args

    def __reduce__(self) -> Reduction:
        return self.call


class Early(Invoke):
    """A call that is made before any other value loads, since an import may depend on it."""


class Receiver:
    """The side that loads a graph."""

    def __init__(self, namespace: dict[str, Any], bundle: Path) -> None:
        self.namespace = namespace  # the globals of the notebook's functions
        self.bundle = bundle
        self.home = os.getcwd()  # where paths into the sender's working folder now lead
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


def itself(value: Any) -> Any:
    return value


def look_up(module: str, path: str = "") -> Any:
    __import__(module)
    found = sys.modules[module]
    for name in filter(None, path.split(".")):
        found = getattr(found, name)
    return found


def importable(name: object) -> ModuleType | None:
    """The loaded module of this name, if another process could import it too."""
    if not isinstance(name, str) or name not in sys.modules:
        return None
    top = name.partition(".")[0]
    about = getattr(sys.modules.get(top), "__dict__", {})
    named_after_file = (about.get("__file__") or "").rpartition("/")[2].partition(".")[0] == top
    built_in = getattr(about.get("__spec__"), "origin", None) in ("built-in", "frozen")
    return (
        sys.modules[name]
        if top != "__main__" and ("__path__" in about or named_after_file or built_in)
        else None
    )


def found_by_name(definition: Any) -> bool:
    """Whether importing its module and following its name leads to this very class or function."""
    found: Any = importable(getattr(definition, "__module__", None))
    for name in definition.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is definition


@contextmanager
def collector_paused() -> Iterator[None]:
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


def closure_of(function: Any) -> dict[str, Any]:
    """Returns a function's free variables, but for those that have no value yet."""
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):
            found[name] = cell.cell_contents
    return found


def full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def kinds_of(cls: type) -> list[str]:
    """Returns the names under which a class may be listed, most specific first: `torch.Tensor`, say."""
    return [f"{str(base.__module__).partition('.')[0]}.{base.__name__}" for base in cls.__mro__]


def is_kind(cls: type, kinds: Container[str]) -> bool:
    """Returns whether the class or one of its bases has one of these names, as `kinds_of` spells them."""
    return any(kind in kinds for kind in kinds_of(cls))


def find_by_kind(table: Mapping[str, T], cls: type) -> T | None:
    """Returns the table's entry for the class, or else for its nearest base that has one."""
    return next(filter(None, map(table.get, kinds_of(cls))), None)


def per_class(function: Callable[[type], T]) -> Callable[[type], T]:
    """Remembers the answer for each class, without keeping the class alive."""
    answers: WeakKeyDictionary[type, T] = WeakKeyDictionary()

    def answer(cls: type) -> T:
        try:
            return answers[cls]
        except KeyError:
            return answers.setdefault(cls, function(cls))

    return answer
