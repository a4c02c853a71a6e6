"""Predicts which tables of `runtime.changes.process_settings` a job's code may change."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..code.ast_helpers import dotted_callee, dotted_name


class _Sign(NamedTuple):
    table: str
    pattern: str  # of what the code calls or assigns
    is_visible: bool = True  # in the results of a later cell


_SIGNS = (
    _Sign("folder", r"chdir|%cd"),
    _Sign("environment", r"environ(\[\]|\.(update|setdefault|pop))|load_dotenv|%(set_)?env"),
    _Sign("numpy", r"(np|numpy)\.set_printoptions|seterr"),
    _Sign("torch", r"set_default_(dtype|tensor_type)|set_grad_enabled|torch\.set_printoptions"),
    _Sign("torch", r"use_deterministic_algorithms|set_detect_anomaly|cudnn\.\w+", is_visible=False),
    _Sign("pandas", r"(re)?set_option|(pd|pandas)\.options\..*"),
    _Sign("matplotlib", r"rcParams(\[\]|\.update)|rc|rcdefaults|style\.use|(sns|seaborn)\.set(_\w+)?"),
    _Sign("sklearn", r"set_config"),
    _Sign("warnings", r"filterwarnings|simplefilter", is_visible=False),
    _Sign("logging", r"basicConfig|(dict|file)Config|addHandler|setLevel"),
)


def tables_set(nodes: Iterable[ast.AST]) -> dict[str, bool]:
    """Returns each table that the code may change, with whether a later cell could tell."""
    names = set(_called_or_assigned(list(nodes)))
    found = [sign for sign in _SIGNS if any(re.search(rf"(^|\.)({sign.pattern})$", each) for each in names)]
    return {sign.table: any(each.is_visible for each in found if each.table == sign.table) for sign in found}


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
