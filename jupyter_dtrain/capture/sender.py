"""Defines the kernel's `Sender`, which puts code into the bundle's files and records what it pickles."""

from __future__ import annotations

import ast
import os
import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, ClassVar, NamedTuple

from ..runtime.frameworks.engines.dask_driver import reconnect
from ..runtime.graph import patches, source
from ..runtime.graph.introspection import importable, is_kind
from ..runtime.graph.rebasing import rebasable, split_url
from ..runtime.graph.reducers import standard
from ..runtime.graph.reducers.generated import annotations_of
from ..runtime.graph.reducers.table import refuse
from ..runtime.graph.reduction import (
    RECEIVER,
    Invoke,
    Reduction,
    Unsendable,
    add_attributes,
    module_part,
    then,
)
from ..runtime.graph.sender import Reducer, Sender
from ..runtime.protocol import output_paths
from ..runtime.rank.display import display
from ..runtime.rank.ipython_stub import Lines
from ..runtime.system.module_locations import OUR_PACKAGE
from .code.history import History
from .code.mentions import WORD
from .kernel.frozen_globals import globals_when_defined, globals_when_traced
from .kernel.model_statements import additions_to
from .kernel.per_process_state import WATCHED_KINDS

_SHIPPED = re.compile(rf"{OUR_PACKAGE}(\.errors|\.runtime\b.*)?")
_IMPORT_ATTRIBUTES = ("__builtins__", "__spec__", "__loader__", "__cached__")
_MAX_WORDS = 20_000
_SMALL_CONTAINER = 200  # items; in a container up to this size, any word may name a folder or a variable


class Definition(NamedTuple):
    """Holds the text of one outermost def, class or lambda, at the lines that it had in its cell."""

    file: str
    text: str
    label: str


class _Reference(NamedTuple):
    call: Invoke
    module: str


def _reduce_client(sender: Sender, client: object) -> Reduction:
    sender.note_module("distributed")
    return reconnect, ()


def _reduce_module(sender: Sender, module: ModuleType) -> Reduction:
    """Sends a module by name, or with its contents if it can't be imported, as when a cell made it."""
    about = vars(module)
    is_loaded = about.get("__spec__") or "__file__" in about or type(module) is not ModuleType
    is_imported = is_loaded and importable(module.__name__.partition(".")[0])
    if is_imported or about is sender.namespace or module.__name__ == "__main__":
        return standard.reduce_module(sender, module)
    sender.once(about, vars, module)
    own = {name: value for name, value in about.items() if name not in _IMPORT_ATTRIBUTES}
    return then(ModuleType, (module.__name__,), add_attributes, own)


class KernelSender(Sender):
    """Sends the kernel's values to a job, and records the code, modules and strings that they use."""

    reducers: ClassVar[dict[str, Reducer]] = {
        "IPython.SList": lambda sender, lines: (Lines, (list(lines),)),
        "IPython.InteractiveShell": refuse("the kernel itself", "Call get_ipython() inside the cell."),
        "builtins.module": _reduce_module,
        "distributed.Client": _reduce_client,
        "wandb.Run": refuse("a W&B run, which ends with the kernel", "Call wandb.init() inside the cell."),
        "ipywidgets.Widget": refuse("a widget", "Copy its value into a plain variable, and use that."),
    }

    def __init__(
        self, namespace: dict[str, Any], history: History, is_excluded: Callable[[Path], bool]
    ) -> None:
        """Starts a sender. `is_excluded` tells whether the user has kept a path out of the job."""
        super().__init__(namespace, rebasable(os.getcwd()))
        self._history, self._is_excluded = history, is_excluded
        self.sets.orders = []
        self.rebased: dict[str, str] = {}  # maps absolute paths to paths relative to the working folder
        self.definitions: dict[tuple[str, int, int], Definition] = {}
        self.tokens: dict[int, tuple[int, Any]] = {}
        self.functions: dict[CodeType, source.SourceLocation] = {}
        self.code: dict[ast.AST, str] = {}  # the functions and class statements that travel, with their names
        self.future_flags = history.future_flags & source.LAZY_ANNOTATIONS
        self.is_replaced: Callable[[Any], bool] = lambda definition: False  # set by `LibraryChanges`
        self.wanted: set[str] = set()  # every global that shipped code reads, defined or not
        self.written: set[str] = set()
        self.texts: dict[str, str] = {}  # strings that may be paths or names, with their holders
        self.classes: set[type] = set()
        self.watched: dict[int, tuple[Any, str]] = {}  # (object, holder) by id, for `per_process_state`
        self._watched_classes: set[type] = set()
        self._file_names = {"cell": 1}
        self._places: dict[CodeType, source.SourceLocation | None] = {}
        for module in ("IPython.core.display_functions", "IPython.display"):
            if module in sys.modules:
                self.replace(sys.modules[module].display, display)

    def refer(self, value: object, reference: Invoke, module: str, *, is_users: bool) -> None:
        """Makes `value` travel as a reference into `module`, instead of as a copy."""
        if is_users:
            reference = Invoke(module_part, RECEIVER, reference)
        else:
            self.fixed.add(id(value))
        self.replace(value, _Reference(reference, module))

    def intercept(self, value: Any) -> Reduction:
        cls = type(value)
        if cls is _Reference:
            self.note_module(value.module)
            return value.call.__reduce__()
        if (cls is BuiltinFunctionType or issubclass(cls, type)) and self.is_replaced(value):
            self.note_module(value.__module__)
            return patches.original, (value.__module__, value.__qualname__)
        if cls not in self.classes:
            _refuse_ours(cls, f"a dtrain {cls.__name__}")
            self.classes.add(cls)
            if is_kind(cls, WATCHED_KINDS):
                self._watched_classes.add(cls)
        if cls in self._watched_classes:
            self.watched.setdefault(id(value), (value, self.holder))
        elif cls is FunctionType or cls is type:
            _refuse_ours(value, f"dtrain.{value.__name__}")
        return NotImplemented

    def note_function(self, function: FunctionType) -> None:
        super().note_function(function)
        names = source.global_names(function.__code__)
        self.wanted.update(names.read)
        self.written.update(names.written)

    def note_class(self, cls: type) -> None:
        """Adds the types that the class's string annotations name, which libraries resolve late."""
        super().note_class(cls)
        for annotation in annotations_of(cls).values():
            words = WORD.findall(annotation) if isinstance(annotation, str) else ()
            self.reads += [(word, cls.__name__) for word in words if _is_type_like(self.namespace.get(word))]

    def note_path(self, text: str) -> None:
        self.texts.setdefault(text, self.holder)

    def rebase(self, text: str) -> object:
        before, path, _ = split_url(text)
        travels = path.startswith(self.workdir) and not self._is_excluded(Path(path))
        stand_in = super().rebase(text) if travels else None
        if stand_in:
            self.note_path(text)
            self.rebased[text] = before + path[len(self.workdir) :].lstrip("/")
        return stand_in

    def rebase_output(self, text: str) -> object:
        folders = output_paths.given_in([text])
        if not folders or self.rebased.get(text, "").startswith(output_paths.OUTPUT_NAME):
            return None
        return self.replace(text, Invoke(output_paths.unpack, output_paths.pack(text, folders)))

    def names_a_file(self, text: str) -> bool:
        is_relative = _may_be_path(text) and not text.startswith("/")
        return (is_relative and os.path.isfile(text)) or super().names_a_file(text)

    def watch(self, value: Any) -> None:
        # A bare word counts only as an item or a value. As a key, "data" is an attribute, not a folder.
        cls = type(value)
        if cls is str:
            if _may_be_path(value):
                self.texts.setdefault(value, self.holder)
        elif len(value) <= _SMALL_CONTAINER:
            if len(self.texts) < _MAX_WORDS and not self._names_an_import(value):
                self._note_texts(value.values() if cls is dict else value)
        elif cls is list and type(value[0]) is str and _may_be_path(value[0]):
            self._note_texts(value)

    def find_source(self, code: CodeType) -> source.SourceLocation | None:
        key = code.replace(co_name=f"{code.co_name} {code.co_filename}")  # equal code may be in several cells
        if key not in self._places:
            self._places[key] = source.find(code, reversed(self._history.texts))
        return self._places[key]

    def send_source(self, place: source.SourceLocation, code: CodeType) -> tuple[str, str | None, int]:
        node = place.outermost
        definition = self._definition(place.text, node, code.co_filename)
        self.code[place.node] = f"{place.qualified_name}()"
        self.functions[code] = place
        if not source.places_in(definition.text):
            raise Unsendable(
                "a function whose text can't be cut from its cell", "Define it with a def of its own."
            )
        neighbours = (other for other in source.places_in(place.text) if _within(other, node))
        return definition.file, None, place.index_among(neighbours)

    def globals_when_traced(self, function: object) -> dict[str, Any]:
        return globals_when_traced(function, self._history, self.namespace)

    def globals_when_defined(self, cls: type, names: list[str]) -> dict[str, Any]:
        return globals_when_defined(cls.__name__, names, self._history, self.namespace)

    def source_texts(self) -> Iterable[str]:
        return [*reversed(self._history.texts), *super().source_texts()]

    def send_class(self, text: str, node: ast.ClassDef) -> tuple[str, str | None]:
        self.code[node] = node.name
        return self._definition(text, node, "").file, None

    def send_additions(self, models: list[type]) -> list[tuple[str, dict[str, Any]]]:
        sent = []
        for text, node in additions_to(models, reversed(self._history.texts), self.namespace):
            self.code[node] = holder = getattr(node, "name", "a statement on a model")
            file = self._definition(text, node, "").file
            code = source.compile_quietly(ast.Module([node], []), file)
            self.reads += [(name, holder) for name in source.global_names(code).read]
            sent.append((file, {it: self.namespace[it] for it in code.co_names if it in self.namespace}))
        return sent

    def token(self, definition: object) -> int:
        return self.tokens.setdefault(id(definition), (len(self.tokens), definition))[0]

    def _definition(self, text: str, node: Any, filename: str) -> Definition:
        key = text, node.lineno, node.col_offset
        if key not in self.definitions:
            file = f"cells/{self._unused_file_name(getattr(node, 'name', 'lambda'))}.py"
            label = self._history.label(filename, text)
            self.definitions[key] = Definition(file, _cut_out(text, node), label)
        return self.definitions[key]

    def _names_an_import(self, items: Any) -> bool:
        """Returns whether `items` are the arguments of a `look_up`, whose strings are not paths."""
        is_short_tuple = type(items) is tuple and len(items) in (1, 2)
        return is_short_tuple and type(items[0]) is str and items[0] in self.modules

    def _note_texts(self, items: Iterable[object]) -> None:
        for item in items:
            if type(item) is str and len(item) < 1024:
                self.texts.setdefault(item, self.holder)

    def _unused_file_name(self, name: str) -> str:
        """Returns a file name that is unused even if case is ignored, as some disks do."""
        name = name.encode("ascii", "replace").decode().replace("?", "_")
        count = self._file_names[name.lower()] = self._file_names.get(name.lower(), 0) + 1
        return name if count == 1 else f"{name}-{count}"


def _may_be_path(text: str) -> bool:
    """Returns whether the text may be a path. The test must be quick: a dataset has millions of strings."""
    return len(text) < 1024 and ("." in text[-12:-1] or ("/" in text and text.count(" ") < 3))


def _within(place: source.SourceLocation, node: Any) -> bool:
    start = min((each.lineno, each.col_offset) for each in (node, *getattr(node, "decorator_list", ())))
    return bool(start <= place.start < (node.end_lineno, node.end_col_offset))


def _cut_out(text: str, node: Any) -> str:
    """Returns only the text of `node`, so nothing else in its cell travels. AST columns count bytes."""
    first = source.first_line(node)
    lines = text.encode().split(b"\n")[first - 1 : node.end_lineno]
    padding = [b""] * (first - 1)
    if isinstance(node, ast.Lambda):
        lines[-1] = lines[-1][: node.end_col_offset] + b")"
        lines[0] = b"(" + lines[0][node.col_offset :]
    elif node.col_offset and padding:
        padding[-1] = b"if True:"
    return b"\n".join([*padding, *lines, b""]).decode()


def _refuse_ours(definition: Any, what: str) -> None:
    module = str(definition.__module__)
    if module.partition(".")[0] == OUR_PACKAGE and not _SHIPPED.fullmatch(module):
        raise Unsendable(
            f"{what}, which works only in the kernel",
            "Take what you need from it in an earlier cell, as in `model = job.result('model')`.",
        )


def _is_type_like(value: object) -> bool:
    return isinstance(value, type | type(sys)) or type(value).__module__ in ("typing", "types")
