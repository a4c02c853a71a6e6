"""Sends a class that only its library can build, such as SQLAlchemy's, by running its statement again."""

from __future__ import annotations

import ast
import linecache
import re
from abc import ABCMeta
from collections.abc import Iterable, Mapping
from types import FunctionType
from typing import Any

from .. import rebasing, source
from ..reduction import RECEIVER, Receiver, Reduction, Unsendable, bound, fills_definition, then
from ..sender import Sender

_BASE = "__base_{}__"
_PLAIN = (bool, int, float, str, type(None), list, dict, set)


def is_built_by_library(sender: Sender, cls: type, attribute: str) -> bool:
    """Returns whether a library's metaclass, hook or decorator gave the notebook's class this attribute."""
    try:
        _, node = _statement_of(cls, sender.source_texts())
    except Unsendable:
        return False
    hooks = [base for base in cls.__mro__[1:-1] if "__init_subclass__" in vars(base)]
    has_builder = node.decorator_list or hooks or type(cls) not in (type, ABCMeta)
    is_assigned = any(f"{cls.__name__}.{attribute} =" in text for text in sender.source_texts())
    return bool(has_builder) and attribute not in _attributes_in(node) and not is_assigned


def reduce_by_statement(
    sender: Sender, cls: type, related: Iterable[object] = (), written: type | None = None
) -> Reduction:
    """Reduces a class to its statement, followed by the `related` objects.

    `written` is the class that the statement defined, if a decorator replaced it.
    """
    written = written or cls
    text, node = _statement_of(written, sender.source_texts())
    file, sent_text = sender.send_class(text, node)
    namespace = sender.namespace
    evaluated, annotated = _names_in(node, bool(sender.future_flags))
    # An annotation may name a class that comes later, which the library then resolves lazily.
    early = [name for name in annotated if not _is_the_notebooks_class(namespace.get(name))]
    read = {name: namespace[name] for name in (*evaluated, *early) if name in namespace}
    read.pop(cls.__name__, None)
    read.update(sender.globals_when_defined(cls, list(read)))
    read.update({_BASE.format(index): base for index, base in enumerate(_bases_of(written))})

    sender.note_class(cls)
    sender.fixed.add(id(cls))
    code = source.compile_quietly(ast.Module([node], []), file)
    sender.reads += [(name, cls.__name__) for name in (*source.global_names(code).read, *annotated)]
    methods = {getattr(each, "name", None) for each in node.body}
    attached = {
        name: value
        for name, value in vars(cls).items()
        if (name not in methods and _is_written_function(sender, value))
        or (type(value) in _PLAIN and not name.startswith("_"))
    }
    number = sender.by_statement.setdefault(cls, len(sender.by_statement))
    recipe = RECEIVER, sender.token(cls), (file, node.lineno, number), sent_text, sender.future_flags, read
    return then(_run_statement, (*recipe, cls.__name__), _attach, (attached, list(related)))


def _statement_of(cls: type, texts: Iterable[str]) -> tuple[str, ast.ClassDef]:
    """Returns the latest class statement that matches the class, with its cell's text."""
    for text in (text for text in texts if cls.__qualname__ in text):
        for node in reversed(_classes_in(source.parse(text))):
            if node.name == cls.__qualname__ and all(hasattr(cls, name) for name in _attributes_in(node)):
                return text, node
    raise Unsendable(
        f"a class ({cls.__name__}) that only its library can build, and whose statement can't be found",
        "Define it at the top level of a cell, or inside this cell.",
    )


def _classes_in(tree: ast.AST) -> list[ast.ClassDef]:
    return [node for node in source.nodes_in_scope(tree) if isinstance(node, ast.ClassDef)]


def _attributes_in(node: ast.ClassDef) -> list[str]:
    assigned = (target for each in node.body if isinstance(each, ast.Assign) for target in each.targets)
    names = [getattr(each, "id", None) or getattr(each, "name", "_") for each in (*assigned, *node.body)]
    return [name for name in names if not name.startswith("_") and name != "type_annotation_map"]


def _names_in(node: ast.ClassDef, is_lazy: bool) -> tuple[list[str], list[str]]:
    """Returns the globals that running the statement reads, and those that only its annotations name."""
    evaluated: list[str] = []
    annotated: list[str] = []
    pending: list[ast.AST] = [*node.decorator_list, *node.keywords, *node.body]
    for each in pending:
        if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Load):
            evaluated.append(each.id)
        deferred = source.body_of(each) if isinstance(each, source.FUNCTIONS) else []
        if isinstance(each, ast.AnnAssign):
            annotated += re.findall(r"[^\W\d]\w*", ast.unparse(each.annotation))
            deferred = [each.annotation] * is_lazy
        pending += [child for child in ast.iter_child_nodes(each) if child not in deferred]
    return evaluated, annotated


def _is_the_notebooks_class(value: object) -> bool:
    return isinstance(value, type) and value.__module__ == "__main__" and "__mapper__" in vars(value)


def _is_written_function(sender: Sender, value: Any) -> bool:
    is_the_notebooks = type(value) is FunctionType and value.__globals__ is sender.namespace
    return is_the_notebooks and sender.find_source(value.__code__) is not None


def _bases_of(cls: type) -> tuple[Any, ...]:
    return tuple(vars(cls).get("__orig_bases__", cls.__bases__))


def _run_statement(
    receiver: Receiver,
    token: int | None,
    key: tuple[str, int, int],
    text: str | None,
    flags: int,
    read: Mapping[str, Any],
    name: str,
) -> Any:
    if (own := receiver.own_definition(token, name)) is not None:
        return own
    if key not in receiver.redefined:  # in a cycle, pickle makes this call twice
        path = receiver.bundle / key[0]
        text = text or path.read_text(encoding="utf-8")
        linecache.cache[str(path)] = len(text), None, text.splitlines(keepends=True), str(path)
        node = next(each for each in _classes_in(ast.parse(text)) if each.lineno == key[1])
        node.bases = [ast.Name(base, ast.Load()) for base in read if base.startswith(_BASE[:-4])]
        statement = ast.fix_missing_locations(ast.Module([node], []))
        with bound(receiver.namespace, read, name):
            exec(rebasing.rebased(source.compile_quietly(statement, str(path), flags)), receiver.namespace)
            receiver.redefined[key] = receiver.namespace[name]
    if token is not None:
        receiver.definitions[token] = receiver.redefined[key]
    return receiver.redefined[key]


@fills_definition
def _attach(cls: type, state: tuple[dict[str, Any], object]) -> None:
    """Sets the attributes that may have been assigned since the statement ran."""
    for name, value in state[0].items():
        setattr(cls, name, value)
