"""Which values were made from a name by code that has already run, and so would not follow a sweep of it."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ..runtime.graph.source import FUNCTIONS

_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_ONLY_LOOK = (
    "info",
    "debug",
    "warning",
    "log",
    "write",
    "get",
    "head",
    "describe",
    "summary",
    "plot",
    "show",
)


class Baked(NamedTuple):
    place: str  # "cell 3, line 2"
    through: str = ""  # the variable in between, if there is one
    is_default: bool = False  # it is a function or class, whose definition read the name


class Bakes:
    """Follows one name through statements, in the order in which they ran."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.values: dict[str, Baked] = {}
        self._definitions: dict[str, Any] = {}
        self._modules: set[str] = set()

    def read(self, statements: Iterable[ast.AST], cell: str) -> None:
        for node in statements:
            self._statement(node, f"{cell}, line {getattr(node, 'lineno', 1)}".removeprefix(", "))
            if not isinstance(node, (*FUNCTIONS, ast.ClassDef)):
                inner = (ast.stmt, ast.ExceptHandler, ast.match_case)
                self.read((each for each in ast.iter_child_nodes(node) if isinstance(each, inner)), cell)

    def _statement(self, node: ast.AST, place: str) -> None:
        match node:
            case ast.Assign(targets, value):
                for target in targets:
                    self._assign(target, value, place)
            case ast.AnnAssign(target, _, ast.expr() as value) | ast.For(target, value):
                self._assign(target, value, place)
            case ast.AugAssign(target, _, value):
                self._alter(target, value, place)
            case ast.With(items):
                for item in items:
                    if item.optional_vars:
                        self._assign(item.optional_vars, item.context_expr, place)
            case ast.Expr(ast.Call(ast.Attribute(owner, method), arguments, keywords)):
                if method not in _ONLY_LOOK:  # such as model.compile(Adam(lr)), or layers.append(…)
                    given = [*arguments, *(each.value for each in keywords)]
                    self._alter(owner, ast.Tuple(given, ast.Load()), place)
            case ast.Expr(ast.Call(ast.Name(called)) as call) if called in self._definitions:
                for name in _declared_global(self._definitions[called]):
                    self._alter(ast.Name(name), call, place)
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                baked = self._source(node, place)
                self._bind(node.name, baked and baked._replace(is_default=True))
                self._definitions[node.name] = node
            case ast.Import(aliases) | ast.ImportFrom(_, aliases):
                for name in (alias.asname or alias.name.partition(".")[0] for alias in aliases):
                    self._bind(name, None)
                    self._modules.add(name)

    def _assign(self, target: ast.expr, value: ast.expr, place: str) -> None:
        if isinstance(target, ast.Tuple | ast.List):
            parts = getattr(value, "elts", ())
            for index, each in enumerate(target.elts):
                self._assign(each, parts[index] if len(parts) == len(target.elts) else value, place)
        elif isinstance(target, ast.Name):
            baked = self._source(value, place)
            # `model = model.to(device)` did not make it.
            self._bind(target.id, self.values[target.id] if baked and baked.through == target.id else baked)
            if isinstance(value, ast.Lambda):
                self._definitions[target.id] = value
        else:
            self._alter(target, value, place)

    def _alter(self, target: ast.expr, value: ast.expr, place: str) -> None:
        name, baked = root_of(target), self._source(value, place)
        if name and baked and name not in (self.name, *self._modules):
            self.values.setdefault(name, baked)

    def _bind(self, name: str, baked: Baked | None) -> None:
        self._definitions.pop(name, None)
        self._modules.discard(name)
        self.values.pop(name, None)
        if baked and name != self.name:
            self.values[name] = baked

    def _source(self, node: ast.AST, place: str) -> Baked | None:
        names = list(self._reads(node, frozenset(), set()))
        if self.name in names:
            return Baked(place)
        return next((Baked(place, name) for name in names if name in self.values), None)

    def _reads(self, node: Any, local: frozenset[str], called: set[str]) -> Iterator[str]:
        """The globals that are read at once. A function's are read only when it is called."""
        children: Iterable[ast.AST | None] = ast.iter_child_nodes(node)
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id not in local:
            yield node.id
        elif isinstance(node, (*FUNCTIONS, ast.Lambda)):
            children = [*getattr(node, "decorator_list", ()), *node.args.defaults, *node.args.kw_defaults]
        elif isinstance(node, _COMPREHENSIONS):
            yield from self._reads(node.generators[0].iter, local, called)
            local |= {name for clause in node.generators for name in _stored(clause.target)}
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id not in local:
            for function in self._run_by(node.func.id, called):
                own = frozenset(_stored(function)) - set(_declared_global(function))
                for step in function.body if isinstance(function.body, list) else [function.body]:
                    yield from self._reads(step, own, called)
        for child in filter(None, children):
            yield from self._reads(child, local, called)

    def _run_by(self, name: str, called: set[str]) -> Iterator[Any]:
        """The function, or the class's constructors with the methods that they call."""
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


def root_of(node: ast.AST) -> str | None:
    """The `a` of `a.b[0].c()`."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call | ast.Starred):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else None


def _stored(node: ast.AST) -> Iterator[str]:
    for each in ast.walk(node):
        if isinstance(each, ast.arg):
            yield each.arg
        elif isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store):
            yield each.id


def _declared_global(function: ast.AST) -> list[str]:
    return [name for each in ast.walk(function) if isinstance(each, ast.Global) for name in each.names]
