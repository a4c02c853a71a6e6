"""What the code that travels mentions: imports, library names, paths, and words that may be looked up as names."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from ..runtime.shell import EXPANSION

WORD = re.compile(r"[^\W\d]\w*")
_LOOKS_UP_NAMES = {"globals", "eval", "exec"}
_LOOKS_UP_WITHOUT_ARGUMENTS = {"vars", "locals", "dir"}
_JOINS_PATHS = {"join", "joinpath", "Path", "PurePath"}
_FIELD = re.compile(r"\{[^{}]*\}|%[-#0-9.]*[sdif]")
_LONGEST_TEXT = 4096


@dataclass
class Mentions:
    imports: list[str] = field(default_factory=list)  # absolute; `from a import b` gives `a.b`
    references: set[str] = field(default_factory=set)
    attributes: set[str] = field(default_factory=set)
    paths: dict[str, int] = field(default_factory=dict)  # with the line; `*` stands for an unknown part
    texts: list[str] = field(default_factory=list)
    names_in_texts: dict[str, int] = field(default_factory=dict)  # `@name` in a query, `{name}` in a `!` line
    looks_up_names: bool = False


def dotted_name(node: ast.AST) -> str | None:
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    return ".".join([node.id, *reversed(parts)]) if isinstance(node, ast.Name) else None


def mentions_in(
    tree: ast.AST, resolve: Callable[[str], list[str]] = lambda name: [], package: str = ""
) -> Mentions:
    """`resolve` gives the library names that a global may stand for. `package` anchors relative imports."""
    found, aliases = Mentions(), {}
    nodes = list(ast.walk(tree))
    for name, target, module in _imports(nodes, package):
        aliases[name] = target
        found.imports.append(module)
    starred = [module.removesuffix(".*") for module in found.imports if module.endswith(".*")]
    inner = {id(node.value) for node in nodes if isinstance(node, ast.Attribute)}
    not_paths = set(map(id, _labels(nodes)))
    for node in nodes:
        if id(node) not in inner and (dotted := dotted_name(node)):
            root, dot, rest = dotted.partition(".")
            meanings = (
                [aliases[root]]
                if root in aliases
                else resolve(root) or [f"{each}.{root}" for each in starred]
            )
            found.references.update(f"{meaning}{dot}{rest}" for meaning in meanings)
        if isinstance(node, ast.Attribute):
            found.attributes.add(node.attr)
        if isinstance(node, ast.Call):
            _read_call(node, found)
        if isinstance(node, ast.Constant | ast.JoinedStr | ast.BinOp | ast.Call) and (text := _as_text(node)):
            found.texts.append(text)
            if id(node) not in not_paths:
                found.paths.setdefault(text, node.lineno)
    found.looks_up_names |= any(text.startswith("__main__") for text in [*found.paths, *found.imports])
    found.looks_up_names |= "sys.modules" in found.references and any(
        dotted_name(n) == "__name__" for n in nodes
    )
    return found


def _imports(nodes: list[ast.AST], package: str) -> Iterator[tuple[str, str, str]]:
    """The name that each import binds, what the name stands for, and what is imported."""
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                top = alias.name.partition(".")[0]
                yield alias.asname or top, alias.name if alias.asname else top, alias.name
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            base = package.rsplit(".", node.level - 1)[0] if node.level else None
            for alias in node.names:
                full = ".".join(filter(None, (base, node.module, alias.name)))
                yield alias.asname or alias.name, full, full


def _labels(nodes: list[ast.AST]) -> Iterator[ast.AST | None]:
    """Strings that are keys, documentation or fragments, however much they look like the name of a folder."""
    for node in nodes:
        if isinstance(node, ast.Subscript):
            yield node.slice
        elif isinstance(node, ast.Dict):
            yield from (key for key in node.keys if not re.search(r"[./]", str(getattr(key, "value", ""))))
        elif isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Eq | ast.NotEq):
            yield from (node.left, *node.comparators)
        elif isinstance(node, ast.Call) and dotted_name(node.func) == "print":
            yield from node.args
        elif isinstance(node, ast.Expr):
            yield node.value if isinstance(node.value, ast.Constant) else None
        elif isinstance(node, ast.JoinedStr):
            yield from node.values


def _read_call(call: ast.Call, found: Mentions) -> None:
    function, method = dotted_name(call.func), getattr(call.func, "attr", None)
    if function in _LOOKS_UP_NAMES or (function in _LOOKS_UP_WITHOUT_ARGUMENTS and not call.args):
        found.looks_up_names = True
    texts = [text for argument in call.args if (text := _as_text(argument, raw=True))]
    if function == "__import__" or (method or function) == "import_module":
        found.imports += [text for text in texts[:1] if "*" not in text and not text.startswith(".")]
        found.references.add("importlib.import_module")
    elif method in ("query", "eval"):
        found.names_in_texts.update(
            {name: call.lineno for text in texts for name in re.findall(r"@(\w+)", text)}
        )
    elif method in ("system", "getoutput", "run_line_magic"):
        for text in texts:
            fields = [text] if texts[0] == "time" else ["".join(groups) for groups in EXPANSION.findall(text)]
            found.names_in_texts.update(dict.fromkeys(WORD.findall(" ".join(fields)), call.lineno))
            found.paths.update(dict.fromkeys(_FIELD.sub("*", text).replace('"', " ").split(), call.lineno))


def _as_text(node: ast.AST, raw: bool = False, depth: int = 0) -> str | None:
    """The string or path that an expression builds, as far as it can be seen."""

    def joined(parts: list[ast.expr], separator: str) -> str | None:
        texts = [_as_text(part, raw, depth + 1) for part in parts] if depth < 20 else []
        while separator and texts and texts[0] is None:  # an unknown folder is most often the current one
            del texts[0]
        return separator.join(text or "*" for text in texts) if any(texts) else None

    match node:
        case ast.Constant(value=str(text)) if len(text) < _LONGEST_TEXT:
            return text if raw else _FIELD.sub("*", text)
        case ast.JoinedStr(values=parts):
            return joined(parts, "")
        case ast.BinOp(left=left, op=ast.Add() | ast.Div() as operator, right=right):
            return joined([left, right], "/" if isinstance(operator, ast.Div) else "")
        case ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name), args=parts) if name in _JOINS_PATHS:
            return joined(parts, "/")
        case ast.Attribute(attr="parent"):
            return ".."
    return None
