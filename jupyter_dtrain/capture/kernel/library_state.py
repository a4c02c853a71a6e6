"""Finds the user's patches and registrations in the live state of libraries, however they were made."""

from __future__ import annotations

import gc
import re
import sys
import weakref
from abc import ABCMeta
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Container, Iterable, Iterator, Set
from types import BuiltinFunctionType, FunctionType, MappingProxyType, ModuleType
from typing import Any, NamedTuple

from ...runtime.graph.introspection import (
    class_attributes,
    found_by_name,
    own_attributes,
    per_class,
    virtual_subclasses,
)
from ...runtime.graph.patches import PathStep
from ...runtime.graph.walking import SCALARS, belongs_to_process
from ...runtime.system.module_locations import OUR_PACKAGE

# These modules' state describes this process, or travels in another way.
_NOT_SEARCHED = re.compile(
    rf"({OUR_PACKAGE}|IPython|ipykernel|ipywidgets|traitlets|sys|typing|threading|weakref|asyncio|multiprocessing"
    r"|concurrent|logging|loguru|linecache|importlib|unittest|_?pytest|numba|sqlalchemy|ray\._private|distributed"
    r"|matplotlib\._pylab_helpers|jax\._src|tensorflow\.python\.(eager|framework|autograph)"
    r"|torch\.(_library|library|_ops|_inductor|_functorch|_export|fx|jit|_jit_internal|_dynamo(?!\.backends)))"
    r"(\.|$)"
)
_CACHE_NAME = re.compile(r"(?i)cache|memo(?!ry)|history|stack|instances|seen|^_+$")
_PYTHON_INTERNALS = frozenset(
    {"__builtins__", "__spec__", "__loader__", "__annotations__", "_abc_impl", "__all__", "__path__"}
)
_TABLES = (dict, OrderedDict, list, set)
_WEAK = (weakref.WeakKeyDictionary, weakref.WeakValueDictionary, weakref.WeakSet)
_MAX_PATH_STEPS = 5  # steps from a module to a registry's entry
_MAX_WRAPPER_DEPTH = 6  # references from an entry to what it wraps
_MAX_IN_WRAPPER = 200
_MAX_IN_TABLE = 20_000


class LibrarySlot(NamedTuple):
    """Describes a place in a library, and what is stored there now."""

    module: str
    path: tuple[PathStep, ...]
    holder: object
    value: object
    author: str  # the module that defined the stored function or class, or "" if the slot was found by key

    @property
    def key(self) -> Any:
        return self.path[-1].key

    @property
    def shown(self) -> str:
        return self.module + "".join(map(_shown, self.path))


class LibraryState:
    def __init__(self, authors: Set[str], is_named: Callable[[str, object, object], bool]) -> None:
        """Prepares a search for definitions from the modules `authors`, and keys that `is_named` accepts."""
        self._users = self._authors = authors
        self._is_named = is_named
        self._seen: set[int] = set()  # the tables and classes that have been searched
        self._cleared: set[int] = set()
        self._modules: dict[str, list[ModuleType]] = defaultdict(list)
        for name, module in list(sys.modules.items()):
            if issubclass(type(module), ModuleType) and own_attributes(module).get("__name__") == name:
                self._modules[name.partition(".")[0]].append(module)

    def imports_of(self, package: str) -> set[str]:
        """Returns the packages that a package's loaded modules have imported, or imported from."""
        names: set[object] = set()
        for module in self._modules[package]:
            for value in list(own_attributes(module).values()):
                cls = type(value)
                if cls is FunctionType or cls is type or cls is ABCMeta:
                    names.add(value.__module__)
                elif issubclass(cls, ModuleType):
                    names.add(own_attributes(value).get("__name__"))
        return {name.partition(".")[0] for name in names if type(name) is str}

    def slots_in(self, package: str, other_authors: Set[str]) -> list[LibrarySlot]:
        """Returns a package's slots that hold a definition by the user or by `other_authors`."""
        self._authors, self._cleared = self._users | other_authors, set()
        try:
            return list(self._search(package))
        finally:
            self._authors = self._users

    def _search(self, package: str) -> Iterator[LibrarySlot]:
        """Yields a package's changed slots, breadth first, so that a registry gets its shortest name."""
        names = {own_attributes(module)["__name__"]: module for module in self._modules[package]}
        pending: deque[tuple[str, tuple[PathStep, ...], Any]] = deque(
            (name, (), names[name])
            for name in sorted(names, key=_search_order)
            if not _NOT_SEARCHED.match(name)
        )
        while pending:
            module, path, holder = pending.popleft()
            for kind, key, value in _contents(holder):
                cls = type(value)
                if kind == "attribute" and (cls in SCALARS or _is_bare_function(value, self._authors)):
                    continue  # the common case, so it is tested first
                if kind == "item" and self._is_named(package, holder, key):
                    yield LibrarySlot(module, (*path, PathStep(kind, key)), holder, value, "")
                elif author := (type(key) not in SCALARS and self._author_of(key)) or (
                    cls not in SCALARS and self._author_in(value, kind)
                ):
                    yield LibrarySlot(module, (*path, PathStep(kind, key)), holder, value, author)
                elif cls not in SCALARS and self._should_enter(value, module, path, kind, key):
                    self._seen.add(id(value))
                    self._cleared.add(id(value))
                    step = PathStep(kind, key, cls if cls in _TABLES else None)
                    pending.append((module, (*path, step), value))

    def dispatchers_in(self, module: ModuleType) -> Iterator[LibrarySlot]:
        """Yields what was registered with the `singledispatch` functions of one of the user's modules."""
        name = module.__name__
        for attribute, function in list(vars(module).items()):
            if _is_dispatcher(function) and function.__module__ == name:
                for cls, value in function.registry.items():
                    if getattr(value, "__module__", None) != name:
                        path = PathStep("attribute", attribute), PathStep("dispatch", cls)
                        yield LibrarySlot(name, path, function, value, "")

    def wraps_a_definition(self, value: object) -> bool:
        self._cleared = set()
        return bool(self._author_of(value) or self._author_inside(value))

    def _should_enter(
        self, value: Any, module: str, path: tuple[PathStep, ...], kind: str, key: object
    ) -> bool:
        cls = type(value)
        if id(value) in self._seen or len(path) >= _MAX_PATH_STEPS or kind not in ("attribute", "item"):
            return False
        if cls is FunctionType:
            return _is_dispatcher(value)
        if issubclass(cls, type):
            return not path and vars(value).get("__module__") == module
        if not (issubclass(cls, (dict, list, set)) or (kind == "attribute" and _is_registry_class(cls))):
            return False
        return type(key) is str and key not in _PYTHON_INTERNALS and not _CACHE_NAME.search(key)

    def _author_in(self, value: Any, kind: str) -> str:
        """Returns the module whose definition a slot holds, directly or in a wrapper, or ""."""
        if author := self._author_of(value):
            return author
        cls = type(value)
        if issubclass(cls, (dict, list, set, MappingProxyType, ModuleType)) or id(value) in self._seen:
            return ""
        if cls is FunctionType:
            return "" if _is_dispatcher(value) or not value.__closure__ else self._author_inside(value)
        is_wrapper = kind != "attribute" or not _is_registry_class(cls) or hasattr(cls, "__get__")
        return self._author_inside(value) if is_wrapper else ""

    def _author_inside(self, wrapper: object) -> str:
        """Returns the module whose definition a wrapper holds, or "". Caches the parts that hold none."""
        layer, met, authors = [wrapper], {id(wrapper)}, self._authors
        for _ in range(_MAX_WRAPPER_DEPTH):
            parts, layer = [part for each in layer for part in _parts_by_class(type(each))(each)], []
            if len(met) + len(parts) > _MAX_IN_WRAPPER:
                break
            for part in parts:
                cls = type(part)
                if cls is str:
                    if ":" in part and (module := part.partition(":")[0]) in authors:  # an entry point
                        return module  # type: ignore[no-any-return]
                elif cls not in SCALARS and (key := id(part)) not in met and key not in self._cleared:
                    if callable(part) and (author := self._author_of(part)):
                        return author
                    met.add(key)
                    layer.append(part)
            if not layer:
                self._cleared |= met
                break
        return ""

    def _author_of(self, value: Any) -> str:
        cls = type(value)
        if cls is FunctionType:
            name = value.__globals__.get("__name__")
        else:
            name = class_attributes(value if issubclass(cls, type) else cls).get("__module__")
        return name if type(name) is str and name in self._authors else ""


def _contents(holder: Any) -> Iterator[tuple[str, Any, Any]]:
    """Yields the kind, key and value of each slot, without running the holder's code."""
    cls = type(holder)
    if cls is FunctionType:
        yield from (("dispatch", key, value) for key, value in list(holder.registry.items()))
        return
    if issubclass(cls, dict) and dict.__len__(holder) <= _MAX_IN_TABLE:
        yield from (("item", *each) for each in list(dict.items(holder)))
    for kind in (list, set):
        if issubclass(cls, kind) and kind.__len__(holder) <= _MAX_IN_TABLE:
            yield from (("member", *each) for each in enumerate(list(kind.__iter__(holder))))
    if cls not in _TABLES:
        own = list(own_attributes(holder).items())
        yield from (("attribute", name, value) for name, value in own if name != "_")
    if issubclass(cls, ABCMeta):
        yield from (("subclass", each, each) for each in virtual_subclasses(holder))


@per_class
def _parts_by_class(cls: type) -> Callable[[Any], Iterable[Any]]:
    if issubclass(cls, (ModuleType, BuiltinFunctionType, *_WEAK)) or belongs_to_process(cls):
        return lambda value: ()
    if cls.__name__ == "_lru_cache_wrapper":  # skip the cached entries
        return lambda value: (value.__wrapped__,)
    if cls is dict:  # skip a module's globals
        return lambda it: () if "__builtins__" in it or len(it) > _MAX_IN_WRAPPER else it.values()
    return _of_function if cls is FunctionType else _of_class if issubclass(cls, type) else gc.get_referents


def _of_function(function: FunctionType) -> Iterable[Any]:
    cells = gc.get_referents(*function.__closure__) if function.__closure__ else ()
    return *cells, *(function.__defaults__ or ())


def _of_class(cls: type) -> Iterable[Any]:
    return vars(cls).values() if "<locals>" in cls.__qualname__ and not found_by_name(cls) else ()


@per_class
def _is_registry_class(cls: type) -> bool:
    """Returns whether a library's instance of this class may have registries as attributes."""
    is_process = belongs_to_process(cls) or _NOT_SEARCHED.match(str(cls.__module__))
    is_standard = cls.__module__ in ("builtins", "functools", "typing")
    is_passive = is_standard or issubclass(cls, (ModuleType, *_WEAK))
    return bool(cls.__dictoffset__) and not (is_process or is_passive)


def _is_bare_function(value: Any, authors: Container[str]) -> bool:
    is_bare = type(value) is FunctionType and not value.__closure__
    return is_bare and value.__globals__.get("__name__") not in authors


def _is_dispatcher(value: object) -> bool:
    return type(value) is FunctionType and "registry" in vars(value) and "dispatch" in vars(value)


def _search_order(module: str) -> tuple[bool, int, str]:
    return "._" in module, module.count("."), module


def _shown(step: PathStep) -> str:
    key = step.key.__name__ if isinstance(step.key, type) else f"{step.key!r:.60}"
    if step.kind in ("dispatch", "subclass"):
        return f".register({key})"
    return f".{step.key}" if step.kind == "attribute" else f"[{key}]"
