"""Makes a rank's process look like the kernel did, and runs the user's program in it as `__main__`."""

from __future__ import annotations

import ast
import atexit
import builtins
import functools
import gc
import io
import json
import linecache
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from types import CodeType, CoroutineType, ModuleType
from typing import Any

from ..changes import library_settings
from ..changes.recorder import Recorder
from ..distribute import state
from ..graph import rebasing
from ..graph.reduction import Receiver, gc_paused
from ..protocol import output_paths
from ..protocol.manifest import CALL, ENTROPY, RETURNED, VALUES, SweepValues, read_manifest
from ..system.import_hooks import import_if_possible, when_imported
from . import child_startup
from .ipython_stub import display, install_notebook_builtins
from .multiprocessing_support import share_definitions

_WRITERS = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)


class Loader:
    def __init__(self, bundle: Path, root: Path, rank: int) -> None:
        self._bundle, self._root, self._rank = bundle, root, rank
        self._manifest = read_manifest(bundle)
        self._program = self._manifest["program"]
        self.starts_alike: bool = self._manifest["starts_alike"]
        self.ignores_ranks: bool = self._manifest["ignores_ranks"]
        self._sweep_values = SweepValues(bundle)
        self._entry = sys.modules["__main__"]  # kept alive, since `prepare` replaces it
        self._unbound: dict[str, Any] = {}

    def prepare(self) -> None:
        """Sets the folder, path and arguments, imports the framework, and then creates `__main__`."""
        os.chdir(self._root / self._manifest["cwd"])
        sys.path[:0] = [os.path.normpath(self._root / entry) for entry in self._manifest["path"]]
        outputs = self._manifest["outputs_in_argv"]
        sys.argv = [output_paths.in_job(word, outputs) for word in self._manifest["argv"]]
        sys.argv += self._sweep_values.arguments
        if self._program["kind"] in ("cell", "call"):
            self._shell = install_notebook_builtins(self._bundle)
            share_definitions(self._bundle)
        if self._manifest["commands_train"]:
            child_startup.enable()
        library_settings.restore(self._manifest["early_settings"])
        _preload(self._manifest["preload"])
        self._main = sys.modules["__main__"] = ModuleType("__main__")
        self.namespace = vars(self._main)
        self.namespace["__builtins__"] = builtins
        self.namespace.update(self._sweep_values.globals)
        self._receiver = Receiver(self.namespace, self._bundle)
        cwd = self._receiver.workdir = os.getcwd()
        rebasing.literals.update({text: cwd + rest for text, rest in self._manifest["literals"].items()})

    def load(self, with_entropy: bool = True) -> None:
        """Binds the kernel's values. Rank 0 also records their state, to find changes later.

        `with_entropy` continues the kernel's unseeded generators too.
        """
        for name in self._manifest["submodules"]:
            when_imported(name.partition(".")[0], functools.partial(import_if_possible, name))
        for name in self._manifest["modules"]:
            import_if_possible(name)
        loaded: dict[str, Any] = {}
        memo: dict[int, Any] = {}
        if (self._bundle / VALUES).is_dir():
            from ..graph.archive import Archive

            archive = Archive.open(self._bundle / VALUES)
            loaded = archive.load(VALUES, self._receiver)
            self._unbound = {name: loaded.pop(name) for name in list(loaded) if name.startswith("<")}
            memo = archive.unpickler.memo.copy() if self._rank == 0 else {}
        # Restore these last, so that loading neither advances the random state nor runs under the settings.
        library_settings.restore(self._manifest["settings"])
        if with_entropy and (self._bundle / ENTROPY).exists():
            library_settings.restore(json.loads((self._bundle / ENTROPY).read_bytes()))
        self._recorder = Recorder(self._receiver, self._manifest, self._bundle / VALUES, self._rank)
        self._recorder.start(loaded, self._unbound, memo)

    def run(self) -> None:
        getattr(self, f"_run_{self._program['kind']}")()

    def save_results(self, folder: Path, secrets: Mapping[str, str], is_cut_short: bool = False) -> None:
        """Saves the variables that the code has changed so far to `folder`."""
        self._recorder.save(folder, secrets, is_cut_short)

    def _run_cell(self) -> None:
        path = self._bundle / self._program["file"]
        linecache.getlines(str(path))  # so that a class's statement can be found when results are saved
        tree = ast.parse(path.read_text(encoding="utf-8"), str(path))
        self._recorder.imports = [
            each for each in ast.walk(tree) if isinstance(each, (ast.Import, ast.ImportFrom))
        ]
        last = tree.body[-1] if tree.body else None
        flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT | self._program["flags"]
        parts: dict[str, Any] = {"exec": tree}
        if isinstance(last, ast.Expr) and self._program["shows_value"]:
            tree.body.pop()
            parts["eval"] = ast.Expression(last.value)
        steps = [compile(part, str(path), mode, flags, dont_inherit=True) for mode, part in parts.items()]
        with self._shell.at_end_of_cell:
            value = _evaluate(list(map(rebasing.rebased, steps)), self.namespace)
            # Showing a model's output may gather it, which takes all ranks of a distributed job.
            if value is not None and (self._rank == 0 or state.is_in_step()):
                display(value)

    def _run_call(self) -> None:
        if self._program["file"]:
            self.namespace["__file__"] = os.path.abspath(self._program["file"])
        function, args = self._unbound[CALL]
        value = function(*args, **self._sweep_values.keywords)
        if isinstance(value, CoroutineType):
            import asyncio

            value = asyncio.run(value)
        self.namespace[RETURNED] = value

    def _run_script(self) -> None:
        path = self._root / self._program["file"]
        sys.argv[0], self.namespace["__file__"] = os.path.relpath(path), str(path)
        exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), self.namespace)

    def _run_notebook(self) -> None:
        from . import notebook

        share_definitions(self._bundle)
        document, *cells = (self._bundle / name for name in self._program["files"])
        notebook.run(document, cells, self._main, self._program["name"] if self._rank == 0 else None)

    def _run_module(self) -> None:
        from importlib.util import find_spec

        name = self._program["name"]
        spec: Any = find_spec(name)
        if spec and spec.submodule_search_locations is not None:
            spec = find_spec(f"{name}.__main__")
        if spec is None:
            raise ModuleNotFoundError(
                f"There is no module {name} to run on this node. Add its package with --pip."
            )
        sys.argv[0] = spec.origin
        self.namespace.update(
            __file__=spec.origin, __spec__=spec, __package__=spec.parent, __loader__=spec.loader
        )
        exec(spec.loader.get_code(spec.name), self.namespace)


def _evaluate(steps: list[CodeType], namespace: dict[str, Any]) -> Any:
    """Runs the steps, in one event loop if any of them awaits, and returns the last one's value."""
    coroutine_flag = 0x80
    if not any(step.co_flags & coroutine_flag for step in steps):
        return [eval(step, namespace) for step in steps][-1]
    import asyncio

    async def in_turn() -> Any:
        for step in steps:
            value = eval(step, namespace)
            if step.co_flags & coroutine_flag:
                value = await value
        return value

    return asyncio.run(in_turn())


def _preload(libraries: Sequence[str]) -> None:
    """Imports the framework and hides its objects from the garbage collector.

    torch makes a million objects that live as long as the process. Scanning them during the import and at
    exit takes a third of a short job's time. This must run before any object of the user's exists, since
    frozen objects are never collected.
    """
    if libraries:
        atexit.register(_flush_at_exit)  # registered first, so that it runs last
        with gc_paused(), suppress(Exception):  # a failed import fails again in the user's own line
            for name in libraries:
                __import__(name)
            gc.freeze()


def _flush_at_exit() -> None:
    """Finishes open files and progress bars, since a frozen object may keep the job's globals alive."""
    objects, progress_bar = gc.get_objects(), getattr(sys.modules.get("tqdm.std"), "tqdm", ())
    # An open bar would be closed after its module is gone, and print a traceback.
    for bar in [each for each in objects if issubclass(type(each), progress_bar)] if progress_bar else ():
        with suppress(Exception):
            bar.close()
    for file in [each for each in objects if type(each) in _WRITERS]:
        with suppress(OSError, ValueError):  # the file is closed
            file.flush()
            gc.unfreeze()  # so that a compressed file is collected, and writes its trailer
