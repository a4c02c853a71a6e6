"""Defines `Sender`, which reducers query and record their findings in while values are pickled."""

from __future__ import annotations

import ast
import linecache
import sys
from collections.abc import Callable, Hashable, Iterable
from types import CodeType, FunctionType
from typing import Any, ClassVar

from . import source
from .introspection import module_vars
from .memory import Extent
from .rebasing import NO_WORKDIR, as_written, at_home, path_under, split_url
from .reduction import RECEIVER, Invoke, Reduction
from .sets import SetSender

Reducer = Callable[[Any, Any], Reduction]  # takes the sender and the value


class Sender:
    """Holds the state of the side that pickles a graph. `KernelSender` and `JobSender` refine it."""

    reducers: ClassVar[dict[str, Reducer]] = {}  # these extend or override the common `REDUCERS`

    def __init__(self, namespace: dict[str, Any], workdir: str = NO_WORKDIR) -> None:
        self.namespace, self.workdir = namespace, workdir
        self.holder = ""  # the name of the value that is being pickled
        self.modules: dict[str, str] = {}  # modules that the receiver will import, each with its first holder
        self.reads: list[tuple[str, str]] = []  # globals that the pickled code reads, each with its reader
        self.stand_ins: dict[int, object] = {}  # what travels in place of the object with this id
        self.owners: dict[int, object] = {}  # the Keras object that each weight is sent in, by weight id
        self.originals: dict[int, object] = {}  # replaced objects by stand-in id, held so ids aren't reused
        self.shared: dict[int, Invoke] = {}  # the calls that rebuild closure cells and globals, by their id
        self.extents: dict[Hashable, Extent] = {}
        self.patches: set[int] = set()  # the ids of functions that have taken the name of a library's own
        self.by_statement: dict[type, int] = {}  # the classes that travel as their statement, numbered
        self.future_flags = 0
        self.sets = SetSender()
        self.reducer_by_class: dict[type, Reducer | None] = {}  # the pickler's cache
        for value, stand_in in _singletons():
            self.replace(value, stand_in)
        self.fixed = set(self.stand_ins)  # the ids of what belongs to a library, or to the process

    def replace(self, value: object, stand_in: object) -> object:
        """Sends the stand-in wherever the value occurs, and returns the stand-in."""
        self.originals[id(stand_in)] = value
        self.stand_ins[id(value)] = stand_in
        return stand_in

    def once(self, original: object, function: Callable[..., Any], *args: object) -> Invoke:
        """Returns the same call each time for one original, so that shared objects stay shared."""
        call = self.shared.setdefault(id(original), Invoke(function, *args))
        self.originals[id(call)] = original
        return call

    def rebase(self, text: str) -> object:
        """Returns the stand-in for a path or a URL that leads into `workdir`, if it needs one."""
        before, path, after = split_url(text)
        rest = path_under(path, self.workdir)
        return None if rest is None else self.replace(text, Invoke(at_home, RECEIVER, rest + after, before))

    def rebase_output(self, text: str) -> object:
        """Returns the stand-in for a string with a path from `output_dir()` that `rebase` misses."""

    def names_a_file(self, text: str) -> bool:
        return path_under(text, self.workdir) is not None

    def memory(self, key: Hashable, make: Callable[[], Extent]) -> Extent:
        """Returns the extent for this key, made on first use. It loads as a writable buffer."""
        if key not in self.extents:
            self.extents[key] = make()
        return self.extents[key]

    def intercept(self, value: Any) -> Reduction:
        """Sees each object before its reducer does, and may return a reduction to use instead."""
        return NotImplemented

    def note_function(self, function: FunctionType) -> None:
        reader = function.__qualname__.replace(".<locals>", "") + "()"
        self.reads += [(name, reader) for name in source.global_names(function.__code__).read]
        self._keep_name(function)

    def note_class(self, cls: type) -> None:
        self._keep_name(cls)

    def note_module(self, name: str) -> None:
        self.modules.setdefault(name, self.holder)

    def note_path(self, text: str) -> None:
        """Sees the text of each `Path` that is pickled."""

    def watch(self, value: Any) -> None:
        """Sees each string and each built-in container that is pickled."""

    def find_source(self, code: CodeType) -> source.SourceLocation | None:
        return source.find(as_written(code))

    def send_source(self, place: source.SourceLocation, code: CodeType) -> tuple[str, str | None, int]:
        """Returns a function's file, the text unless the bundle has it, and its index in the file."""
        return code.co_filename, place.text, place.index_among(source.places_in(place.text))

    def globals_when_traced(self, function: object) -> dict[str, Any]:
        """Returns the globals that a compiler saw, if they differ from the present ones."""
        return {}

    def globals_when_defined(self, cls: type, names: list[str]) -> dict[str, Any]:
        """Returns what a class's statement saw in these globals, where that is known."""
        return {}

    def source_texts(self) -> Iterable[str]:
        """Returns the code that has run in the namespace, latest first."""
        entries = reversed(list(linecache.cache.items()))
        return ["".join(entry[2]) for file, entry in entries if "/cells/" in file and len(entry) == 4]

    def send_class(self, text: str, node: ast.ClassDef) -> tuple[str, str | None]:
        """Returns a file for a class's statement, and its text unless the bundle has it."""
        return f"cells/{node.name}-in-job.py", text

    def send_additions(self, models: list[type]) -> list[tuple[str, dict[str, Any]]]:
        """Returns a file for each statement that added to these SQLAlchemy models, with its globals."""
        return []

    def token(self, definition: object) -> int | None:
        """Returns the number by which the receiver can refer to this class or function, if any."""
        return None

    def _keep_name(self, definition: Any) -> None:
        """Binds a definition under its name too, where users' pickles and spawned children look."""
        name = definition.__qualname__.partition(".")[0]
        if self.namespace.get(name) is definition:
            self.reads.append((name, ""))


def _singletons() -> list[tuple[Any, Invoke]]:
    """Returns the objects that exist once in each process and are compared by identity, with lookups."""
    paths = {
        "sys": ("stdin", "stdout", "stderr", "argv", "path", "modules"),
        "os": ("environ",),
        "random": ("_inst",),
        "dataclasses": ("MISSING",),
        "argparse": ("SUPPRESS",),
        "math": ("nan",),
        "numpy": ("nan",),
        "numpy.random.mtrand": ("_rand",),
        "torch": ("default_generator",),
        "matplotlib": ("rcParams",),
    }
    return [
        (vars(sys.modules[module])[name], Invoke(getattr, sys.modules[module], name))
        for module, names in paths.items()
        for name in names
        if module_vars(module).get(name) is not None
    ]
