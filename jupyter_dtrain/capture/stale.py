"""Objects to a value that travels with a sweep although it was made from a swept name."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ..runtime.graph import source
from .baking import Baked, Bakes, root_of
from .collector import Collector

_MOST_NAMED = 5


def stale_values(name: str, collector: Collector, passed: Sequence[Any]) -> dict[str, Baked]:
    """Of the variables that travel, and those whose values are `passed` to a function."""
    bakes, namespace = Bakes(name), collector.namespace
    for text, cell in collector.history.texts.items():
        with suppress(RecursionError):
            bakes.read(source.parse(text).body, f"cell {cell}" if cell else "")
    # Equal small numbers are one object, so they can't be told apart.
    identities = {id(value) for value in passed if not isinstance(value, int | str | None)}
    return {
        each: baked
        for each, baked in bakes.values.items()
        if each in collector.survey.entries or (each in namespace and id(namespace[each]) in identities)
    }


def check_captured(
    name: str, collector: Collector, code: Any, assigned: set[str], home: str, passed: Sequence[Any] = ()
) -> None:
    stale = stale_values(name, collector, passed)
    if name not in collector.swept:  # a keyword, which takes the place of its own default
        stale = {
            each: baked for each, baked in stale.items() if collector.namespace.get(each) is not passed[0]
        }
    unsure = {each for each in stale if each in collector.optional and each in assigned}
    report_stale(name, stale, code, {*unsure, *collector.sender.written}, home, collector)


def report_stale(
    name: str, stale: dict[str, Baked], code: Any, maybe_remade: set[str], home: str, collector: Collector
) -> None:
    trees = [code, *(place.node for place in collector.sender.functions.values())] if code else []
    nodes = [node for tree in trees for node in ast.walk(tree)]
    for value, baked in list(stale.items())[:_MOST_NAMED]:
        if baked.is_default and _is_always_given(value, name, nodes):
            continue
        how = f"through `{baked.through}`" if baked.through else "as a default" * baked.is_default
        made = f"`{value}` was made from `{name}` in {baked.place}{how and ', '}{how}"
        lines = f"the lines that make `{baked.through}` and `{value}`" if baked.through else "that line"
        fix = f"Move {'that definition' if baked.is_default else lines} into {home}."
        if value in maybe_remade or _is_updated(value, name, nodes):
            collector.findings.warnings.append(
                f"--sweep {name}: {made}. Unless the job sets that anew, the old value remains."
            )
        else:
            collector.findings.problems.append(
                f"--sweep {name}: {made}, so it would be the same in every trial. {fix}"
            )


def _is_always_given(function: str, name: str, nodes: Sequence[ast.AST]) -> bool:
    """Whether each call passes the swept value, so that the default doesn't count."""
    calls = [
        each for each in nodes if isinstance(each, ast.Call) and getattr(each.func, "id", "") == function
    ]
    return bool(calls) and all(name in names_in([*call.args, *call.keywords]) for call in calls)


def _is_updated(value: str, name: str, nodes: Sequence[ast.AST]) -> bool:
    """Whether the code puts the swept value into it, as by `group["lr"] = lr`."""
    loops = (each for each in nodes if isinstance(each, ast.For) and root_of(each.iter) == value)
    parts = {value, *(root_of(loop.target) for loop in loops)}
    for node in nodes:
        match node:
            case ast.Assign([ast.Attribute() | ast.Subscript() as target], given):
                if root_of(target) in parts and name in names_in([given]):
                    return True
            case ast.Call(ast.Attribute(owner, method)) if method.startswith(("set", "update", "assign")):
                if root_of(owner) in parts and name in names_in([*node.args, *node.keywords]):
                    return True
            case ast.Call(function, _, keywords) if ast.unparse(function).endswith("replace"):
                if value in names_in([node]) and name in names_in(keywords):
                    return True
    return False


def names_in(nodes: Any) -> set[str]:
    trees = nodes if isinstance(nodes, list) else [nodes]
    names = (each for tree in trees for each in ast.walk(tree) if isinstance(each, ast.Name))
    return {each.id for each in names if isinstance(each.ctx, ast.Load)}
