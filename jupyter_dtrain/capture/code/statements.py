"""Works out what a statement does to variables: which it assigns, and which values it changes in place."""

from __future__ import annotations

import ast
import builtins
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from .ast_helpers import arguments_of, declared_global, local_names, names_in, root_of, unpacked

_STORES_ARGUMENTS = re.compile(
    r"append(left)?|extend|insert|setdefault|compile|(set|add|update|assign|register|load)(_\w+)?"
)
_READ_ONLY_CALLS = re.compile(
    r"(p?print|display|info|debug|warn|warning|error|log|write|save|savefig|dump|get|head|describe|summary"
    r"|plot|scatter|hist|imshow|show|predict|evaluate|score|assert)(_\w+)?|to_(csv|json|parquet|pickle)"
)
_MAX_CALL_DEPTH = 3


class Mutation(NamedTuple):
    """Describes a change that a statement makes to an object in place."""

    holder: str | None  # the variable that the changed object is, or is a part of
    given: list[Any]  # the expressions whose values go into the object
    certain: bool = True  # False if the object was only passed to unknown code


class Assignment(NamedTuple):
    target: ast.expr
    value: ast.expr
    owner: str | None  # the variable that the value is a part of, unless it is a new object


def assignments_by(node: ast.AST) -> Iterator[Assignment]:
    """Yields what the node itself assigns, with tuples of targets taken apart."""
    match node:
        case ast.Assign(targets, value):
            for target in targets:
                yield from _unpacked(target, value)
        case ast.AnnAssign(target, _, ast.expr() as value) | ast.NamedExpr(target, value):
            yield from _unpacked(target, value)
        case ast.For(target, value) | ast.comprehension(target, value):
            yield from (each._replace(owner=root_of(value)) for each in _unpacked(target, value))
        case ast.With(items) | ast.AsyncWith(items):
            for item in items:
                yield from _unpacked(item.optional_vars, item.context_expr) if item.optional_vars else ()


def mutations_by(statement: ast.AST, functions: Mapping[str, Any], depth: int = 0) -> Iterator[Mutation]:
    """Yields a statement's mutations, following calls into `functions` but skipping nested statements."""
    for target, value, _ in assignments_by(statement):
        if not isinstance(target, ast.Name):
            yield Mutation(root_of(target), [value])
    if isinstance(statement, ast.AugAssign) and not isinstance(statement.target, ast.Name):
        yield Mutation(root_of(statement.target), [statement.value])
    if isinstance(call := getattr(statement, "value", None), ast.Call):
        function = functions.get(getattr(call.func, "id", ""))
        if isinstance(function, ast.FunctionDef) and depth < _MAX_CALL_DEPTH:
            yield from _as_seen_by_caller(function, call, mutations_in(function, functions, depth + 1))
        elif isinstance(statement, ast.Expr):  # the result is unused, so the call is made for its effect
            yield from _by_unknown_call(call)


def mutations_in(code: ast.AST, functions: Mapping[str, Any], depth: int = 0) -> Iterator[Mutation]:
    """Yields all mutations in the code, in any order, each traced back through its local variables."""
    statements = [node for node in ast.walk(code) if isinstance(node, ast.stmt)]
    owners: dict[str | None, str] = {}
    sources: dict[str, list[ast.expr]] = defaultdict(list)
    for target, value, owner in (each for node in statements for each in assignments_by(node)):
        if isinstance(target, ast.Name):
            sources[target.id].append(value)
            owners |= {target.id: owners.get(owner, owner)} if owner else {}
    for change in (each for node in statements for each in mutations_by(node, functions, depth)):
        given, seen = list(change.given), set[str]()
        for node in given:
            new = names_in([node]) - seen
            given += [value for name in new for value in sources[name]]
            seen |= new
        yield Mutation(owners.get(change.holder, change.holder), given, change.certain)


def _unpacked(target: ast.expr, value: ast.expr) -> Iterator[Assignment]:
    for name, part in unpacked(target, value):
        yield Assignment(name.value if isinstance(name, ast.Starred) else name, part, _owner_of(part))


def _owner_of(node: ast.AST) -> str | None:
    """Returns the `a` of `a.b[0]`, but None for a call or a slice, which may give a copy."""
    match node:
        case ast.Attribute(whole) | ast.Subscript(whole, ast.Constant()):
            return _owner_of(whole)
    return node.id if isinstance(node, ast.Name) else None


def _by_unknown_call(call: ast.Call) -> Iterator[Mutation]:
    given = arguments_of(call)
    match call.func:
        case ast.Name("setattr") if given:
            yield Mutation(root_of(given[0]), given[1:])
        case ast.Name(name) if hasattr(builtins, name) or _READ_ONLY_CALLS.fullmatch(name):
            pass
        case ast.Attribute(_, method) if _READ_ONLY_CALLS.fullmatch(method):
            pass
        case ast.Attribute(owner, method) if _STORES_ARGUMENTS.fullmatch(method):
            yield Mutation(root_of(owner), given)
        case function:
            if isinstance(function, ast.Attribute):
                yield Mutation(root_of(function), given, certain=False)
            yield from (Mutation(_owner_of(each), given, certain=False) for each in given)


def _as_seen_by_caller(
    function: ast.FunctionDef, call: ast.Call, changes: Iterable[Mutation]
) -> Iterator[Mutation]:
    """Translates a function's mutations from its parameters to the caller's arguments."""
    parameters, local = function.args, local_names(function)
    positional = [each.arg for each in (*parameters.posonlyargs, *parameters.args)]
    arguments = dict(zip(positional, call.args, strict=False))
    arguments |= {each.arg: each.value for each in call.keywords if each.arg}
    if parameters.vararg:
        arguments[parameters.vararg.arg] = ast.Tuple(call.args[len(positional) :], ast.Load())
    if parameters.kwarg:
        rest = [each.value for each in call.keywords if each.arg not in local]
        arguments[parameters.kwarg.arg] = ast.Tuple(rest, ast.Load())

    def outside(name: str) -> ast.expr:
        return arguments.get(name, ast.Constant(None)) if name in local else ast.Name(name, ast.Load())

    for holder, given, certain in changes:
        values = list(map(outside, sorted(names_in(given))))
        yield Mutation(holder and _owner_of(outside(holder)), values, certain)
    yield from (Mutation(name, [call]) for name in declared_global(function))
