"""Detects where this process runs: in a kernel, in IPython in a terminal, or as a plain script."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from .errors import Refused


@dataclass(frozen=True)
class Origin:
    """Describes where a job was submitted from."""

    folder: str
    notebook: str = ""  # only a label, since a rename makes the path stale
    cell_id: str = ""


def shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def namespace() -> dict[str, Any]:
    """Returns the notebook's variables, or those of the main script."""
    found: dict[str, Any] = shell().user_ns if shell() else vars(sys.modules["__main__"])
    return found


def in_kernel() -> bool:
    return getattr(shell(), "kernel", None) is not None


def headless() -> bool:
    """Returns whether nobody could see a job that continues in the background, as under papermill."""
    if in_kernel():
        return not _request().get("content", {}).get("allow_stdin", True)
    return not (sys.stdin and sys.stdin.isatty())


def print_to_kernels_console(line: str) -> None:
    """Writes to the terminal of whatever started the kernel, such as papermill, and not to the notebook."""
    for handler in getattr(getattr(shell().kernel, "log", None), "handlers", ()):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            print(line, file=handler.stream, flush=True)


def shows_background_updates() -> bool:
    return in_kernel() and not headless() and "google.colab" not in sys.modules


@contextlib.contextmanager
def interrupts_raised_at_once() -> Iterator[None]:
    """Makes SIGINT raise directly. A cell with `await` sends it to the event loop, which a wait blocks."""
    with contextlib.ExitStack() as stack:
        if in_kernel() and threading.current_thread() is threading.main_thread():
            previous = signal.signal(signal.SIGINT, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGINT, previous)
        yield


def cell_id() -> str:
    return str(_request().get("metadata", {}).get("cellId") or "")


def folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        raise Refused("The working folder has been deleted. Change to another, with cd or %cd.") from None


def origin() -> Origin:
    if not in_kernel():
        return Origin(folder())
    notebook = namespace().get("__vsc_ipynb_file__") or os.environ.get("JPY_SESSION_NAME", "")
    return Origin(folder(), str(notebook), cell_id())


def ipython_config() -> dict[str, Any]:
    """Returns what `%config DTrain.*` and IPython's configuration files have set."""
    return dict(shell().config.get("DTrain", {})) if shell() else {}


def _request() -> dict[str, Any]:
    return dict(shell().kernel.get_parent()) if in_kernel() else {}
