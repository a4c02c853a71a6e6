"""Finds what code mentions: imports, library names, paths, and words that may be variables' names."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from ...runtime.rank.ipython_stub import EXPANSION
from .ast_helpers import dotted_callee, dotted_name, imports_in
from .import_folders import import_folders
from .paths import names_for_paths, text_of, with_wildcards

WORD = re.compile(r"[^\W\d]\w*")
SHELL_WORD = re.compile(r"[^\s'\"=;|<>]+")
HERE = "."
_MAY_BE_TEXT = (ast.Constant, ast.JoinedStr, ast.BinOp, ast.Call)
_MEANS_HERE = re.compile(r"'\./?'|os\.getcwd\(\)|(pathlib\.)?Path(\.cwd\(\)|\(('\./?')?\))")
_RUNS_COMMAND = re.compile(
    r"(.*\.)?(system|getoutput|check_call|check_output|Popen)|(subprocess|sp)\.(run|call)"
)
_SIMPLE_COMMANDS = re.compile(
    r"ls|cat|echo|head|tail|wc|du|df|pwd|free|date|hostname|nproc|sleep|which|grep|cp|mv|rm|mkdir|touch"
    r"|pip|nvidia-smi|nvcc|lscpu|uname|env"
)


@dataclass
class Mentions:
    imports: list[str] = field(default_factory=list)  # absolute; `from a import b` gives `a.b`
    import_folders: list[str] = field(default_factory=list)  # folders that the code adds to sys.path
    references: set[str] = field(default_factory=set)
    attributes: set[str] = field(default_factory=set)
    paths: dict[str, int] = field(default_factory=dict)  # path to line number; `*` is an unknown part
    texts: list[str] = field(default_factory=list)
    names_in_texts: dict[str, int] = field(default_factory=dict)  # `@name` in a query, `{name}` in a `!` line
    listed: dict[str | None, int] = field(default_factory=dict)  # `_folder_name` of listed folders, to line
    commands: dict[str, int] = field(default_factory=dict)  # shell command to line number
    looks_up_names: bool = False


def mentions_in(
    tree: ast.AST,
    resolve: Callable[[str], list[str]] = lambda name: [],
    package: str = "",
    value_of: Callable[[str], object] = lambda name: None,
) -> Mentions:
    """Returns what code in `package` mentions. `resolve` and `value_of` look up the kernel's globals."""
    nodes = list(ast.walk(tree))
    imports = list(imports_in(nodes, package))
    found = Mentions(imports=[module for _, _, module in imports])
    found.references.update(_references(nodes, imports, resolve))
    found.import_folders += import_folders(nodes, found.references, value_of)
    labels = {id(label) for node in nodes for label in _labels(node)}
    known = names_for_paths(tree)
    for node in nodes:
        match node:
            case ast.Attribute(attr=name):
                found.attributes.add(name)
            case ast.Call():
                _read_call(node, found, package)
            case ast.Subscript(ast.Attribute(attr="modules"), ast.Name(id="__name__")):
                found.looks_up_names = True
        if isinstance(node, _MAY_BE_TEXT) and (text := text_of(node, known)):
            found.texts.append(text)
            if id(node) not in labels:
                found.paths.setdefault(text, node.lineno)
    sees_modules = any(name.startswith("sys.modules") for name in found.references)
    found.looks_up_names |= "__main__" in found.imports or (sees_modules and "__main__" in found.texts)
    return found


def commands_in(call: ast.Call) -> list[str]:
    """Returns the command that a call or a `!` line runs, if any, with `*` for each unknown part."""
    if not (call.args and _RUNS_COMMAND.fullmatch(dotted_callee(call))):
        return []
    return [" ".join(text_of(word) or "*" for word in getattr(call.args[0], "elts", call.args[:1]))]


def may_use_any_file(command: str) -> bool:
    programs = re.findall(r"(?:^|[;|\n]|&&)\s*([^\s;|&#]+)", command)
    return not all(map(_SIMPLE_COMMANDS.fullmatch, programs))


def _references(
    nodes: list[ast.AST], imports: list[tuple[str, str, str]], resolve: Callable[[str], list[str]]
) -> Iterator[str]:
    aliases = {name: [target] for name, target, _ in imports}
    starred = [target.removesuffix("*") for name, target, _ in imports if name == "*"]
    inner = {id(node.value) for node in nodes if isinstance(node, ast.Attribute)}
    for dotted in {dotted_name(node) for node in nodes if id(node) not in inner}:
        if dotted:
            root, dot, rest = dotted.partition(".")
            meanings = aliases.get(root) or resolve(root) or [module + root for module in starred]
            yield from (meaning + dot + rest for meaning in meanings)


def _labels(node: ast.AST) -> list[ast.expr]:
    """Returns the node's strings that are keys, prose or fragments, and so are not taken for paths."""
    match node:
        case ast.Subscript(slice=text) | ast.Expr(value=ast.Constant() as text):
            return [text]
        case ast.Dict(keys=keys):
            return [key for key in keys if key and not re.search(r"[./]", text_of(key) or "")]
        case ast.Compare(left, [ast.Eq() | ast.NotEq()], [right]):
            return [left, right]
        case ast.Call(ast.Name(id="print"), texts) | ast.JoinedStr(values=texts):
            return texts
    return []


def _folder_name(folder: ast.expr) -> str | None:
    """Returns `HERE` for the working folder, or the variable that names the folder."""
    return HERE if _MEANS_HERE.fullmatch(ast.unparse(folder)) else dotted_name(folder)


def _read_call(call: ast.Call, found: Mentions, package: str) -> None:
    texts = [each.value for each in call.args if isinstance(each, ast.Constant) and type(each.value) is str]
    for command in commands_in(call):
        found.commands[command] = call.lineno
        found.paths |= dict.fromkeys(SHELL_WORD.findall(command), call.lineno)
    for keyword in call.keywords:
        if keyword.arg == "config_name" and (name := text_of(keyword.value)):  # Hydra adds the suffix
            found.paths[f"{name}.yaml"] = call.lineno
    match call:
        case ast.Call(ast.Name(id="globals" | "eval" | "exec")) | ast.Call(
            ast.Name(id="vars" | "locals" | "dir"), []
        ):
            found.looks_up_names = True
        case ast.Call(ast.Name(id="__import__" | "import_module") | ast.Attribute(attr="import_module")):
            found.imports += [text for text in texts[:1] if not text.startswith(".")]
            found.references.add("importlib.import_module")
            name = (text_of(call.args[0]) or "*") if call.args else ""
            anchor = next(filter(None, map(text_of, call.args[1:2])), package)
            if anchor and name.startswith((".", "*")):  # the import may be any matching module of `anchor`
                found.paths[f"{anchor}.{name.partition('.')[2] or '*'}"] = call.lineno
        case ast.Call(ast.Attribute(ast.Name("os"), "listdir" | "scandir" | "walk"), folders):
            found.listed[_folder_name(folders[0]) if folders else HERE] = call.lineno
        case ast.Call(ast.Attribute(folder, "iterdir" | "rglob")):
            found.listed[_folder_name(folder)] = call.lineno
        case ast.Call(ast.Attribute(folder, "glob"), [ast.Constant("*" | "*.*" | "**" | "**/*")]):
            found.listed[HERE if dotted_name(folder) == "glob" else _folder_name(folder)] = call.lineno
        case ast.Call(ast.Attribute(attr="make_archive"), [_, _, *folders], keywords):
            folders += [each.value for each in keywords if each.arg == "root_dir"]
            found.listed[_folder_name(folders[0]) if folders else HERE] = call.lineno
        case ast.Call(ast.Attribute(ast.Name("pd" | "pandas"), "eval")):
            found.looks_up_names = True
        case ast.Call(ast.Attribute(attr="query" | "eval")):
            found.names_in_texts |= dict.fromkeys(re.findall(r"@(\w+)", " ".join(texts)), call.lineno)
        case ast.Call(ast.Attribute(attr="system" | "getoutput" | "run_line_magic")) if texts:
            line = texts[-1]
            code = line if texts[0] == "time" else " ".join(map("".join, EXPANSION.findall(line)))
            found.names_in_texts |= dict.fromkeys(WORD.findall(code), call.lineno)
            found.paths |= dict.fromkeys(with_wildcards(line).replace('"', " ").split(), call.lineno)
