"""Works out the string or path that an expression builds, as far as possible without running the code."""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Callable, Mapping

from .ast_helpers import simple_assignments

_FIELD = re.compile(r"\{[^{}]*\}|%[-#0-9.]*[sdif]")
_JOINS = ("join", "Path", "PurePath", "str", "fspath", "abspath", "realpath", "normpath", "expanduser")
_THIS_FILE = "<file>"
_MAX_LENGTH = 4096
_MAX_DEPTH = 20

Guess = Callable[[ast.AST], str | None]  # returns the text that a variable, attribute or item holds


def text_of(node: ast.AST, known: Mapping[str, str] | None = None, guess: Guess | None = None) -> str | None:
    """Returns an expression's text, with `*` for unknown parts. `__file__` paths start at its folder."""
    text = _text(node, guess or _by_name(known or {}), 0)
    return os.path.normpath(text) if text and text.startswith(_THIS_FILE) else text


def names_for_paths(tree: ast.AST) -> dict[str, str]:
    """Returns a module's constants that start from `__file__`, such as `ROOT = Path(__file__).parent`."""
    known: dict[str, str] = {}
    for name, value in simple_assignments(tree.body if isinstance(tree, ast.Module) else ()):
        if (text := _text(value, _by_name(known), 0)) and text.startswith(_THIS_FILE):
            known[name] = text
    return known


def folder_of(node: ast.expr, meaning: Callable[[str], ast.expr | None]) -> str | None:
    """Returns the folder that an expression builds. `meaning` gives the expression assigned to a variable."""
    followed: list[str] = []

    def guess(part: ast.AST) -> str | None:
        if not isinstance(part, ast.Name) or len(followed) > _MAX_DEPTH:
            return "*"
        followed.append(part.id)
        return _text(value, guess, 0) if (value := meaning(part.id)) else "*"

    text = text_of(node, guess=guess)
    return text or ("." if re.search(r"cwd\(\)", ast.unparse(node)) else None)


def with_wildcards(template: str) -> str:
    return _FIELD.sub("*", template)


def _by_name(known: Mapping[str, str]) -> Guess:
    return lambda node: known.get(getattr(node, "id", ""))


def _text(node: ast.AST, guess: Guess, depth: int) -> str | None:
    def joined(separator: str, *parts: ast.expr) -> str | None:
        texts = [_text(part, guess, depth + 1) for part in parts] if depth < _MAX_DEPTH else []
        while separator and texts and texts[0] is None:  # an unknown folder is most often the current one
            del texts[0]
        return separator.join(text or "*" for text in texts) if any(texts) else None

    match node:
        case ast.Constant(value=str(text)) if len(text) < _MAX_LENGTH:
            return with_wildcards(text)
        case ast.Name(id="__file__"):
            return _THIS_FILE
        case ast.Attribute(attr="pardir"):
            return ".."
        case ast.FormattedValue(ast.Name() | ast.Attribute() | ast.Subscript() as value):
            return guess(value)
        case ast.Call(ast.Attribute(attr="home"), []):
            return "~"
        case ast.Call(ast.Attribute(ast.Constant(str()) as template, "format")) | ast.BinOp(
            ast.Constant(str()) as template, ast.Mod()
        ):
            return joined("", template)
        case ast.JoinedStr(values=parts):
            return joined("", *parts)
        case ast.BinOp(left, ast.Add(), right):
            return joined("", left, right)
        case ast.BinOp(left, ast.Div(), right):
            return joined("/", left, right)
        case ast.Call(ast.Attribute(path, "resolve" | "absolute" | "expanduser" | "as_posix"), []):
            return joined("/", path)
        case ast.Call(ast.Attribute(path, "with_suffix"), [suffix]):
            return os.path.splitext(joined("", path) or "*")[0] + (joined("", suffix) or ".*")
        case ast.Call(ast.Attribute(path, "with_name"), [other]):
            return os.path.join(os.path.dirname(joined("", path) or ""), joined("", other) or "*")
        case ast.Attribute(path, "parent") | ast.Call(
            ast.Attribute(attr="dirname") | ast.Name("dirname"), [path]
        ):
            return joined("/", path, ast.Constant(".."))
        case ast.Subscript(ast.Attribute(path, "parents"), ast.Constant(int(levels))) if levels < _MAX_DEPTH:
            return joined("/", path, *[ast.Constant("..")] * (levels + 1))
        case ast.Call(ast.Attribute(ast.Call() | ast.Attribute() | ast.Name() as path, "joinpath"), parts):
            return joined("/", path, *parts)
        case ast.Call(ast.Attribute(attr=name) | ast.Name(id=name), parts) if name in _JOINS:
            return joined("/", *parts)
        case ast.Name() | ast.Attribute() | ast.Subscript():
            return guess(node)
    return None
