"""What the cells that have run say about the kernel. They only point at things; values are read live."""

from __future__ import annotations

import ast
import re
import sys
import weakref
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from ..runtime.graph.source import FUNCTIONS, parse
from .code import dotted_name

_SETS_VARIABLE = re.compile(
    r"""(?:environ\[|environ\.setdefault\(|'(?:set_)?env', )\s*['"](\w+)(?:['"]\]\s*=[^=]|['"],|[= ])"""
)
_SETS_UP_LOGGER = re.compile(
    r"""\b(?:getLogger|basicConfig|dictConfig|logging\.disable)\((?:['"]([\w.-]+))?"""
)
_RUNS_PYTHON = ("time", "timeit", "capture", "prun")

_histories: weakref.WeakKeyDictionary[Any, History] = weakref.WeakKeyDictionary()


class Statement(NamedTuple):
    node: Any
    cell: int
    at_top: bool = True  # not inside a function, which may never have run


class History:
    def __init__(self, shell: Any = None) -> None:
        self._shell = None if shell is None else weakref.proxy(shell)
        self._cells_read = 0
        self.texts: dict[str, int] = {}  # with each one's latest cell; code inside magics counts as a text
        self.submodules: set[str] = set()  # `import a.b` binds only `a`
        self.origins: dict[str, tuple[str, str]] = {}  # `from module import attribute as name`
        self.assignments: dict[str, Statement] = {}  # the expression that each name was last given
        # `a.b.c = …` by `a` and then by the whole; `a.b[key] = …` under "a.b[]", with the keys
        self.stores: dict[str, dict[str, tuple[Any, ...]]] = {}
        self.calls: dict[str, dict[str, Statement]] = {}  # likewise for calls whose value was thrown away
        self.seeders: set[str] = set()  # calls with "seed" in their name, wherever they are
        self.variables: set[str] = set()  # of the environment, that a cell sets by name
        self.loggers: set[str] = set()  # that a cell asks for by name, or "" for any other use of logging

    @classmethod
    def of(cls, namespace: Mapping[str, Any]) -> History:
        shell = getattr(namespace.get("get_ipython"), "__self__", None)
        if shell is not None:
            return cls.of_shell(shell)
        history = cls()
        with suppress(KeyError, TypeError, OSError, ValueError):  # a plain script is a notebook of one cell
            history._read(Path(namespace["__file__"]).read_text(encoding="utf-8"), 0)
        return history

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
        """How a traceback should name the place that this code came from."""
        number = self.texts.get(text.rstrip("\n")) or self.texts.get(text)
        if number:
            return f"cell {number}"
        return (
            Path(filename).name
            if Path(filename).is_file() and "ipykernel" not in filename
            else "an earlier cell"
        )

    def resolve(self, dotted: str, namespace: Mapping[str, Any]) -> str | None:
        """A name as its library knows it: `np.random.seed` is `numpy.random.seed`."""
        root, dot, rest = dotted.partition(".")
        value = namespace.get(root)
        if issubclass(type(value), ModuleType):
            return f"{value.__name__}{dot}{rest}"  # type: ignore[union-attr]
        origin = self.origin(root, namespace)
        return origin and f"{'.'.join(origin)}{dot}{rest}"

    def imported_among(self, names: Iterable[str], namespace: Mapping[str, Any]) -> list[str]:
        """A quick first sieve, since a long session has thousands."""
        return [
            name
            for name in names
            if name in self.origins or issubclass(type(namespace.get(name)), ModuleType)
        ]

    def module_stores(self, namespace: Mapping[str, Any]) -> dict[str, tuple[Any, ...]]:
        """The stores into modules, under their libraries' names."""
        return {
            library + name.removeprefix(root): keys
            for root in self.imported_among(self.stores, namespace)
            if (library := self.resolve(root, namespace))
            for name, keys in self.stores[root].items()
        }

    def origin(self, name: str, namespace: Mapping[str, Any]) -> tuple[str, str] | None:
        """The module and attribute that a name was imported from, if it still is that object."""
        module, attribute = self.origins.get(name, ("", ""))
        offered = getattr(sys.modules.get(module), "__dict__", {})
        return (
            (module, attribute)
            if name in namespace and offered.get(attribute, self) is namespace[name]
            else None
        )

    def _read(self, text: str, cell: int) -> None:
        if not text.strip():
            return
        self.texts.pop(text, None)
        self.texts[text] = cell
        self.variables.update(_SETS_VARIABLE.findall(text))
        self.loggers.update(_SETS_UP_LOGGER.findall(text))
        pending: list[tuple[ast.AST, bool]] = [(parse(text), True)]
        while pending:
            node, at_top = pending.pop()
            if isinstance(node, ast.Call):
                self._read_call(node, cell)
            elif isinstance(node, ast.stmt):
                self._read_statement(node, cell, at_top)
            at_top = at_top and not isinstance(node, (*FUNCTIONS, ast.ClassDef))
            pending += [(child, at_top) for child in reversed(list(ast.iter_child_nodes(node)))]

    def _read_call(self, call: ast.Call, cell: int) -> None:
        name = dotted_name(call.func) or ""
        if "seed" in name.rpartition(".")[2].lower():
            self.seeders.add(name)
        if getattr(call.func, "attr", "") in ("run_line_magic", "run_cell_magic") and self._shell:
            words = [getattr(argument, "value", None) for argument in call.args]
            if words and words[0] in _RUNS_PYTHON and isinstance(words[-1], str):
                with suppress(Exception):
                    self._read(self._shell.transform_cell(words[-1]), cell)

    def _read_statement(self, node: ast.stmt, cell: int, at_top: bool) -> None:
        match node:
            case ast.Import(names=aliases):
                self.submodules.update(alias.name for alias in aliases if "." in alias.name)
            case ast.ImportFrom(module=str(module), names=aliases, level=0) if at_top:
                self.origins.update({alias.asname or alias.name: (module, alias.name) for alias in aliases})
                # Such as sklearn.experimental's, which are imported for their effect.
                switches = (alias.name for alias in aliases if alias.name.startswith("enable_"))
                self.submodules.update(f"{module}.{name}" for name in switches)
            case ast.Expr(value=ast.Call() as call) if name := dotted_name(call.func):
                subject = getattr(call.args[0], "value", "") if call.args else ""
                key = f"{name} {subject}" if isinstance(subject, str) else name
                self.calls.setdefault(name.partition(".")[0], {})[key] = Statement(call, cell, at_top)
            case ast.FunctionDef(decorator_list=decorators) | ast.ClassDef(decorator_list=decorators):
                for call in (each for each in decorators if isinstance(each, ast.Call)):
                    name = dotted_name(call.func) or ""
                    if name.endswith("_accessor"):  # adds an attribute to the library's classes
                        self.calls.setdefault(name.partition(".")[0], {})[name] = Statement(
                            call, cell, at_top
                        )
            case ast.Assign() | ast.AugAssign() | ast.AnnAssign():
                for target in getattr(node, "targets", None) or [node.target]:  # type: ignore[union-attr]
                    self._read_store(target, node.value, cell, at_top)

    def _read_store(self, target: ast.expr, value: ast.expr | None, cell: int, at_top: bool) -> None:
        if isinstance(target, ast.Tuple | ast.List):
            values = getattr(value, "elts", ())
            for index, part in enumerate(target.elts):
                self._read_store(
                    part, values[index] if len(values) == len(target.elts) else value, cell, at_top
                )
        elif isinstance(target, ast.Name):
            if at_top and value:
                self.assignments[target.id] = Statement(value, cell)
        elif name := dotted_name(target):
            self.stores.setdefault(name.partition(".")[0], {})[name] = ()
        elif isinstance(target, ast.Subscript) and (name := dotted_name(target.value)):
            keys = self.stores.setdefault(name.partition(".")[0], {}).get(f"{name}[]", ())
            key = (target.slice.value,) if isinstance(target.slice, ast.Constant) else ()
            self.stores[name.partition(".")[0]][f"{name}[]"] = tuple(dict.fromkeys(keys + key))
