"""Stands in for IPython in a job: `display`, and a `get_ipython()` that runs `!` lines and simple magics."""

from __future__ import annotations

import builtins
import functools
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

from ...errors import DTrainError
from ..system.import_hooks import when_imported

LINE_MAGICS = ("time", "env", "set_env", "cd", "pwd", "matplotlib")
EXPANSION = re.compile(r"\{\{|\}\}|\$\$|\{([^{}]+)\}|\$([A-Za-z_][\w.]*)(?=(?:[^']*'[^']*')*[^']*$)")
_BASH = "/bin/bash" if os.path.exists("/bin/bash") else None


class Lines(list[str]):
    """Holds the result of `lines = !command`, in place of IPython's SList."""

    @property
    def n(self) -> str:
        return "\n".join(self)

    @property
    def s(self) -> str:
        return " ".join(self)


class Shell:
    def __init__(self) -> None:
        self.at_end_of_cell = ExitStack()

    def system(self, command: str) -> None:
        import subprocess

        caller = sys._getframe(1)
        sys.stdout.flush()
        caller.f_globals["_exit_code"] = subprocess.call(
            _expand(command, caller), shell=True, executable=_BASH
        )

    def getoutput(self, command: str) -> Lines:
        import subprocess

        command = _expand(command, sys._getframe(1))
        done = subprocess.run(
            command, shell=True, executable=_BASH, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        return Lines(done.stdout.decode(errors="replace").splitlines())

    def run_line_magic(self, name: str, line: str) -> Any:
        caller = sys._getframe(1)
        if name not in LINE_MAGICS:
            raise DTrainError(f"%{name} needs IPython, which a job doesn't have. Use it in another cell.")
        if name == "time":
            with self.timed():
                return _evaluate(line, caller)
        line = _expand(line, caller).strip()
        if name == "cd":
            os.chdir(os.path.expanduser(line.strip("'\"") or "~"))
        elif name.endswith("env"):
            variable, *value = re.split(r"\s*=\s*|\s+", line, maxsplit=1)
            if not value:
                return os.environ[variable] if variable else dict(os.environ)
            os.environ[variable] = value[0]
        return os.getcwd() if name == "pwd" else None

    @contextmanager
    def timed(self) -> Iterator[None]:
        wall, processor = time.perf_counter(), time.process_time()
        yield
        print(
            f"CPU time {time.process_time() - processor:.3g} s, wall time {time.perf_counter() - wall:.3g} s"
        )

    def time(self, expression: Callable[[], Any]) -> Any:
        with self.timed():
            return expression()

    def time_cell(self) -> None:
        self.at_end_of_cell.enter_context(self.timed())


def install_notebook_builtins(bundle: Path) -> Shell:
    """Provides what notebook code takes for granted: `display`, `get_ipython`, and Hydra's search path."""
    shell = Shell()
    vars(builtins).update(display=display, get_ipython=lambda: shell)
    when_imported("hydra._internal.utils", functools.partial(_patch_hydra, os.getcwd(), bundle / "cells"))
    return shell


def display(*objects: object, **options: object) -> None:
    from .display import display  # only a job that displays something pays for the import

    display(*objects, **options)


def _evaluate(code: str, frame: FrameType) -> Any:
    try:
        compiled = compile(code, "<timed>", "eval")
    except SyntaxError:
        compiled = compile(code, "<timed>", "exec")
    return eval(compiled, frame.f_globals, frame.f_locals)


def _expand(line: str, frame: FrameType) -> str:
    """Fills in `{expression}` and `$name`. As in IPython, any failure leaves the whole line unchanged."""

    def value(found: re.Match[str]) -> str:
        expression = found[1] or found[2]
        return str(eval(expression, frame.f_globals, frame.f_locals)) if expression else found[0][0]

    try:
        return EXPANSION.sub(value, line)
    except Exception:
        return line


def _patch_hydra(notebook_folder: str, cells: Path, utils: Any) -> None:
    """Makes Hydra look for a cell's `config_path` in the notebook's folder, not beside the cell's file."""
    original = utils.compute_search_path_dir

    def compute_search_path_dir(calling_file: str | None, *args: Any, **options: Any) -> Any:
        if calling_file and Path(calling_file).parent == cells:
            calling_file = os.path.join(notebook_folder, "notebook.ipynb")
        return original(calling_file, *args, **options)

    utils.compute_search_path_dir = compute_search_path_dir
