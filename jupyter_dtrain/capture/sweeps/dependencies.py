"""Finds the values that earlier cells computed from a name, and that a sweep of it would not change."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Mapping
from types import FunctionType
from typing import Any, NamedTuple

from ...runtime.graph.source import FUNCTIONS, SCOPES, body_of, bound_name
from ..code.ast_helpers import local_names
from ..code.statements import Mutation, assignments_by, mutations_by

_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_IMMUTABLE_TYPES = (int, float, str, bytes, range, FunctionType, type)


class Dependency(NamedTuple):
    """Describes where and how a value was computed from the swept name."""

    place: str  # "cell 3, line 2"
    through: str = ""  # the variable in between, if there is one
    is_default: bool = False  # the value is a function or class whose definition read the name
    certain: bool = True


class DependencyTracker:
    """Tracks the values computed from one name, through statements in the order in which they ran."""

    def __init__(self, name: str, namespace: Mapping[str, Any]) -> None:
        self.name, self._namespace = name, namespace
        self.values: dict[str, Dependency] = {}
        self._definitions: dict[str, Any] = {}
        self._modules: set[str] = set()
        self._owners: dict[str | None, str] = {}  # maps a variable to the variable that it is a part of

    def read(self, statements: Iterable[ast.AST], cell: str) -> None:
        for node in statements:
            self._statement(node, f"{cell}, line {getattr(node, 'lineno', 1)}".removeprefix(", "))
            if not isinstance(node, SCOPES):
                inner = (ast.stmt, ast.ExceptHandler, ast.match_case)
                self.read((each for each in ast.iter_child_nodes(node) if isinstance(each, inner)), cell)

    def _statement(self, node: ast.AST, place: str) -> None:
        for change in mutations_by(node, self._definitions):
            for holder in {change.holder, self._owners.get(change.holder)}:
                self._alter(change._replace(holder=holder), place)
        for target, value, owner in assignments_by(node):
            if isinstance(target, ast.Name):
                self._assign(target.id, value, place)
                self._owners |= {target.id: self._owners.get(owner, owner)} if owner else {}
        match node:
            case ast.AugAssign(ast.Name(name), _, value):
                self._alter(Mutation(name, [value]), place)
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                origin = self._source([node], place)
                self._bind(node.name, origin and origin._replace(is_default=True))
                self._definitions[node.name] = node
            case ast.Import(aliases) | ast.ImportFrom(_, aliases):
                for name in map(bound_name, aliases):
                    self._bind(name, None)
                    self._modules.add(name)

    def _assign(self, name: str, value: ast.expr, place: str) -> None:
        origin = self._source([value], place)
        # `model = model.to(device)` keeps the place where `model` was first made.
        self._bind(name, self.values[name] if origin and origin.through == name else origin)
        if isinstance(value, ast.Lambda):
            self._definitions[name] = value

    def _alter(self, change: Mutation, place: str) -> None:
        name, origin = change.holder, self._source(change.given, place)
        if not name or not origin or name == self.name or name in self._modules:
            return
        certain = change.certain and origin.certain
        if not certain and isinstance(self._namespace.get(name), _IMMUTABLE_TYPES):
            return
        if name not in self.values or (certain and not self.values[name].certain):
            self.values[name] = origin._replace(certain=certain)

    def _bind(self, name: str, origin: Dependency | None) -> None:
        self._definitions.pop(name, None)
        self._modules.discard(name)
        self._owners = {part: owner for part, owner in self._owners.items() if name not in (part, owner)}
        self.values.pop(name, None)
        if origin and name != self.name:
            self.values[name] = origin

    def _source(self, nodes: Iterable[ast.AST], place: str) -> Dependency | None:
        names = [name for node in nodes for name in self._reads(node, frozenset(), set())]
        if self.name in names:
            return Dependency(place)
        derived = (name for name in names if name in self.values)
        found = (Dependency(place, name, certain=self.values[name].certain) for name in derived)
        return max(found, key=lambda origin: origin.certain, default=None)

    def _reads(self, node: Any, local: frozenset[str], called: set[str]) -> Iterator[str]:
        """Yields the globals that running `node` reads. A function's body counts only where it is called."""
        children: Iterable[ast.AST | None] = ast.iter_child_nodes(node)
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id not in local:
            yield node.id
        elif isinstance(node, FUNCTIONS):
            children = [*getattr(node, "decorator_list", ()), *node.args.defaults, *node.args.kw_defaults]
        elif isinstance(node, _COMPREHENSIONS):
            yield from self._reads(node.generators[0].iter, local, called)
            local |= {name for clause in node.generators for name in local_names(clause.target)}
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id not in local:
            for function in self._run_by(node.func.id, called):
                own = local_names(function)
                for step in body_of(function):
                    yield from self._reads(step, own, called)
        for child in filter(None, children):
            yield from self._reads(child, local, called)

    def _run_by(self, name: str, called: set[str]) -> Iterator[Any]:
        """Yields what calling a name runs: a function, or a class's constructors and their callees."""
        definition = None if name in called else self._definitions.get(name)
        called.add(name)
        if isinstance(definition, ast.ClassDef):
            methods = {each.name: each for each in definition.body if isinstance(each, ast.FunctionDef)}
            wanted = list(_CONSTRUCTORS)
            for method in (methods.pop(each) for each in wanted if each in methods):
                yield method
                calls = (each.func for each in ast.walk(method) if isinstance(each, ast.Call))
                wanted += [each.attr for each in calls if isinstance(each, ast.Attribute)]
            for base in definition.bases:
                yield from self._run_by(getattr(base, "id", ""), called)
        elif definition:
            yield definition
