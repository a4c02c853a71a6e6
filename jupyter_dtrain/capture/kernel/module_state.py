"""Finds what has changed in the user's own modules since their import, which a fresh import would reset."""

from __future__ import annotations

import ast
import enum
import logging
import operator
import sys
import weakref
from abc import ABCMeta
from collections import deque
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from ...runtime.graph import patches, source
from ...runtime.graph.fingerprints import fingerprint
from ...runtime.graph.introspection import full_name
from ...runtime.graph.reducers.classes import HEAP_TYPE
from ...runtime.graph.reduction import RECEIVER, Invoke, look_up
from ..code.ast_helpers import literals_in, stored_names
from ..findings import Patch

Key = tuple[str, str]  # the class that holds an attribute, or "" for the module; and the attribute's name

_CODE = (FunctionType, type, ModuleType, staticmethod, classmethod, property)
_CONSTANT = (int, float, complex, str, bytes, tuple, frozenset, type(None), enum.Enum, Path, logging.Logger)
_MACHINE_SPECIFIC = ("device", "dtype")  # classes whose values depend on the importing machine
_PICKLING = ("__reduce_ex__", "__reduce__", "__getstate__")
_MAX_PARTS = 500  # the most objects in one attribute that keep their identity if the notebook holds them too
_UNKNOWN: Any = object()


class _Import(NamedTuple):
    text: bytes
    attributes: dict[Key, tuple[object, bytes | None]]  # each value with its fingerprint


_imports: weakref.WeakKeyDictionary[ModuleType, _Import] = weakref.WeakKeyDictionary()


def remember_as_imported(module: ModuleType) -> None:
    with suppress(OSError, TypeError):
        attributes = {key: (value, _fingerprint(value)) for key, value in _attributes(module).items()}
        _imports[module] = _Import(Path(module.__file__ or "").read_bytes(), attributes)


class ModuleState:
    """Compares one of the user's modules with a fresh import, and holds the patches between them."""

    def __init__(self, module: ModuleType, assigned: Container[str]) -> None:
        """Finds the changes. If the import was not seen, uses `assigned`, the dotted names set by cells."""
        self._module, self._assigned, self._name = module, assigned, module.__name__
        self._text = Path(module.__file__ or "").read_bytes()
        self.changes: list[Patch] = []
        self.owned: list[tuple[object, Invoke]] = []  # objects that travel as references into the module
        now, seen = _attributes(module), _imports.get(module)
        for key, value in now.items():
            if seen:
                self._compare(key, value, *seen.attributes.get(key, (_UNKNOWN, None)))
            else:
                self._infer(key, value)
        for key in sorted(seen.attributes.keys() - now.keys()) if seen else ():
            self._change(key, patches.unbind)

    def was_edited(self) -> bool:
        """Returns whether the file differs from the code that the kernel runs."""
        if self._module in _imports:
            return _imports[self._module].text != self._text
        if type(getattr(self._module.__spec__, "loader", None)) is not SourceFileLoader:
            return False  # another loader may have rewritten the module's code
        on_disk = _read_source(self._text).functions
        return any(
            value.__code__ not in on_disk
            for value in _attributes(self._module).values()
            if isinstance(value, FunctionType) and value.__code__.co_filename == self._module.__file__
        )

    def _compare(self, key: Key, value: object, original: object, digest: bytes | None) -> None:
        if value is not original:
            if value is not sys.modules.get(self._dotted(key), _UNKNOWN):  # importing a submodule binds it
                self._change(key, patches.rebind, value)
        elif _is_mutable(value):
            if _fingerprint(value) == digest:
                self._note_owned(key, value, _MAX_PARTS)
            else:
                self._mutated(key, value, certain=True)

    def _infer(self, key: Key, value: object) -> None:
        written = _read_source(self._text)
        literal = written.literals.get(key, _UNKNOWN)
        function = getattr(value, "__func__", value) if isinstance(value, _CODE) else None
        from_notebook = isinstance(function, FunctionType | type) and function.__module__ == "__main__"
        if from_notebook or key in written.declared_global or self._dotted(key) in self._assigned:
            self._change(key, patches.rebind, value)
        elif literal is _UNKNOWN:
            if _is_mutable(value) and key not in written.imported:
                self._mutated(key, value, certain=False)
        elif type(literal) is type(value) and repr(literal) == repr(value):
            if _is_mutable(value):
                self._note_owned(key, value, _MAX_PARTS)
        elif type(literal) is type(value) and _is_mutable(value):
            self._mutated(key, value, certain=True)
        else:
            self._change(key, patches.rebind, value)

    def _mutated(self, key: Key, value: Any, certain: bool) -> None:
        if type(value) in (dict, list, set):
            contents = value.copy()
        elif isinstance(value, dict):
            contents = dict(value)
        elif _is_plain_instance(value):
            contents = dict(vars(value))
        else:
            self._change(key, patches.rebind, value, certain=certain)
            return
        self._note_owned(key, value, 1)
        self._change(key, patches.refill, contents, certain=certain)

    def _change(self, key: Key, patch: Any, *value: object, certain: bool = True) -> None:
        call = Invoke(patch, RECEIVER, self._name, *key, *value)
        stored = value[0] if value else None
        self.changes.append(Patch(self._dotted(key), call, stored, "changed since its import", certain))

    def _note_owned(self, key: Key, value: object, limit: int) -> None:
        pending = deque([(value, Invoke(look_up, self._name, ".".join(filter(None, key))))])
        for _ in range(limit):
            if not pending:
                break
            part, reference = pending.popleft()
            self.owned.append((part, reference))
            if len(pending) < limit:
                pending.extend(_mutable_parts(part, reference))

    def _dotted(self, key: Key) -> str:
        return ".".join(filter(None, (self._name, *key)))


class _Source(NamedTuple):
    """Holds what a module's source shows about the module's state just after an import."""

    functions: frozenset[CodeType]
    literals: dict[Key, object]
    imported: set[Key]
    declared_global: set[Key]


@lru_cache(maxsize=2048)
def _read_source(text: bytes) -> _Source:
    tree = source.parse(text)
    try:
        code = source.compile_quietly(tree, "<module>")
    except SyntaxError:
        return _Source(frozenset(), {}, set(), set())
    aliases = (node for node in ast.walk(tree) if isinstance(node, ast.alias))
    return _Source(
        functions=frozenset(source.all_code(code)),
        literals=dict(_literals_in(tree)),
        imported={("", alias.asname or alias.name) for alias in aliases},
        declared_global={("", name) for name in source.global_names(code).written},
    )


def _attributes(module: ModuleType) -> dict[Key, object]:
    found = {("", name): value for name, value in vars(module).items() if not name.startswith("__")}
    for (_, holder), cls in list(found.items()):
        if type(cls) in (type, ABCMeta) and full_name(cls) == f"{module.__name__}.{holder}":
            found |= {
                (holder, name): value
                for name, value in vars(cls).items()
                if not name.startswith(("__", "_abc_")) or isinstance(value, FunctionType)
            }
    return found


def _is_mutable(value: object) -> bool:
    cls = type(value)
    is_constant = issubclass(cls, (*_CODE, *_CONSTANT, BuiltinFunctionType))
    if is_constant or hasattr(cls, "__get__") or cls.__name__ in _MACHINE_SPECIFIC:
        return False
    return cls is SimpleNamespace or cls.__module__ not in ("typing", "re", "__future__", "types")


def _is_plain_instance(value: object) -> bool:
    """Returns whether the object's `__dict__` is its whole state."""
    cls = type(value)
    pickles_itself = any(getattr(cls, name) is not getattr(object, name) for name in _PICKLING)
    has_more = hasattr(cls, "__slots__") or not all(base.__flags__ & HEAP_TYPE for base in cls.__mro__[:-1])
    return cls is SimpleNamespace or (hasattr(value, "__dict__") and not pickles_itself and not has_more)


def _mutable_parts(value: Any, reference: Invoke) -> Iterator[tuple[object, Invoke]]:
    items: Iterable[tuple[Any, object]]
    if type(value) in (dict, list) and len(value) <= _MAX_PARTS:
        items = value.items() if type(value) is dict else enumerate(value)
    else:
        items = vars(value).items() if _is_plain_instance(value) else ()
    get = operator.getitem if type(value) in (dict, list) else getattr
    for key, part in items:
        if type(key) in (str, int) and _is_mutable(part):
            yield part, Invoke(get, reference, key)


def _literals_in(tree: ast.Module) -> Iterator[tuple[Key, object]]:
    """Yields the attributes that the source assigns exactly once, and to a literal."""
    classes = {node.name: node for node in tree.body if type(node) is ast.ClassDef}
    scopes: dict[str, Any] = {"": tree, **classes}
    for holder, scope in scopes.items():
        stores = stored_names(source.nodes_in_scope(scope))
        for name, value in literals_in(scope.body):
            if stores.count(name) == 1:
                yield (holder, name), value


def _fingerprint(value: object) -> bytes | None:
    return fingerprint(value).digest if _is_mutable(value) else None
