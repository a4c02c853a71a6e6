"""What a job runs, from what a user has named: a function or a file."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .. import capture
from ..errors import Refused
from ..spec.values import suggest
from .plan import Program


def program_from(target: Any, arguments: Sequence[Any]) -> tuple[Program, list[str]]:
    """The program, and its command line: a function takes its arguments as they are, and has none."""
    if callable(target):
        return capture.Call(target, tuple(arguments)), []
    if not isinstance(target, str | os.PathLike):
        raise Refused(f"A job runs a function or a script, not a {type(target).__name__}.")
    path = Path(target).expanduser()
    if not os.path.isfile(path):
        neighbours = os.listdir(path.parent) if os.path.isdir(path.parent) else []
        close = suggest(str(path), (str(path.parent / name) for name in neighbours))
        raise Refused(f"{target}: no such file in {os.getcwd()}.{close or ' For a module, use -m.'}")
    return capture.Script(path), [str(argument) for argument in arguments]
