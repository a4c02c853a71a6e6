"""Works out which variables, objects and files a cell can reach, before it runs."""

from __future__ import annotations

import ast
import builtins
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path, PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

from ...capture.code.mentions import HERE, Mentions, may_use_any_file, mentions_in
from ...capture.effects.written_paths import looks_like_path
from ...capture.files.modules import Modules, loaded_local_modules
from ...runtime.changes.in_place import members
from ...runtime.changes.in_place.tensors import Addresses, memory_of
from ...runtime.graph.source import all_code, global_names, parse
from ...runtime.graph.walking import CONTAINERS, is_code, is_constant, is_installed, walk
from ...runtime.system.module_locations import is_local
from .reads import as_python, magic_commands, names_mentioned, shell_words

_MOST_STRINGS = 200  # a longer list, tuple or dict is not searched for paths
_DEEPEST = 4


class CellReach:
    def __init__(self, tree: ast.Module, shell: Any) -> None:
        self.namespace: dict[str, Any] = shell.user_ns
        self.code, self._words = as_python(tree, shell), shell_words(tree)
        self._commands = magic_commands(tree)
        self._own_modules = {module.__name__ for module in loaded_local_modules()}
        self.names = names_mentioned(tree, shell)

    @cached_property
    def undefined(self) -> set[str]:
        return {name for name in self.names if name not in self.namespace and not hasattr(builtins, name)}

    @cached_property
    def _mentions(self) -> Mentions:
        return mentions_in(self.code)

    @cached_property
    def _by_name(self) -> dict[str, dict[int, Any]]:
        """Maps each variable to the objects that it leads to, by id, also through functions' globals."""
        imported = self._mentions.imports
        roots = {name: self.namespace[name] for name in self.names if name in self.namespace}
        roots |= {
            name: sys.modules[name]
            for each in imported
            for name in (each, each.rpartition(".")[0])
            if name in self._own_modules
        }
        found: dict[str, dict[int, Any]] = {}
        for name, root in roots.items():
            objects = found[name] = {}
            new = walk([root], self._own_modules)
            while new:
                objects |= new
                functions = (each for each in new.values() if type(each) is FunctionType)
                values = [value for each in functions for value in self._globals_of(each)]
                reached = walk(values, self._own_modules)
                new = {key: each for key, each in reached.items() if key not in objects}
        return found

    def holders_of(self, ids: Collection[int], addresses: Addresses[object] | None = None) -> list[str]:
        """Returns the variables that lead to one of these objects, or to memory that overlaps theirs."""
        if not ids:
            return []
        return sorted(
            name
            for name, objects in self._by_name.items()
            if not objects.keys().isdisjoint(ids) or (addresses and _overlaps(objects, addresses))
        )

    @cached_property
    def paths(self) -> set[str]:
        """Returns the strings that may name files, with `*` for unknown parts. `HERE` means any file."""
        mentions = self._mentions
        found = {*mentions.paths, *self._words, *self._paths_of_new_modules()}
        if HERE in mentions.listed or "ls" in self._words or self._runs_a_program:
            found.add(HERE)
        values = [part for name in self.names for part in self._parts_used(name)]
        values += [code.co_consts for code in self.functions]
        values += [
            (each.__defaults__, each.__kwdefaults__) for each in self._objects if type(each) is FunctionType
        ]
        for _ in range(_DEEPEST):
            found.update(
                str(each) for each in values if type(each) is str or issubclass(type(each), PurePath)
            )
            values = [part for each in values for part in self._parts(each).values()]
        return found

    def depends_on(self, table: str) -> bool:
        """Returns whether the cell may depend on a table of `runtime.changes.process_settings`."""
        words = {*self._mentions.attributes, *self.names, *self._words}
        words.update(name for code in self.functions for name in code.co_names)
        if table == "folder":
            here = {"getcwd", "cwd", "pwd", "abspath", "resolve", "absolute", "open", HERE}
            return bool(here & (words | self.paths)) or any(map(looks_like_path, self.paths))
        if table == "environment":
            return bool({"environ", "getenv", "env", "expandvars"} & words or self._mentions.commands)
        values = (self.namespace.get(name) for name in self.names)
        homes = [*self._mentions.imports, *(base.__module__ for cls in self.classes for base in cls.__mro__)]
        homes += [vars(each)["__name__"] for each in values if isinstance(each, ModuleType)]
        packages = {str(home).partition(".")[0] for home in homes}
        return table in packages or (table == "matplotlib" and bool({"plot", "sns", "hist"} & words))

    @property
    def _runs_a_program(self) -> bool:
        in_functions = any("subprocess" in code.co_names for code in self.functions)
        return in_functions or any(map(may_use_any_file, (*self._mentions.commands, *self._commands)))

    def _paths_of_new_modules(self) -> Iterator[str]:
        """Yields the files that an import would load from this folder, and the paths that they name."""
        names = {each for name in self._mentions.imports for each in (name, name.rpartition(".")[0]) if each}
        for name in names - sys.modules.keys():
            if name.partition(".")[0] in self._own_modules or not _is_a_library(name.partition(".")[0]):
                yield (file := name.replace(".", "/") + ".py")
                with suppress(OSError):
                    yield from mentions_in(parse(Path(file).read_bytes())).paths

    @cached_property
    def classes(self) -> set[type]:
        return set(map(type, self._objects))

    @property
    def _objects(self) -> Iterator[Any]:
        return (each for objects in self._by_name.values() for each in objects.values())

    @cached_property
    def functions(self) -> list[CodeType]:
        """Returns the code of the user's functions that the cell can reach."""
        own = (each for each in self._objects if type(each) is FunctionType and self._is_the_users(each))
        return [code for each in own for code in all_code(each.__code__)]

    def _parts_used(self, name: str) -> list[Any]:
        """Returns a variable's value, or only those of its parts that the cell names, as in `config.rate`."""
        value = self.namespace.get(name)
        parts, keys, uses = self._parts(value), [], 0
        for node in ast.walk(self.code) if parts else ():
            match node:
                case ast.Attribute(ast.Name(used), key) | ast.Subscript(ast.Name(used), ast.Constant(key)):
                    keys += [key] if used == name and key in parts and not is_code(parts[key]) else []
                case ast.Name(used):
                    uses += used == name
        return [parts[key] for key in keys] if 0 < uses == len(keys) else [value]

    def _parts(self, value: Any) -> Mapping[Any, Any]:
        """Returns the items or attributes of a small value, such as a settings object."""
        cls = type(value)
        if is_constant(value) or is_installed(value, self._own_modules):
            return {}
        if issubclass(cls, (list, tuple, dict)) and len(value) > _MOST_STRINGS:
            return {}
        fields, attributes, items = members.read(value)
        items = value if cls is tuple else items or ()
        parts = {**fields, **attributes, **(items if type(items) is dict else dict(enumerate(items)))}
        return {
            key: part
            for key, part in parts.items()
            if key not in ("__doc__", "__name__", "__qualname__", "__module__")
        }

    def _is_the_users(self, function: FunctionType) -> bool:
        scope = function.__globals__
        return scope.get("__name__") == "__main__" or is_local(
            scope.get("__name__") or "", scope.get("__file__") or ""
        )

    def _globals_of(self, function: FunctionType) -> Iterator[Any]:
        """Yields the globals that a local module's function reads. The notebook's own are in `names`."""
        scope = function.__globals__
        if scope is not self.namespace and self._is_the_users(function):
            read = global_names(function.__code__).read
            yield from (scope[name] for name in read if name in scope)
            if read and scope.get("__name__") in self._own_modules:
                yield sys.modules[scope["__name__"]]


def _is_a_library(name: str) -> bool:
    return not Modules().locate(name) and (name in sys.modules or find_spec(name) is not None)


def _overlaps(objects: dict[int, Any], addresses: Addresses[object]) -> bool:
    memories = (memory_of(each) for each in objects.values() if type(each) not in CONTAINERS)
    return any(addresses.overlapping(each) for each in memories if each)
