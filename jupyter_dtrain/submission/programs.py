"""Turns what the user has named (a function, a file, or a spec that names one) into a program."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .. import capture, context
from ..capture import Program
from ..client.backend_config import config_files
from ..errors import Refused
from ..spec import layers
from ..spec.values import suggest


def program_from(
    target: Any, arguments: Sequence[Any], parameters: Mapping[str, Any]
) -> tuple[Program, list[str]]:
    """Returns the program and its command line. A function gets its arguments as values instead."""
    is_notebook = isinstance(target, str | os.PathLike) and os.fspath(target).lower().endswith(".ipynb")
    if parameters and not is_notebook:
        raise Refused("Only a notebook file has parameters. Other programs take arguments.")
    if callable(target):
        return capture.Call(target, tuple(arguments)), []
    if not isinstance(target, str | os.PathLike):
        raise Refused(f"A job runs a function, a script or a notebook, not a {type(target).__name__}.")
    if layers.is_job_file(target):
        raise Refused(f"{target} describes a job, and is no program. Give it as --spec {target}.")
    path = Path(target).expanduser()
    if not os.path.isfile(path):
        neighbours = os.listdir(path.parent) if os.path.isdir(path.parent) else []
        close = suggest(str(path), (str(path.parent / name) for name in neighbours))
        raise Refused(f"{target}: no such file in {context.folder()}.{close or ' For a module, use -m.'}")
    program = capture.Notebook(path, parameters) if is_notebook else capture.Script(path)
    return program, [str(argument) for argument in arguments]


def program_of_spec(
    flags: layers.Layer, arguments: Sequence[Any], parameters: Mapping[str, Any], namespace: Mapping[str, Any]
) -> tuple[Program, list[str]] | None:
    """Returns the entry point of the opctl file in --spec, if any. `arguments` replace the file's own."""
    file = layers.job_file(flags, context.ipython_config(), config_files(), namespace)
    if not file:
        return None
    script, its_arguments = file.program()
    return program_from(os.path.relpath(script), arguments or its_arguments, parameters)
