"""Predicts which tables of `runtime.changes.process_settings` a job's code may change."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..code.ast_helpers import dotted_callee, dotted_name


class _Pattern(NamedTuple):
    table: str
    pattern: str  # matches what the code calls or assigns
    is_visible: bool = True  # whether the setting can change the results of a later cell


_PATTERNS = (
    _Pattern("folder", r"chdir|%cd"),
    _Pattern("environment", r"environ(\[\]|\.(update|setdefault|pop))|load_dotenv|%(set_)?env"),
    _Pattern("numpy", r"(np|numpy)\.set_printoptions|seterr"),
    _Pattern("torch", r"set_default_(dtype|tensor_type)|set_grad_enabled|torch\.set_printoptions"),
    _Pattern("torch", r"use_deterministic_algorithms|set_detect_anomaly|cudnn\.\w+", is_visible=False),
    _Pattern("pandas", r"(re)?set_option|(pd|pandas)\.options\..*"),
    _Pattern("matplotlib", r"rcParams(\[\]|\.update)|rc|rcdefaults|style\.use|(sns|seaborn)\.set(_\w+)?"),
    _Pattern("sklearn", r"set_config"),
    _Pattern("warnings", r"filterwarnings|simplefilter", is_visible=False),
    _Pattern("logging", r"basicConfig|(dict|file)Config|addHandler|setLevel"),
)


def tables_set(nodes: Iterable[ast.AST]) -> dict[str, bool]:
    """Returns each table that the code may change, with whether the change can affect a later cell."""
    names = set(_called_or_assigned(list(nodes)))
    found = [
        rule for rule in _PATTERNS if any(re.search(rf"(^|\.)({rule.pattern})$", each) for each in names)
    ]
    return {rule.table: any(each.is_visible for each in found if each.table == rule.table) for rule in found}


def _called_or_assigned(nodes: list[ast.AST]) -> Iterator[str]:
    temporary = {id(node.context_expr) for node in nodes if isinstance(node, ast.withitem)}
    for node in nodes:
        match node:
            case ast.Call(ast.Attribute(attr="run_line_magic"), [ast.Constant(str(magic)), *_]):
                yield f"%{magic}"
            case ast.Call() if id(node) not in temporary:
                yield dotted_callee(node)
            case ast.Subscript(value, ctx=ast.Store() | ast.Del()):
                yield f"{dotted_name(value)}[]"
            case ast.Attribute(ctx=ast.Store()):
                yield dotted_name(node) or ""
