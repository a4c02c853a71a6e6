"""What a cell that is about to run can reach: variables, objects, files and random generators."""

from __future__ import annotations

import ast
import builtins
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from pathlib import PurePath
from types import CodeType, FunctionType
from typing import Any

from ...capture.code import HERE, mentions_in
from ...capture.locations import is_local
from ...capture.modules import loaded_local_modules
from ...runtime.changes import members
from ...runtime.changes.memory import Addresses, memory_of
from ...runtime.graph.parts import kinds_of
from ...runtime.graph.reach import CONTAINERS, is_code, walk
from ...runtime.graph.source import global_names, inner_code
from .reads import as_python, names_mentioned, shell_words

_DRAWS = re.compile(
    r"\w*(rand|seed|shuffle|permutation|rng_state)\w*|(re)?sample|choices?|(trunc_|xavier_|kaiming_)?(normal|uniform)_?"
    r"|gauss|bernoulli_?|multinomial|binomial|poisson|exponential_?|beta|gamma|dropout\w*|[gs]et_?state|integers"
)
_DRAWS_FROM = {
    "numpy.random": re.compile(r"fit(_transform|_predict)?|train_test_split|cross_val\w+|make_\w+|rvs"),
    "torch": re.compile(r"generate|reset_parameters|from_pretrained|from_config|DataLoader"),
}
_MOST_STRINGS = 200  # of one object


class Reach:
    def __init__(self, tree: ast.Module, shell: Any) -> None:
        self._namespace: dict[str, Any] = shell.user_ns
        self._code, self._words = as_python(tree, shell), shell_words(tree)
        self._own_modules = {module.__name__ for module in loaded_local_modules()}
        self.names = names_mentioned(tree, shell)

    @cached_property
    def undefined(self) -> set[str]:
        return {name for name in self.names if name not in self._namespace and not hasattr(builtins, name)}

    @cached_property
    def _by_name(self) -> dict[str, dict[int, Any]]:
        """The objects that each variable leads to, through its functions' globals too."""
        imported = mentions_in(self._code).imports
        roots = {name: self._namespace[name] for name in self.names if name in self._namespace}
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
                values = [
                    value
                    for each in new.values()
                    if type(each) is FunctionType
                    for value in self._globals_of(each)
                ]
                new = {
                    key: each for key, each in walk(values, self._own_modules).items() if key not in objects
                }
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
        """The strings that may name files, with `*` for each unknown part."""
        mentions = mentions_in(self._code)
        found = {*mentions.paths, *self._words}
        if HERE in mentions.listed or "ls" in self._words:
            found.add(HERE)
        values = [self._namespace.get(name) for name in self.names]
        values += [part for name in self.names for part in self._parts_used(name)]
        values += [constant for code in self._functions for constant in code.co_consts]
        return found | {str(each) for each in values if type(each) is str or issubclass(type(each), PurePath)}

    def draws_from(self, generators: Collection[str]) -> bool:
        """Whether it may use one of these libraries' global generators."""
        if not generators:
            return False
        calls = [node.func for node in ast.walk(self._code) if isinstance(node, ast.Call)]
        words = {getattr(each, "attr", getattr(each, "id", "")) for each in calls}
        words.update(
            name
            for code in self._functions
            if code.co_name != "__init__" or self._makes_a_module(calls)
            for name in code.co_names
        )
        patterns = [_DRAWS, *(_DRAWS_FROM[library] for library in generators if library in _DRAWS_FROM)]
        if any(pattern.fullmatch(word) for pattern in patterns for word in words):
            return True
        classes = {type(each) for objects in self._by_name.values() for each in objects.values()}
        uses_a_loader = any("torch.DataLoader" in kinds_of(cls) for cls in classes)
        return "torch" in generators and (
            uses_a_loader or self._makes_a_module(calls) or self._names_a_layer(words)
        )

    @cached_property
    def _functions(self) -> list[CodeType]:
        found = [
            each.__code__
            for objects in self._by_name.values()
            for each in objects.values()
            if type(each) is FunctionType and self._is_the_users(each)
        ]
        for code in found:
            found += inner_code(code)
        return found

    def _parts_used(self, name: str) -> list[Any]:
        """Returns the items or attributes that the cell may use of something small, such as settings."""
        parts, keys, uses = _parts(self._namespace.get(name)), [], 0
        if not 0 < len(parts) <= _MOST_STRINGS:
            return []
        for node in ast.walk(self._code):
            match node:
                case ast.Attribute(ast.Name(used), key) | ast.Subscript(ast.Name(used), ast.Constant(key)):
                    keys += [key] if used == name and key in parts else []
                case ast.Name(used):
                    uses += used == name
        return [parts[key] for key in keys] if 0 < uses == len(keys) else list(parts.values())

    def _makes_a_module(self, calls: list[ast.expr]) -> bool:
        called = (self._namespace.get(each.id) for each in calls if isinstance(each, ast.Name))
        return any(isinstance(each, type) and "torch.Module" in kinds_of(each) for each in called)

    def _names_a_layer(self, words: set[str]) -> bool:
        """Whether one is a class in `torch.nn` that draws its first weights."""
        layers = getattr(sys.modules.get("torch.nn"), "__dict__", {})
        return any(
            hasattr(layers.get(word), "reset_parameters") or word.startswith(("Transformer", "Multihead"))
            for word in words
        )

    def _is_the_users(self, function: FunctionType) -> bool:
        scope = function.__globals__
        return scope.get("__name__") == "__main__" or is_local(
            scope.get("__name__") or "", scope.get("__file__") or ""
        )

    def _globals_of(self, function: FunctionType) -> Iterator[Any]:
        """The notebook's own are among `names` already, unless the cell assigns them first."""
        scope = function.__globals__
        if scope is not self._namespace and self._is_the_users(function):
            read = global_names(function.__code__).read
            yield from (scope[name] for name in read if name in scope)
            if read and scope.get("__name__") in self._own_modules:
                yield sys.modules[scope["__name__"]]


def _overlaps(objects: dict[int, Any], addresses: Addresses[object]) -> bool:
    memories = (memory_of(each) for each in objects.values() if type(each) not in CONTAINERS)
    return any(addresses.overlapping(each) for each in memories if each)


def _parts(value: Any) -> Mapping[Any, Any]:
    cls = type(value)
    if cls in (list, tuple):
        return dict(enumerate(value[: _MOST_STRINGS + 1]))
    return value if cls is dict else {} if is_code(value) else members.read(value).attributes
