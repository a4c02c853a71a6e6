"""Finds the statements that added to SQLAlchemy's models after their classes were defined."""

from __future__ import annotations

import ast
import sys
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from inspect import getattr_static
from typing import Any

from ...runtime.graph import source
from ...runtime.graph.introspection import kinds_of
from ..code.ast_helpers import dotted_name


def additions_to(
    models: Collection[type], texts: Iterable[str], namespace: Mapping[str, Any]
) -> list[tuple[str, ast.stmt]]:
    """Returns the statements that added a live column, relationship or listener. `texts` are latest first."""
    registry = getattr(sys.modules.get("sqlalchemy.event.registry"), "_key_to_collection", ())
    listeners = Counter(key[:2] for key in list(registry))
    found: list[tuple[str, ast.stmt]] = []
    settled, defined = set(), set()
    for text, node in _statements(texts):
        if isinstance(node, ast.ClassDef):
            defined.add(node.name)  # earlier statements applied to an older class of this name
        elif isinstance(node, ast.Assign):
            name = dotted_name(node.targets[0]) or ""
            root = name.partition(".")[0]
            is_mapped = "sqlalchemy.InstrumentedAttribute" in kinds_of(type(_find(name, namespace)))
            is_models = name.count(".") == 1 and any(namespace.get(root) is each for each in models)
            if is_mapped and is_models and root not in defined and name not in settled:
                settled.add(name)
                found.append((text, node))
        for name, event in _listened_to(node):
            root, target = name.partition(".")[0], _find(name, namespace)
            is_global = isinstance(target, type) and target.__module__.startswith("sqlalchemy.")
            is_models = root not in defined and any(namespace.get(root) is each for each in models)
            if (is_global or is_models) and listeners[id(target), event] > 0:
                listeners[id(target), event] -= 1
                found.append((text, node))
    return list(dict.fromkeys(reversed(found)))


def _statements(texts: Iterable[str]) -> Iterator[tuple[str, ast.stmt]]:
    return ((text, node) for text in texts for node in reversed(source.parse(text).body))


def _listened_to(node: ast.stmt) -> Iterator[tuple[str, str]]:
    for call in [node.value] if isinstance(node, ast.Expr) else getattr(node, "decorator_list", ()):
        match call:
            case ast.Call(function, [target, ast.Constant(str(event)), *_]):
                if (dotted_name(function) or "").rpartition(".")[2] in ("listen", "listens_for"):
                    yield dotted_name(target) or "", event


def _find(dotted: str, namespace: Mapping[str, Any]) -> Any:
    root, *path = dotted.split(".")
    found = namespace.get(root)
    for name in path:
        found = getattr_static(found, name, None)
    return found
