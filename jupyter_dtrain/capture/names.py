"""Which globals a cell may read or assign. Quick, for it runs before every cell while a pull is pending."""

from __future__ import annotations

import ast
import re
from collections import deque
from collections.abc import Mapping
from itertools import islice
from types import FunctionType
from typing import Any

_MOST_OBJECTS = 3000
_MOST_PARTS = 200  # of one container
_ATOMS = (int, float, bool, str, bytes, type(None))


def names_read(tree: ast.Module, namespace: Mapping[str, Any]) -> set[str]:
    """The globals that running `tree` may read before it assigns them, also through the notebook's own code."""
    from .flow import Flow

    try:
        reads = Flow(tree).first_reads()
    except (SyntaxError, RecursionError):  # the compiler will have its say
        return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    names = {read.name for read in reads}
    if names & {"eval", "exec", "globals", "get_ipython"}:
        texts = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
        pattern = r"(?:\{|\$)(\w+)" if names.isdisjoint({"eval", "exec", "globals"}) else r"\w+"
        names.update(word for text in texts if isinstance(text, str) for word in re.findall(pattern, text))
    seen: dict[int, object] = {}
    for name, bound in (
        {name: frozenset[str]() for name in names} | {r.name: r.bound for r in reads}
    ).items():
        names |= _reached_from(namespace.get(name), namespace, bound, seen if not bound else {})
    return names


def names_assigned(tree: ast.Module) -> set[str]:
    """The globals that running `tree` may assign."""
    from .flow import Flow

    try:
        return Flow(tree).assigned
    except (SyntaxError, RecursionError):
        return set()


def _reached_from(
    root: object, namespace: Mapping[str, Any], bound: frozenset[str], seen: dict[int, object]
) -> set[str]:
    from ..runtime.graph.blame import parts_of
    from ..runtime.graph.source import global_names

    names: set[str] = set()
    pending, budget = deque([root]), _MOST_OBJECTS
    while pending and budget:
        value = pending.popleft()
        if type(value) in _ATOMS or id(value) in seen:
            continue
        seen[id(value)] = value
        budget -= 1
        if type(value) is FunctionType and value.__globals__ is namespace:
            found = set(global_names(value.__code__).read) - bound
            names |= found
            pending.extendleft(map(namespace.get, found))
        pending.appendleft(type(value))
        pending.extend(part for _, part in islice(parts_of(value), _MOST_PARTS))
    return names
