"""Indexes the cells that have run. The index only says where to look; values are always read live."""

from __future__ import annotations

import ast
import glob
import re
import weakref
from bisect import insort
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from importlib.util import decode_source
from inspect import getattr_static
from operator import itemgetter
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from ...runtime.graph.introspection import module_vars
from ...runtime.graph.source import SCOPES, bound_name, parse
from .ast_helpers import arguments_of, dotted_name, stored_names, unpacked

_SETS_UP_LOGGER = re.compile(
    r"""\b(?:getLogger|basicConfig|dictConfig|logging\.disable)\((?:['"]([\w.-]+))?"""
)
_REGISTERS = re.compile(r"\w*register\w*|add_\w+|store")
_ADDS_TO_REGISTRY = ("register", "store")  # as methods of a library's object, such as Hydra's ConfigStore
_CHANGES_TABLE = re.compile("append|extend|insert|add|update|setdefault|remove|discard|pop|clear")
_MAX_WORD_LENGTH = 200
_MAX_LOOP_ITEMS = 200
ANY_ATTRIBUTE = "*"  # in `stores`, for an attribute name that the code computes
_RUNS_PYTHON = ("time", "timeit", "capture", "prun")

_histories: weakref.WeakKeyDictionary[Any, History] = weakref.WeakKeyDictionary()


class Statement(NamedTuple):
    node: Any
    cell: int
    at_top: bool = True  # False inside a function, which may never have run


class History:
    """Holds what the cells have imported, assigned and called. Each cell is read once."""

    def __init__(self, shell: Any = None) -> None:
        self._shell = None if shell is None else weakref.proxy(shell)
        self._cells_read = 0
        self.texts: dict[str, int] = {}  # each cell's text, or code inside a magic, with its latest number
        self.submodules: set[str] = set()  # from `import a.b`, which binds only `a`
        self.origins: dict[str, tuple[str, str]] = {}  # the module and attribute of each imported name
        self.assignments: dict[str, Statement] = {}  # the expression that each name was last given
        # Assignments into objects: `a.b.c = …` is at ["a"]["a.b.c"], and `a.b[key] = …` is at
        # ["a"]["a.b[]"], with the keys that were written, or `...` for a computed one.
        self.stores: dict[str, dict[str, tuple[Any, ...]]] = {}
        self.calls: dict[str, dict[str, Statement]] = {}  # calls whose value was unused, by root name
        self.deletions: set[str] = set()  # the names in `stores` that come from `del a.b.c`
        self.registrations: list[ast.Call] = []  # calls such as `gym.register("Walk-v0", …)`
        self.packages: dict[str, None] = {}  # the top-level names of all imports, in order
        self._imports_before: dict[str, int] = {}  # how many packages came before each store
        self.words: set[str] = set()  # short strings and keywords, which may name attributes or modules
        self.edits_modules = False  # whether `sys.modules` is mentioned
        # For each name, the numbers of the top-level statements that assigned it (with the value) or read it.
        self.bindings: dict[str, list[tuple[int, ast.AST]]] = {}
        self.uses: dict[str, list[int]] = {}
        self.has_definitions = False
        self.statements = 0
        self.noted = 0  # the value of `statements` when `note_traces` last ran
        self._plain_imports: set[str] = set()
        self._names: set[str] = set()
        self.seeders: set[str] = set()  # calls with "seed" in their name, wherever they are
        self.loggers: set[str] = set()  # logger names in the cells, or "" for any other use of logging

    @classmethod
    def of(cls, namespace: Mapping[str, Any]) -> History:
        shell = getattr(namespace.get("get_ipython"), "__self__", None)
        if shell is not None:
            return cls.of_shell(shell)
        history = cls()
        # Without IPython, the running script is read as a single cell.
        with suppress(KeyError, TypeError, OSError, ValueError, SyntaxError):
            history._read(decode_source(Path(namespace["__file__"]).read_bytes()), 0)
        return history

    @classmethod
    def of_module(cls, module: ModuleType) -> History:
        with suppress(OSError, ValueError, SyntaxError):
            return _history_of_source(Path(module.__file__ or "").read_bytes())
        return cls()

    @classmethod
    def of_shell(cls, shell: Any) -> History:
        history = _histories.get(shell) or _histories.setdefault(shell, cls(shell))
        cells = shell.history_manager.input_hist_parsed
        if len(cells) < history._cells_read:  # after %reset
            history = _histories[shell] = cls(shell)
        for number in range(history._cells_read, len(cells)):
            history._read(cells[number], number)
        history._cells_read = len(cells)
        return history

    @property
    def future_flags(self) -> int:
        return int(self._shell.compile.flags) if self._shell else 0

    def label(self, filename: str, text: str) -> str:
        """Returns the label that a traceback shows for this code: its cell or its file."""
        number = self.texts.get(text.rstrip("\n")) or self.texts.get(text)
        if number:
            return f"cell {number}"
        is_users_file = Path(filename).is_file() and "ipykernel" not in filename
        return Path(filename).name if is_users_file else "an earlier cell"

    def lines_above(self, text: str, cell: int) -> int:
        """Returns how many lines of a cell, such as blank ones or a magic's, IPython cut above `text`."""
        typed = self._shell.history_manager.input_hist_raw[cell : cell + 1] if self._shell else []
        code = text.lstrip("\n")
        above, found, _ = "".join(typed).partition(code.partition("\n")[0] or "\n")
        return above.count("\n") - (len(text) - len(code)) if found else 0

    def resolve(self, dotted: str, namespace: Mapping[str, Any]) -> str | None:
        """Expands the import alias in a dotted name: `np.random.seed` becomes `numpy.random.seed`."""
        root, dot, rest = dotted.partition(".")
        value = namespace.get(root)
        if issubclass(type(value), ModuleType):
            return f"{value.__name__}{dot}{rest}"  # type: ignore[union-attr]
        origin = self.origin(root, namespace)
        return origin and f"{'.'.join(origin)}{dot}{rest}"

    def imported_among(self, names: Iterable[str], namespace: Mapping[str, Any]) -> list[str]:
        """Returns the `names` that came from an import. This quickly filters a long session's many names."""
        origins = self.origins
        return [
            name for name in names if name in origins or issubclass(type(namespace.get(name)), ModuleType)
        ]

    def module_stores(self, namespace: Mapping[str, Any]) -> dict[str, tuple[Any, ...]]:
        """Returns the assignments into modules, under their libraries' names."""
        return {
            library + name.removeprefix(root): keys
            for root in self.imported_among(self.stores, namespace)
            if (library := self.resolve(root, namespace))
            for name, keys in self.stores[root].items()
        }

    def deleted(self, namespace: Mapping[str, Any]) -> set[str | None]:
        return {self.resolve(name, namespace) for name in self.deletions}

    def stores_before(self, packages: Container[str], namespace: Mapping[str, Any]) -> set[str | None]:
        """Returns the assignments that came before the first import of one of these packages."""
        last = max((index for index, name in enumerate(self.packages) if name in packages), default=-1)
        early = (name for name, count in self._imports_before.items() if count <= last)
        return {self.resolve(name, namespace) for name in early}

    def registered_keys(self, namespace: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        """Yields each library that a cell registered an entry with, and a glob for the entry's key."""
        for call in self.registrations:
            name = dotted_name(call.func) or ""
            library, (owner, _, method) = self.resolve(name, namespace), name.partition(".")
            if not library and method in _ADDS_TO_REGISTRY and owner in namespace:
                library = str(type(namespace[owner]).__module__)
            if not library:
                continue
            for argument in arguments_of(call):
                for pattern in self._patterns(argument, namespace):
                    yield library.partition(".")[0], pattern
                    if library.startswith("hydra."):
                        yield "hydra", f"{pattern}.yaml"

    def library_calls(self, namespace: Mapping[str, Any]) -> list[tuple[str, Statement]]:
        """Returns the calls that were made for their effect alone, under their libraries' names."""
        return [
            (name, statement)
            for root in self.imported_among(self.calls, namespace)
            for statement in self.calls[root].values()
            if (name := self.resolve(dotted_name(statement.node.func) or "", namespace))
        ]

    def imports_from(self, package: str) -> list[str]:
        return [package, *sorted(name for name in self.submodules if name.startswith(f"{package}."))]

    def unused_imports(self) -> set[str]:
        """Returns the packages of `import a` and `import a.b` whose names no code goes on to use."""
        return self._plain_imports - self._names

    def origin(self, name: str, namespace: Mapping[str, Any]) -> tuple[str, str] | None:
        """Returns the module and attribute that a name was imported from, unless either has been rebound."""
        module, attribute = self.origins.get(name, ("", ""))
        offered = module_vars(module)
        is_unchanged = name in namespace and offered.get(attribute, self) is namespace[name]
        return (module, attribute) if is_unchanged else None

    def _patterns(self, argument: ast.expr, namespace: Mapping[str, Any]) -> list[str]:
        match argument:
            case ast.Constant(str(text)):
                return [glob.escape(text)]
            case ast.JoinedStr(parts) if any(isinstance(part, ast.Constant) for part in parts):
                pieces = (glob.escape(str(it.value)) if type(it) is ast.Constant else "*" for it in parts)
                return ["".join(pieces)]
            case ast.Name(name):
                return [glob.escape(text) for text in self._texts_of(name, namespace)]
            case ast.Call(args=args, keywords=keywords):  # a named object, such as a colormap
                named = (*args[:1], *(each.value for each in keywords if each.arg in ("name", "id")))
                return [pattern for each in named for pattern in self._patterns(each, namespace)]
        return []

    def _texts_of(self, name: str, namespace: Mapping[str, Any]) -> list[str]:
        """Returns the strings that a variable holds or has held in a loop, or else its value's `name`."""
        value = namespace.get(name)
        if type(value) is not str:
            found = [getattr_static(value, "name", None)]
        else:
            found = [value]
            loops = (node for _, node in self.bindings.get(name, ()) if isinstance(node, ast.For))
            for part in (part for loop in loops for part in ast.walk(loop.iter)):
                items = namespace.get(part.id) if isinstance(part, ast.Name) else [getattr(part, "value", 0)]
                if isinstance(items, dict | list | tuple | set) and len(items) <= _MAX_LOOP_ITEMS:
                    found += items
        return [text for text in found if type(text) is str]

    def _read(self, text: str, cell: int) -> None:
        if not text.strip():
            return
        self.texts.pop(text, None)
        self.texts[text] = cell
        self.edits_modules |= "sys.modules" in text
        self.loggers.update(_SETS_UP_LOGGER.findall(text))
        pending: list[tuple[ast.AST, bool]] = [(parse(text), True)]
        while pending:
            node, at_top = pending.pop()
            if isinstance(node, ast.Call):
                self._read_call(node, cell)
            elif isinstance(node, ast.Name):
                self._names.add(node.id)
                if at_top and type(node.ctx) is ast.Load:
                    self.uses.setdefault(node.id, []).append(self.statements)
            elif isinstance(node, ast.Constant | ast.keyword):
                word = node.arg if isinstance(node, ast.keyword) else node.value
                self.words.update([word] if type(word) is str and len(word) < _MAX_WORD_LENGTH else ())
            elif isinstance(node, ast.stmt):
                self.statements += 1
                self._read_statement(node, cell, at_top)
                if at_top:
                    self._read_bindings(node)
            if isinstance(node, SCOPES):
                at_top, self.has_definitions = False, True
            pending += [(child, at_top) for child in reversed(list(ast.iter_child_nodes(node)))]

    def _read_call(self, call: ast.Call, cell: int) -> None:
        name = dotted_name(call.func) or ""
        if "seed" in name.rpartition(".")[2].lower():
            self.seeders.add(name)
        function = name.rpartition(".")[2]
        if _REGISTERS.fullmatch(function):
            self.registrations.append(call)
        names_attribute = function in ("setattr", "delattr") and len(call.args) > 1
        if names_attribute and (holder := dotted_name(call.args[0])):
            written = getattr(call.args[1], "value", None)
            attribute = written if type(written) is str else ANY_ATTRIBUTE
            self._note_store(f"{holder}.{attribute}", is_deletion=function == "delattr")
        elif isinstance(call.func, ast.Attribute) and _CHANGES_TABLE.fullmatch(call.func.attr):
            self._read_store(ast.Subscript(call.func.value, ast.Name("")), None, cell, False)
        if getattr(call.func, "attr", "") in ("run_line_magic", "run_cell_magic") and self._shell:
            words = [getattr(argument, "value", None) for argument in call.args]
            if words and words[0] in _RUNS_PYTHON and isinstance(words[-1], str):
                with suppress(Exception):
                    self._read(self._shell.transform_cell(words[-1]), cell)

    def _read_statement(self, node: ast.stmt, cell: int, at_top: bool) -> None:
        match node:
            case ast.Import(names=aliases):
                self.submodules.update(alias.name for alias in aliases if "." in alias.name)
                self.packages |= dict.fromkeys(alias.name.partition(".")[0] for alias in aliases)
                self._plain_imports.update(it.name.partition(".")[0] for it in aliases if not it.asname)
            case ast.ImportFrom(module=str(module), level=0) if not at_top:
                self.packages[module.partition(".")[0]] = None
            case ast.ImportFrom(module=str(module), names=aliases, level=0):
                self.packages[module.partition(".")[0]] = None
                self.origins.update({bound_name(alias): (module, alias.name) for alias in aliases})
                # Modules such as sklearn.experimental's `enable_*` are imported only for their effect.
                switches = (alias.name for alias in aliases if alias.name.startswith("enable_"))
                self.submodules.update(f"{module}.{name}" for name in switches)
            case ast.Expr(value=ast.Call() as call) if name := dotted_name(call.func):
                subject = getattr(call.args[0], "value", "") if call.args else ""
                key = f"{name} {subject}" if isinstance(subject, str) else name
                self.calls.setdefault(name.partition(".")[0], {})[key] = Statement(call, cell, at_top)
            case ast.Delete(targets):
                for name in filter(None, (dotted_name(it) for it in targets if type(it) is ast.Attribute)):
                    self._note_store(name, is_deletion=True)
            case ast.Assign() | ast.AugAssign() | ast.AnnAssign():
                for target in getattr(node, "targets", None) or [node.target]:  # type: ignore[union-attr]
                    self._read_store(target, node.value, cell, at_top)

    def _read_bindings(self, node: ast.stmt) -> None:
        at, value = self.statements, getattr(node, "value", node)
        match node:
            case ast.FunctionDef(name) | ast.ClassDef(name):
                bound: list[tuple[str, ast.AST]] = [(name, node)]
            case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name), value=ast.expr()):
                bound = [(name, value)]
            case ast.For() | ast.While() | ast.Assign() | ast.AugAssign():
                parts = list(ast.walk(node))
                # A loop's last assignment happens at its end.
                at += sum(isinstance(part, ast.stmt) for part in parts) - 1
                bound = [(name, node) for name in stored_names(parts)]
            case _:
                bound = []
        for name, expression in bound:
            insort(self.bindings.setdefault(name, []), (at, expression), key=itemgetter(0))

    def _read_store(self, target: ast.expr, value: ast.expr | None, cell: int, at_top: bool) -> None:
        if isinstance(target, ast.Tuple | ast.List):
            for part, its_value in unpacked(target, value):
                self._read_store(part, its_value, cell, at_top)
        elif isinstance(target, ast.Name):
            if at_top and value:
                self.assignments[target.id] = Statement(value, cell)
        elif name := dotted_name(target):
            self._note_store(name)
        elif isinstance(target, ast.Attribute) and isinstance(target.value, ast.Call):
            self.registrations.append(target.value)  # `gym.spec("Walk-v0").limit = …` changes that entry
        elif isinstance(target, ast.Attribute) and isinstance(target.value, ast.Subscript):
            self._read_store(target.value, value, cell, at_top)
        elif isinstance(target, ast.Subscript) and (holder := _owner_of_dict(target.value)):
            self._note_store(f"{holder}.{ANY_ATTRIBUTE}")
        elif isinstance(target, ast.Subscript) and (name := dotted_name(target.value)):
            keys = self.stores.setdefault(name.partition(".")[0], {}).get(f"{name}[]", ())
            key = (target.slice.value if isinstance(target.slice, ast.Constant) else ...,)
            self.stores[name.partition(".")[0]][f"{name}[]"] = tuple(dict.fromkeys(keys + key))

    def _note_store(self, name: str, is_deletion: bool = False) -> None:
        self.stores.setdefault(name.partition(".")[0], {})[name] = ()
        self._imports_before.setdefault(name, len(self.packages))
        self.deletions.update([name] * is_deletion)


@lru_cache(maxsize=2048)
def _history_of_source(source: bytes) -> History:
    history = History()
    history._read(decode_source(source), 0)
    return history


def _owner_of_dict(node: ast.expr) -> str | None:
    """Returns `a.b` for `vars(a.b)` and for `a.b.__dict__`."""
    match node:
        case ast.Call(ast.Name("vars"), [owner]) | ast.Attribute(owner, "__dict__"):
            return dotted_name(owner)
    return None
