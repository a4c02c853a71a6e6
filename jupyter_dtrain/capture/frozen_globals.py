"""Works out what a compiler or a class statement saw in globals that have since been assigned again."""

from __future__ import annotations

import ast
from bisect import bisect_left
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from types import FunctionType
from typing import Any

from ..runtime.graph import source
from ..runtime.graph.parts import Unsendable
from ..runtime.graph.walking import walk
from .history import History


def globals_when_traced(traced: object, history: History, namespace: Mapping[str, Any]) -> dict[str, Any]:
    """Returns all the globals that the traces read, or nothing if none of them has changed since."""
    names = [name for name, value in namespace.items() if value is traced and name in history.bindings]
    defined = min((history.bindings[name][-1][0] for name in names), default=None)
    if defined is None:
        return {}
    read = _globals_behind([traced], namespace) - set(names)
    rebound = [name for name in read if name in history.bindings and history.bindings[name][-1][0] > defined]
    if not rebound:
        return {}
    callers = (name for name, value in namespace.items() if _calls(value, names, namespace))
    uses = {at for name in (*names, *callers) for at in history.uses.get(name, ()) if at > defined}
    frozen = _values_at(uses, rebound, history, names[0], "a compiled function")
    return {**{name: namespace[name] for name in sorted(read)}, **frozen} if frozen else {}


def globals_when_defined(cls: str, names: Iterable[str], history: History) -> dict[str, Any]:
    """Returns what a class's statement saw in those of these globals that have been assigned again."""
    defined = [at for at, node in history.bindings.get(cls, ()) if isinstance(node, ast.ClassDef)]
    return _values_at(
        defined[-1:], (name for name in names if name in history.bindings), history, cls, "a class"
    )


def _values_at(
    moments: Collection[int], names: Iterable[str], history: History, holder: str, what: str
) -> dict[str, Any]:
    """Returns the earlier values that differ from the present ones. Only a literal can be had again."""
    values = {}
    for name in sorted(names):
        positions, expressions = zip(*history.bindings[name], strict=True)
        seen = [expressions[max(bisect_left(positions, at) - 1, 0)] for at in moments]
        if all(_is_same(each, expressions[-1]) for each in seen):
            continue
        with suppress(ValueError):
            if all(_is_same(each, seen[0]) for each in seen):
                values[name] = ast.literal_eval(seen[0])
                continue
        raise Unsendable(
            f"{what} that has an earlier value of `{name}` built in, which is now lost",
            f"Run the cell that defines `{holder}` again.",
        )
    return values


def _globals_behind(values: Iterable[object], namespace: Mapping[str, Any]) -> set[str]:
    """Returns the globals that the values' functions read, themselves or through other functions."""
    found: set[str] = set()
    while values:
        held = walk(values, enters=_may_hold_code).values()
        functions = (each for each in held if type(each) is FunctionType and each.__globals__ is namespace)
        read = {name for each in functions for name in source.global_names(each.__code__).read}
        new = read & namespace.keys() - found
        found |= new
        values = [namespace[name] for name in new if callable(namespace[name])]
    return found


def _may_hold_code(value: object) -> bool:
    return callable(value) or type(value).__name__ in ("tuple", "cell", "dict")


def _calls(value: object, names: list[str], namespace: Mapping[str, Any]) -> bool:
    is_the_notebooks = type(value) in (FunctionType, type) and value.__module__ == "__main__"
    return is_the_notebooks and not _globals_behind([value], namespace).isdisjoint(names)


def _is_same(one: ast.AST, other: ast.AST) -> bool:
    """Whether two assignments are one, as when its cell ran twice."""
    return one is other or (
        not isinstance(other, ast.For | ast.While | ast.AugAssign) and ast.dump(one) == ast.dump(other)
    )
