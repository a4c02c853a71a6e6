"""Finds the notebook variables that a cell may read, including in its magics' code and expansions."""

from __future__ import annotations

import ast
import contextlib
import copy
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...capture.code.ast_helpers import magics_in
from ...capture.code.mentions import SHELL_WORD, mentions_in
from ...capture.code.names import names_read
from ..parsing import arguments
from ..parsing.grammar import VERBS

_RUN_THEIR_TEXT = {"time", "timeit", "prun", "capture", "debug"}
_NAME_VARIABLES = {"store", "pinfo", "pinfo2"}
_SHELLS = {"bash", "sh", "script"}
_EXPANSION = re.compile(r"\{[^}]*\}|\$\w+")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_NAME = re.compile(r"(?<![\w.])[^\W\d]\w*")


def names_mentioned(tree: ast.Module, shell: Any) -> set[str]:
    """Returns the names of all the variables that the cell may read."""
    mentioned: set[str] = set()
    for name, line, _ in magics_in(tree):
        texts = _EXPANSION.findall(line)
        if name in _RUN_THEIR_TEXT | _NAME_VARIABLES:
            texts.append(line)
        mentioned.update(_NAME.findall(" ".join(texts)))
        with contextlib.suppress(ValueError):  # the magic reports the error
            mentioned |= _shipped_by_name(shlex.split(line)) if name == "dtrain" else set()
    mentioned.update(mentions_in(ast.Module(_without_magics(tree), [])).names_in_texts)  # `@name` in a query
    for inner in _inner_code(tree, shell):
        mentioned |= names_mentioned(inner, shell)
    extra = [ast.Expr(ast.Name(name, ast.Load())) for name in sorted(mentioned & shell.user_ns.keys())]
    whole = ast.fix_missing_locations(ast.Module([*extra, *_without_magics(tree)], []))
    return mentioned | names_read(whole, shell.user_ns)


def as_python(tree: ast.Module, shell: Any) -> ast.Module:
    """Returns the code that the cell may run now, including the code inside its magics."""
    inner = (statement for each in _inner_code(tree, shell) for statement in as_python(each, shell).body)
    return ast.fix_missing_locations(ast.Module([*_without_magics(tree), *inner], []))


def shell_words(tree: ast.Module) -> set[str]:
    """Returns the words of the cell's shell commands and magic lines, some of which may be files."""
    texts = (f"{name} {line} {body * (name in _SHELLS)}" for name, line, body in magics_in(tree))
    return {word for text in texts for word in SHELL_WORD.findall(_EXPANSION.sub("*", text))}


def magic_commands(tree: ast.Module) -> list[str]:
    """Returns the commands that the cell runs with %run, %%bash and similar magics."""
    return [
        body if name in _SHELLS else f"python {line}"
        for name, line, body in magics_in(tree)
        if name in (*_SHELLS, "run")
    ]


def _inner_code(tree: ast.Module, shell: Any) -> Iterator[ast.Module]:
    for name, line, body in magics_in(tree):
        with contextlib.suppress(SyntaxError, ValueError, RecursionError, OSError):  # the magic reports these
            if name in _RUN_THEIR_TEXT or name == "dtrain":
                yield ast.parse(shell.transform_cell(body or line * (name == "time")))
            elif name == "run" and "-i" in line.split():  # the script shares the notebook's variables
                script = next((word for word in shlex.split(line) if word.endswith(".py")), "")
                yield ast.parse(Path(script).expanduser().read_bytes())


def _without_magics(tree: ast.Module) -> list[ast.stmt]:
    python = copy.deepcopy(tree)
    for node in ast.walk(python):
        # `get_ipython` would count as reading every variable, although a magic does not.
        if isinstance(node, ast.Name) and node.id == "get_ipython":
            node.id = "print"
    if all(map(_only_defines, python.body)):  # the cell calls none of the functions that it defines
        for function in (node for node in ast.walk(python) if isinstance(node, _FUNCTIONS)):
            function.body = [ast.Pass()]
    return list(python.body)


def submits(tree: ast.Module) -> bool:
    return any(
        re.search(r"%dtrain\s+submit\b", f"%{name} {line}\n{body}") for name, line, body in magics_in(tree)
    )


def _shipped_by_name(words: list[str]) -> set[str]:
    """Returns the variables that a `%dtrain` line names: the function to run, and those of --capture."""
    verb = VERBS.get(words[0]) if words else None
    if not verb or not verb.takes_program:
        return set()
    given = arguments.parse(words[1:], verb.lookup, problems=[])
    return {*given.words, *re.findall(r"\w+", " ".join(given.flags.get("capture", [])))}


def _only_defines(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.ClassDef):
        return not statement.decorator_list and all(map(_only_defines, statement.body))
    if isinstance(statement, _FUNCTIONS):
        return not statement.decorator_list and not _calls(statement.args)
    return not _calls(statement)


def _calls(tree: ast.AST) -> bool:
    return any(isinstance(node, ast.Call) for node in ast.walk(tree))
