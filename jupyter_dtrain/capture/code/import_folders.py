"""Finds the folders that code adds to its own `sys.path`."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterator
from pathlib import PurePath

from .paths import folder_of

_SYS_PATH = re.compile(r"((os\.)?_?sys\.)?path")
_FINDS_ROOT = re.compile(r"(py)?rootutils\.set(up)?_root|autoroot\w*")
# The guesses for a folder that is known only at run time.
_LIKELY_FOLDERS = [".", "src", "..", "../src", "../..", "../../src"]


def import_folders(
    nodes: list[ast.AST], references: set[str], value_of: Callable[[str], object]
) -> Iterator[str]:
    """Yields the added folders, relative to the code's file or working folder. `value_of` reads a global."""
    if any(map(_FINDS_ROOT.match, references)):
        yield from _LIKELY_FOLDERS
    if not any(name.startswith(("sys.path", "os.sys.path", "site.addsitedir")) for name in references):
        return
    assigned: dict[str, list[ast.expr]] = {}
    for node in nodes:
        match node:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                assigned.setdefault(name, []).append(value)
            case ast.For(ast.Name(name), ast.List(values) | ast.Tuple(values)):
                assigned.setdefault(name, []).extend(values)

    def meanings(name: str) -> list[ast.expr]:
        value = value_of(name)
        return assigned.get(name) or [ast.Constant(str(value))] * isinstance(value, str | PurePath)

    for added in (each for node in nodes for each in _added_by(node)):
        choices = meanings(added.id) or [added] if isinstance(added, ast.Name) else [added]
        for choice in choices:
            folder = folder_of(choice, lambda name: next(iter(meanings(name)), None))
            yield from [folder] if folder and "*" not in folder else _LIKELY_FOLDERS


def _added_by(node: ast.AST) -> Iterator[ast.expr]:
    match node:
        case ast.Call(ast.Attribute(path, "append" | "insert"), [*_, folder]) if _is_sys_path(path):
            yield folder
        case ast.Call(ast.Attribute(attr="addsitedir") | ast.Name("addsitedir"), [folder]):
            yield folder
        case (
            ast.Call(ast.Attribute(path, "extend"), [folders])
            | ast.AugAssign(path, _, folders)
            | ast.Assign([ast.Subscript(path) | path], folders)
        ) if _is_sys_path(path):
            yield from _items(folders)


def _items(folders: ast.expr) -> Iterator[ast.expr]:
    match folders:
        case ast.BinOp(left, ast.Add(), right):
            yield from (*_items(left), *_items(right))
        case ast.List(items) | ast.Tuple(items):
            yield from (each for each in items if not _is_sys_path(getattr(each, "value", None)))
        case _ if not _is_sys_path(folders):
            yield folders


def _is_sys_path(node: object) -> bool:
    return isinstance(node, ast.Attribute | ast.Name) and bool(_SYS_PATH.fullmatch(ast.unparse(node)))
