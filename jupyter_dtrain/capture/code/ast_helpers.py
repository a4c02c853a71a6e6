"""Reads names, arguments and assignments out of syntax trees."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any


def dotted_name(node: ast.AST) -> str | None:
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    return ".".join([node.id, *reversed(parts)]) if isinstance(node, ast.Name) else None


def dotted_callee(call: ast.Call) -> str:
    """Returns `a.b.f` for `a.b.f()`, and only `f` for `a().f()`."""
    return dotted_name(call.func) or getattr(call.func, "attr", "")


def called_name(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", getattr(call.func, "id", "")))


def root_of(node: ast.AST) -> str | None:
    """Returns the `a` of `a.b[0].c()`."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call | ast.Starred):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else None


def names_in(trees: Iterable[ast.AST]) -> set[str]:
    """Returns the variables that the trees read."""
    names = (each for tree in trees for each in ast.walk(tree) if isinstance(each, ast.Name))
    return {each.id for each in names if isinstance(each.ctx, ast.Load)}


def declared_global(function: ast.AST) -> list[str]:
    return [name for each in ast.walk(function) if isinstance(each, ast.Global) for name in each.names]


def stored_names(nodes: Iterable[ast.AST]) -> list[str]:
    """Returns the names of the variables that `nodes` assign."""
    return [node.id for node in nodes if type(node) is ast.Name and type(node.ctx) is ast.Store]


def local_names(node: ast.AST) -> frozenset[str]:
    """Returns the parameters and local variables of a function and of its nested functions."""
    nodes = list(ast.walk(node))
    parameters = (each.arg for each in nodes if isinstance(each, ast.arg))
    return frozenset((*stored_names(nodes), *parameters)).difference(declared_global(node))


def arguments_of(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(keyword.value for keyword in call.keywords)]


def string_constants(tree: ast.AST) -> list[str]:
    return [node.value for node in ast.walk(tree) if type(node) is ast.Constant and type(node.value) is str]


def unpacked(target: ast.AST | None, value: Any) -> Iterator[tuple[Any, Any]]:
    """Pairs each target of `a, b = x, y` with its value, or with the whole value if they don't line up."""
    if isinstance(target, ast.Tuple | ast.List):
        parts = getattr(value, "elts", ())
        for index, each in enumerate(target.elts):
            yield from unpacked(each, parts[index] if len(parts) == len(target.elts) else value)
    else:
        yield target, value


def simple_assignments(nodes: Iterable[ast.AST]) -> Iterator[tuple[str, ast.expr]]:
    """Yields the name and the value of each `name = value`, annotated or not."""
    for node in nodes:
        match node:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                yield name, value


def literals_in(nodes: Iterable[ast.AST]) -> Iterator[tuple[str, Any]]:
    """Yields the name and the value of each `name = literal`."""
    for name, value in simple_assignments(nodes):
        with suppress(ValueError, TypeError):
            yield name, ast.literal_eval(value)


def magics_in(tree: ast.AST) -> Iterator[tuple[str, str, str]]:
    """Yields the name, line and body of each magic and shell command, from IPython's rewritten code."""
    for node in ast.walk(tree):
        match node:
            case ast.Call(ast.Attribute(ast.Call(ast.Name("get_ipython")), method), values):
                texts = [str(each.value) for each in values if isinstance(each, ast.Constant)]
                shell_escape = [] if method.endswith("_magic") else ["!"]
                name, line, body, *_ = [*shell_escape, *texts, "", "", ""]
                yield name, line, body


def imports_in(nodes: Iterable[ast.AST], package: str = "") -> Iterator[tuple[str, str, str]]:
    """Yields each import's bound name, the dotted name that it refers to, and the dotted name imported."""
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                top = alias.name.partition(".")[0]
                yield alias.asname or top, alias.name if alias.asname else top, alias.name
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            base = package.rsplit(".", node.level - 1)[0] if node.level else None
            for alias in node.names:
                full = ".".join(filter(None, (base, node.module, alias.name)))
                yield alias.asname or alias.name, full, full
