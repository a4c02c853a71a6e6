"""The command line of our own helper processes."""

from __future__ import annotations

import os
import sys
from pathlib import Path


def command_for(module: str, *arguments: object, python: str = "", detached: bool = False) -> list[str]:
    """It calls the module's `main` with the arguments, and imports nothing from the working folder.

    A `detached` one forks first, so that whatever ends the kernel's process tree passes it by.
    """
    python = python or sys.executable
    # The kernel may have found this package by a path of its own. Another Python has its own copy.
    home = Path(__file__).parents[1] if python == sys.executable else os.devnull
    fork = "os.fork() and os._exit(0); " * detached
    code = (
        f"import os, sys; {fork}sys.path.append(sys.argv[1]); from {module} import main; main(*sys.argv[2:])"
    )
    return [python, "-P", "-c", code, *map(str, (home, *arguments))]
