"""Builds the command lines of our own helper processes, and starts detached processes."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path


def command_for(module: str, *arguments: object, python: str = "", detached: bool = False) -> list[str]:
    """Returns a command that calls the module's `main`, and imports nothing from the working folder.

    A `detached` command forks first, so that it survives when the kernel's process tree is killed.
    """
    python = python or sys.executable
    # The kernel may have found this package by a path of its own. Another Python has its own copy.
    home = Path(__file__).parents[1] if python == sys.executable else os.devnull
    fork = "os.fork() and os._exit(0); " * detached
    code = (
        f"import os, sys; {fork}sys.path.append(sys.argv[1]); from {module} import main; main(*sys.argv[2:])"
    )
    return [python, "-P", "-c", code, *map(str, (home, *arguments))]


def start_detached(
    command: Sequence[str],
    log: Path | int,
    *,
    env: Mapping[str, str] | None = None,
    input: bytes | None = None,
    pass_fds: Sequence[int] = (),
    cwd: Path | str | None = None,
) -> subprocess.Popen[bytes]:
    """Starts a process in its own session, so that no interrupt of ours reaches it. It appends to `log`.

    `log` may be a descriptor. Send secrets as `input`, since other users can read a command line.
    """
    with open(log, "ab", closefd=isinstance(log, Path)) as output:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL if input is None else subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=env,
            pass_fds=pass_fds,
            cwd=cwd,
            start_new_session=True,
        )
    if process.stdin and input is not None:
        with contextlib.suppress(BrokenPipeError), process.stdin:  # if it crashed, its log says why
            process.stdin.write(input)
    return process
