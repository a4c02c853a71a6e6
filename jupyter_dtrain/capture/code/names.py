"""Finds the globals that a cell may read or assign. Used before each cell while a pull is pending."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any

from ...runtime.graph.source import global_names
from ...runtime.graph.value_paths import reachable
from .ast_helpers import string_constants
from .expressions import variables_in
from .flow import Flow

_LOOK_UP_NAMES = ("eval", "exec", "globals", "locals", "vars")
_MAX_OBJECTS = 1000  # the most objects that are searched in one variable


def names_read(tree: ast.Module, namespace: Mapping[str, Any]) -> set[str]:
    """Returns the globals that `tree` may read before assigning them, also through the notebook's code."""
    try:
        reads = Flow(tree).first_reads()
    except (SyntaxError, RecursionError):  # running the cell will report the error
        return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    names = {read.name for read in reads}
    if names & {*_LOOK_UP_NAMES, "get_ipython"}:
        texts = string_constants(tree)
        pattern = r"(?:\{|\$)(\w+)" if names.isdisjoint(_LOOK_UP_NAMES) else r"\w+"
        names.update(word for text in texts for word in re.findall(pattern, text))
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(ast.Name("__main__"), name):
                names.add(name)
    names |= _named_in_strings(tree, names, namespace)
    bound = {read.name: read.bound for read in reads}
    in_order = sorted(names, key=lambda name: -len(bound.get(name, ())))
    pending = [(name, bound.get(name, frozenset())) for name in in_order]
    while pending:
        name, assigned = pending.pop()
        found = _read_by(namespace.get(name), namespace) - assigned - names
        names |= found
        pending += [(other, assigned) for other in found]
    return names


def names_assigned(tree: ast.Module) -> set[str]:
    """Returns the globals that running `tree` may assign."""
    try:
        return Flow(tree).assigned
    except (SyntaxError, RecursionError):
        return set()


def _named_in_strings(tree: ast.Module, names: set[str], namespace: Mapping[str, Any]) -> set[str]:
    """Returns the names in the formulas and queries that the cell has, or that its variables hold."""
    nodes, values = list(ast.walk(tree)), [namespace.get(name) for name in names]
    texts = [*(each for each in values if type(each) is str), *string_constants(tree)]
    modules = [each.__name__ if type(each) is ModuleType else _module_of(each) for each in values]
    modules += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [node.name for node in nodes if isinstance(node, ast.alias)]
    methods = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    return set(variables_in(texts, {name.partition(".")[0] for name in modules}, methods, namespace))


def _module_of(value: Any) -> str:
    definition = value if issubclass(type(value), type | FunctionType | MethodType) else type(value)
    return str(definition.__module__)


def _read_by(value: object, namespace: Mapping[str, Any]) -> set[str]:
    functions = (part for part in reachable(value, _MAX_OBJECTS) if type(part) is FunctionType)
    own = (each for each in functions if each.__globals__ is namespace)
    return {name for each in own for name in global_names(each.__code__).read}
