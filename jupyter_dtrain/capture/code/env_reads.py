"""Finds the environment variables that code reads or sets by name."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache

from ...runtime.graph.source import parse
from .ast_helpers import dotted_callee, dotted_name
from .mentions import commands_in, may_use_any_file
from .paths import text_of

# Matches a shell's `$NAME` and `${NAME}`, and OmegaConf's `${oc.env:NAME}`.
_EXPANSION = re.compile(r"\$\{?(?:(?:oc\.)?env:\s*)?(\w+)")
_MAGIC_ASSIGNMENT = re.compile(r"\s*(\w+)[= ]\s*\S")
_RUNS_PYTHON = re.compile(r"\s*(python[\d.]*|torchrun|accelerate|\*)\s[^;|&\n]*")
_ASKS_FOR_A_SECRET = re.compile(r"(.*\.)?(getpass|userdata\.get|get_secret|secrets\.get|get_password)")
_READS, _SETS = ("get", "pop", "setdefault", "__getitem__"), ("update", "clear", "__setitem__")


@dataclass
class Reads:
    """Collects signs of which environment variables a job's code reads."""

    names: set[str] = field(default_factory=set)
    patterns: set[str] = field(default_factory=set)  # computed names; `*` stands for an unknown part
    words: set[str] = field(default_factory=set)  # strings, which a helper or a library may take as names
    fields: set[str] = field(default_factory=set)  # classes' fields, which pydantic-settings takes as names
    own: set[str] = field(default_factory=set)  # variables that the code sets itself

    def add_text(self, text: str) -> None:
        """Records the variables that a string, a shell script or a configuration file may name."""
        if "$" in text:
            self.names.update(_EXPANSION.findall(text))
        elif len(text) < 200:
            self.words.add(text)

    def add_command(self, command: str) -> None:
        self.add_text(command)
        if _may_read_any(command):
            self.patterns.add("*")

    def add_code(self, tree: ast.AST) -> None:
        nodes = list(ast.walk(tree))
        from_os = (node for node in nodes if isinstance(node, ast.ImportFrom) and node.module == "os")
        aliases = {alias.asname: alias.name for node in from_os for alias in node.names}

        def is_named(node: ast.AST, name: str) -> bool:
            last = getattr(node, "attr", None) or getattr(node, "id", "")
            return aliases.get(last, last) in (name, f"{name}b")

        self.own |= _set_among(nodes).keys()
        understood: set[ast.AST] = set()
        for node in nodes:  # parents come first, so they can mark their children as understood
            match node:
                case ast.Subscript(table, key, context) if is_named(table, "environ"):
                    understood |= {table, key}
                    if isinstance(context, ast.Load):
                        self._add_key(key)
                case ast.Call(ast.Attribute(table, method), keys) if (
                    is_named(table, "environ") and method in _READS + _SETS
                ):
                    understood.add(table)
                    if keys and method in _READS:
                        self._add_key(keys[0])
                case ast.Compare(key, [ast.In() | ast.NotIn()], [table]) if is_named(table, "environ"):
                    understood.add(table)
                    self._add_key(key)
                case ast.Call(function, [key, *_]) if is_named(function, "getenv"):
                    understood.add(function)
                    self._add_key(key)
                case ast.Call(
                    ast.Attribute(attr="run_line_magic"), [ast.Constant("env"), ast.Constant(line)]
                ):
                    self.patterns.add(str(line).strip() or "*")
                case ast.Call() if any(map(_may_read_any, commands_in(node))):
                    self.patterns.add("*")
                case ast.AnnAssign(ast.Name(name)):
                    self.fields.add(name)
                case ast.Constant(str(word)) if node not in understood:
                    self.add_text(word)
                case ast.Name() | ast.Attribute() if node not in understood:
                    if is_named(node, "environ") or is_named(node, "getenv"):
                        self.patterns.add("*")

    def _add_key(self, key: ast.expr) -> None:
        if isinstance(key, ast.Constant) and isinstance(key.value, str):
            self.names.add(key.value)
        else:
            self.patterns.add(text_of(key) or "*")


@lru_cache(maxsize=4096)
def variables_set_in(text: str) -> dict[str, bool]:
    """Returns the variables that code sets by name, each with whether a prompt or secret store gives it."""
    return _set_among(list(ast.walk(parse(text)))) if "env" in text else {}


def _set_among(nodes: list[ast.AST]) -> dict[str, bool]:
    found: dict[str, bool] = {}
    is_computed = False
    for key, value in (pair for node in nodes for pair in _assignments(node)):
        if isinstance(key, ast.Constant) and isinstance(key.value, str):
            found[key.value] = asks_for_a_secret(value)
        else:
            is_computed = True
    # A computed key, as in `update({…})` or a loop, may come from any dictionary literal in the same code.
    items = (item for node in nodes for item in _items(node)) if is_computed else ()
    return {name: asks_for_a_secret(value) for name, value in items} | found


def asks_for_a_secret(expression: ast.AST) -> bool:
    """Returns whether the expression takes its value from a password prompt or a secret store."""
    match expression:
        case ast.BoolOp(values=choices):
            return any(map(asks_for_a_secret, choices))
        case ast.Call(ast.Attribute(text, "strip")):
            return asks_for_a_secret(text)
    return isinstance(expression, ast.Call) and bool(_ASKS_FOR_A_SECRET.fullmatch(dotted_callee(expression)))


def _assignments(node: ast.AST) -> Iterator[tuple[ast.AST, ast.AST]]:
    """Yields the key and the value of each assignment to the environment."""
    match node:
        case ast.Assign() | ast.AugAssign():
            for target in getattr(node, "targets", None) or [node.target]:  # type: ignore[union-attr]
                for part in getattr(target, "elts", [target]):
                    if isinstance(part, ast.Subscript) and _is_environment(part.value):
                        yield part.slice, node.value
                    elif _is_environment(part):
                        yield part, node.value
        case ast.Call(ast.Attribute(table, "setdefault"), [key, value]) if _is_environment(table):
            yield key, value
        case ast.Call(ast.Attribute(table, "update"), tables, keywords) if _is_environment(table):
            yield from ((ast.Constant(each.arg), each.value) for each in keywords if each.arg)
            yield from ((each, each) for each in tables)
        case ast.Call(ast.Attribute(attr="run_line_magic"), [ast.Constant("env" | "set_env"), line]):
            if match := _MAGIC_ASSIGNMENT.match(str(getattr(line, "value", ""))):
                yield ast.Constant(match[1]), line


def _items(node: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    match node:
        case ast.Dict(keys, values):
            for key, value in zip(keys, values, strict=True):
                if isinstance(key, ast.Constant) and isinstance(key.value, str):
                    yield key.value, value
        case ast.Call(ast.Name("dict"), _, keywords):
            yield from ((each.arg, each.value) for each in keywords if each.arg)


def _is_environment(node: ast.AST) -> bool:
    return (dotted_name(node) or "").rpartition(".")[2] == "environ"


def _may_read_any(command: str) -> bool:
    """Returns whether a command may read any variable. Only a Python script's code can be searched."""
    if _RUNS_PYTHON.fullmatch(command) and (".py" in command or " -m " in command):
        return False
    return may_use_any_file(command) or bool(re.search(r"\benv\b", command))
