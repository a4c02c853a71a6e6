"""Refuses a value that was computed from a swept name, and so would be the same in every trial."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from ...runtime.graph import source
from ..code.ast_helpers import names_in, root_of
from ..code.statements import mutations_in
from ..collector import Collector
from .dependencies import Dependency, DependencyTracker

_MAX_NAMED = 5


def stale_values(name: str, collector: Collector, passed: Sequence[Any]) -> dict[str, Dependency]:
    """Returns the variables computed from `name` that travel, or whose values are `passed` to a function."""
    tracker, namespace = DependencyTracker(name, collector.namespace), collector.namespace
    for text, cell in collector.history.texts.items():
        with suppress(RecursionError):
            tracker.read(source.parse(text).body, f"cell {cell}" if cell else "")
    # Equal small numbers are one object, so they can't be told apart.
    identities = {id(value) for value in passed if not isinstance(value, int | str | None)}
    return {
        each: origin
        for each, origin in tracker.values.items()
        if each in collector.values.entries or (each in namespace and id(namespace[each]) in identities)
    }


def check_captured(
    name: str,
    collector: Collector,
    code: Any,
    assigned: set[str],
    move_to: str,
    passed: Sequence[Any] = (),
) -> None:
    stale = stale_values(name, collector, passed)
    if name not in collector.swept:  # a swept keyword replaces the function's own default
        stale = {each: it for each, it in stale.items() if collector.namespace.get(each) is not passed[0]}
    unsure = {each for each in stale if each in collector.optional and each in assigned}
    report_stale(name, stale, code, {*unsure, *collector.sender.written}, move_to, collector)


def report_stale(
    name: str,
    stale: dict[str, Dependency],
    code: Any,
    maybe_rebuilt: set[str],
    move_to: str,
    collector: Collector,
) -> None:
    if not stale:
        return
    trees = [code, *(place.node for place in collector.sender.functions.values())] if code else []
    nodes = [node for tree in trees for node in ast.walk(tree)]
    rebuilt = {*maybe_rebuilt, *_updated_with(name, trees, nodes)}
    warnings, problems = [], []
    for value, origin in stale.items():
        if origin.is_default and _is_always_given(value, name, nodes):
            continue
        how = f"through `{origin.through}`" if origin.through else "as a default" * origin.is_default
        verb = "was made from" if origin.certain else "may have been changed by"
        made = f"`{value}` {verb} `{name}` in {origin.place}{how and ', '}{how}"
        lines = f"the lines that make `{origin.through}` and `{value}`" if origin.through else "that line"
        fix = f"Move {'that definition' if origin.is_default else lines} into {move_to}."
        if not origin.certain:
            warnings.append(f"--sweep {name}: {made}. If so, it is the same in every trial. {fix}")
        elif value in rebuilt:
            warnings.append(f"--sweep {name}: {made}. Unless the job sets that anew, the old value remains.")
        else:
            problems.append(f"--sweep {name}: {made}, so it would be the same in every trial. {fix}")
    collector.findings.warnings += warnings[:_MAX_NAMED]
    collector.findings.problems += problems[:_MAX_NAMED]


def _is_always_given(function: str, name: str, nodes: Sequence[ast.AST]) -> bool:
    """Returns whether each call passes the swept value, so that the default is never used."""
    calls = [it for it in nodes if isinstance(it, ast.Call) and getattr(it.func, "id", "") == function]
    return bool(calls) and all(name in names_in([*call.args, *call.keywords]) for call in calls)


def _updated_with(name: str, trees: Sequence[ast.AST], nodes: Sequence[ast.AST]) -> Iterator[str | None]:
    """Yields the variables that the code puts the swept value into, as by `group["lr"] = lr`."""
    functions = {node.name: node for node in nodes if isinstance(node, ast.FunctionDef)}
    changes = (change for tree in trees for change in mutations_in(tree, functions))
    yield from (each.holder for each in changes if each.certain and name in names_in(each.given))
    for node in nodes:  # setters and `replace` may return the changed value
        match node:
            case ast.Call(ast.Attribute(owner, method)) if method.startswith(("set", "update", "assign")):
                if name in names_in([*node.args, *node.keywords]):
                    yield root_of(owner)
            case ast.Call(function, _, keywords) if ast.unparse(function).endswith("replace"):
                if name in names_in(keywords):
                    yield from names_in([node])
