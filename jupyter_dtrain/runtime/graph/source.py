"""Finds the source of a live function, and compiles it again without running anything around it."""

from __future__ import annotations
import __future__

import ast
import copy
import dis
import linecache
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain
from types import CodeType
from typing import Any, NamedTuple, Union

FunctionNode = Union[ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda]
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
SCOPES = (*FUNCTIONS, ast.ClassDef)
LAZY_ANNOTATIONS = __future__.annotations.compiler_flag

_WRAPPER = "<wrapper>"


class SourceLocation(NamedTuple):
    text: str
    node: FunctionNode
    enclosing: tuple[Any, ...]  # classes and functions, outermost first

    @property
    def outermost(self) -> Any:
        return (*self.enclosing, self.node)[0]

    @property
    def qualified_name(self) -> str:
        outer = (_name(it) + ("." if isinstance(it, ast.ClassDef) else ".<locals>.") for it in self.enclosing)
        return "".join(outer) + _name(self.node)

    @property
    def start(self) -> tuple[int, int]:
        return self.node.lineno, self.node.col_offset

    def index_among(self, places: Iterable[SourceLocation]) -> int:
        return sum(other.start < self.start for other in places)


def find(code: CodeType, other_texts: Iterable[str] = ()) -> SourceLocation | None:
    """Returns the source that compiles to exactly this code. Names and line numbers alone can mislead."""
    for text in chain(["".join(linecache.getlines(code.co_filename))], other_texts):
        has_name = code.co_name.strip("<>") in unicodedata.normalize("NFKC", text)
        for place in places_in(text) if has_name else ():
            has_same_name = (_name(place.node), first_line(place.node)) == (code.co_name, code.co_firstlineno)
            if has_same_name and _compiles_to(place, code):
                return place
    return None


@lru_cache(maxsize=256)
def places_in(text: str) -> tuple[SourceLocation, ...]:
    """Returns every function in the text, in an order that is the same on every Python."""
    found: list[SourceLocation] = []
    pending: list[tuple[ast.AST, tuple[Any, ...]]] = [(parse(text), ())]
    while pending:
        node, enclosing = pending.pop()
        if isinstance(node, FUNCTIONS):
            found.append(SourceLocation(text, node, enclosing))
        inside = set(map(id, body_of(node) if isinstance(node, SCOPES) else ()))
        pending += [
            (child, (*enclosing, node) if id(child) in inside else enclosing)
            for child in ast.iter_child_nodes(node)
        ]
    return tuple(sorted(found, key=lambda place: place.start))


@lru_cache(maxsize=256)
def parse(text: str | bytes) -> ast.Module:
    """Returns the text's tree, or an empty one if it is not Python. It is cached, so don't change it."""
    try:
        tree: ast.Module = compile_quietly(text, "<cell>", ast.PyCF_ONLY_AST)
    except (SyntaxError, ValueError, RecursionError):
        return ast.Module([], [])
    return tree


def compile_quietly(source: Any, filename: str, flags: int = 0) -> Any:
    """Compiles without repeating the warnings that the user saw when the code first ran."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return compile(source, filename, "exec", flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)


def compile_alone(
    place: SourceLocation, filename: str, free: Sequence[str], flags: int, imported: Iterable[str] = ()
) -> CodeType:
    """Compiles one function inside a wrapper function, whose parameters supply its free variables."""
    node, name = _without_defaults(place.node), _name(place.node)
    module = ast.parse("def wrapper(): pass")
    wrapper: Any = module.body[0]
    wrapper.name, wrapper.args.args = _WRAPPER, [ast.arg(variable) for variable in free]
    wrapper.body = [ast.Expr(node)] if isinstance(node, ast.Lambda) else [node]
    if name not in free:
        wrapper.body.insert(0, ast.Global([name]))
    classes = [outer.name for outer in place.enclosing if isinstance(outer, ast.ClassDef)]
    if classes:  # for the mangling of private names
        module = ast.parse(f"class {classes[-1]}: pass")
        module.body[0].body = [wrapper]  # type: ignore[attr-defined]
    module.body += [ast.Import([ast.alias(variable)]) for variable in imported]

    code: CodeType = compile_quietly(ast.fix_missing_locations(module), filename, flags)
    for _ in range(3 if classes else 2):
        code = next(inner_code(code))
    return _requalified(code, getattr(code, "co_qualname", name), place.qualified_name)


def is_same_code(one: CodeType, other: CodeType) -> bool:
    """Returns whether two code objects are equal apart from their positions in the file."""
    return bool(_comparable(one, located=False) == _comparable(other, located=False))


def first_line(node: Any) -> int:
    return int(min([node.lineno, *(decorator.lineno for decorator in getattr(node, "decorator_list", ()))]))


def body_of(scope: FunctionNode | ast.ClassDef) -> list[ast.AST]:
    """Returns a function's or class's body, without the defaults and decorators that run outside it."""
    return [scope.body] if isinstance(scope, ast.Lambda) else [*scope.body]


def nodes_in_scope(scope: ast.AST) -> Iterator[ast.AST]:
    """Yields the nodes under this one in order, without those inside its functions and classes."""
    for node in ast.iter_child_nodes(scope):
        yield node
        if not isinstance(node, SCOPES):
            yield from nodes_in_scope(node)


def bound_name(alias: ast.alias) -> str:
    """Returns the variable that an import binds: `a` for `import a.b`."""
    return alias.asname or alias.name.partition(".")[0]


def inner_code(code: CodeType) -> Iterator[CodeType]:
    return (constant for constant in code.co_consts if isinstance(constant, CodeType))


def all_code(code: CodeType) -> list[CodeType]:
    """Returns this code and all the code inside it, at any depth."""
    return [code, *chain.from_iterable(map(all_code, inner_code(code)))]


class GlobalNames(NamedTuple):
    read: tuple[str, ...]
    written: tuple[str, ...]


@lru_cache(maxsize=4096)
def global_names(code: CodeType) -> GlobalNames:
    """Returns the globals that this code and the code inside it use. Reading bytecode resolves scopes."""
    read, written = [], []
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME", "DELETE_GLOBAL", "LOAD_FROM_DICT_OR_GLOBALS"):
            read.append(instruction.argval)
        if instruction.opname in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            written.append(instruction.argval)
    for inner in map(global_names, inner_code(code)):
        read += inner.read
        written += inner.written
    return GlobalNames(tuple(dict.fromkeys(read)), tuple(dict.fromkeys(written)))


def globals_of(function: Any) -> dict[str, Any]:
    """Returns the present values of the globals that a function reads."""
    scope = function.__globals__
    return {name: scope[name] for name in global_names(function.__code__).read if name in scope}


def _name(node: ast.AST) -> str:
    return getattr(node, "name", "<lambda>")


def _without_defaults(original: FunctionNode) -> FunctionNode:
    """Returns a copy without defaults, annotations and decorators, whose results travel as values."""
    node: Any = copy.copy(original)
    arguments = node.args = copy.deepcopy(node.args)
    arguments.defaults, arguments.kw_defaults = [], [None] * len(arguments.kwonlyargs)
    for argument in ast.walk(arguments):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    if not isinstance(node, ast.Lambda):
        node.returns, node.type_params = None, []
        node.decorator_list = [ast.copy_location(ast.Name("_", ast.Load()), it) for it in node.decorator_list]
    return node  # type: ignore[no-any-return]


def _requalified(code: CodeType, old: str, new: str) -> CodeType:
    def rename(value: Any) -> Any:
        if isinstance(value, CodeType):
            return _requalified(value, old, new)
        is_inner_name = isinstance(value, str) and value.startswith(old + ".<locals>.")
        return new + value[len(old) :] if is_inner_name else value

    changes: dict[str, Any] = {"co_consts": tuple(map(rename, code.co_consts))}
    if hasattr(code, "co_qualname"):
        changes["co_qualname"] = new if code.co_qualname == old else rename(code.co_qualname)
    return code.replace(**changes)


def _compiles_to(place: SourceLocation, code: CodeType) -> bool:
    # `math.f()` compiles differently in a unit that imports `math`. A unit is a statement or a cell.
    statements = parse(place.text).body
    own = [statement for statement in statements if statement.lineno <= place.node.lineno][-1:]
    wanted, flags = _comparable(code), code.co_flags & LAZY_ANNOTATIONS
    try:
        return any(
            _comparable(compile_alone(place, "", code.co_freevars, flags, _imported(unit))) == wanted
            for unit in ([], own, statements)
        )
    except SyntaxError:  # a function of the same name that needs other free variables
        return False


def _imported(statements: list[ast.stmt]) -> list[str]:
    nodes = nodes_in_scope(ast.Module(statements, []))
    return [bound_name(node) for node in nodes if isinstance(node, ast.alias) and node.name != "*"]


def _comparable(value: Any, located: bool = True) -> Any:
    if isinstance(value, CodeType):
        # Instructions that set up a frame have no columns, and their line is not the function's own.
        positions = value.co_positions() if located and hasattr(value, "co_positions") else ()
        spans = [span for span in positions if span[3]]
        names = value.co_names, value.co_varnames, value.co_freevars
        return value.co_code, names, spans, [_comparable(constant, located) for constant in value.co_consts]
    if isinstance(value, str):
        return value.rpartition("<locals>")[2]
    return value if isinstance(value, frozenset) else repr(value)
