"""Prepares a rank's `multiprocessing` children: sends them the cell's definitions, and buffers lines."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from types import FunctionType
from typing import Any

from ..graph import rebasing
from ..graph.reduction import Invoke, Receiver
from ..system.import_hooks import when_imported
from .ipython_stub import install_notebook_builtins

# A child loads its preparation data before it has the parent's path, so it can't import this module until
# one of these scripts has set the path.
_LOAD_DEFINITIONS = f"""
import sys
sys.path[:] = path
from {__name__} import load_definitions
load_definitions(*snapshot)
"""
_BUFFER_LINES = f"""
import contextlib, sys
sys.path[:] = path
with contextlib.suppress(ImportError):  # the code has replaced its path
    from {__name__} import buffer_lines, buffer_lines_in_children
    buffer_lines()
    buffer_lines_in_children()
"""


def share_definitions(bundle: Path) -> None:
    """Sends the cell's definitions to spawned children, which would look for them in a main file."""

    def with_definitions(data: dict[str, Any]) -> dict[str, Any]:
        arguments = {"path": data["sys_path"], "snapshot": (str(bundle), rebasing.literals, *_snapshot())}
        kept = {key: value for key, value in data.items() if not key.startswith("init_main_")}
        return {**kept, "definitions": Invoke(exec, _LOAD_DEFINITIONS, arguments)}

    _amend_preparation_data(with_definitions)


def buffer_lines_in_children() -> None:
    """Makes this process's children write whole lines, as they would on a terminal.

    A rank is unbuffered, so `print` writes each argument by itself. Its children share its pipe, and two that
    printed at once would mix their words.
    """
    os.register_at_fork(before=_flush, after_in_child=buffer_lines)
    _amend_preparation_data(
        lambda data: {**data, "buffer_lines": Invoke(exec, _BUFFER_LINES, {"path": data["sys_path"]})}
    )


def _amend_preparation_data(amend: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    """Passes the data that `multiprocessing` sends to each spawned child through `amend`."""

    def patch(spawn: Any) -> None:
        original = spawn.get_preparation_data
        spawn.get_preparation_data = lambda name: amend(original(name))

    when_imported("multiprocessing.spawn", patch)


def load_definitions(bundle: str, literals: dict[str, str], index: bytes, packs: list[bytearray]) -> None:
    """Runs in a spawned child: loads the parent's `_snapshot` into `__main__`."""
    from ..graph.archive import Archive

    install_notebook_builtins(Path(bundle))
    share_definitions(Path(bundle))
    rebasing.literals.update(literals)
    archive = Archive(index, lambda file: packs[int(file)])
    archive.load("main", Receiver(vars(sys.modules["__main__"]), Path(bundle)))


def _snapshot() -> tuple[bytes, list[bytearray]]:
    """Returns an archive of `__main__`'s functions and classes, with those of their globals that pickle."""
    from ..graph.archive import ArchiveLayout
    from ..graph.load_order import ValueSet
    from ..graph.sender import Sender

    namespace = vars(sys.modules["__main__"])
    values = ValueSet(Sender(namespace))
    for name, value in list(namespace.items()):
        is_definition = isinstance(value, (type, FunctionType)) or hasattr(type(value), "cache_info")
        if is_definition and value.__module__ == "__main__":
            values.add(name, value)
    layout = ArchiveLayout({"main": values.dump()})
    packs = [bytearray().join(pack.chunks()) for pack in layout.packs]
    return layout.index([str(number) for number in range(len(packs))]), packs


def buffer_lines() -> None:
    for stream in _unbuffered_streams():
        with suppress(OSError, ValueError):
            stream.reconfigure(line_buffering=True, write_through=False)


def _flush() -> None:
    """Flushes before a fork, or else both processes would write the same partial line."""
    for stream in _unbuffered_streams():
        with suppress(OSError, ValueError):
            stream.flush()


def _unbuffered_streams() -> Iterator[io.TextIOWrapper]:
    """Yields the standard streams that have no byte buffer. A fork could leave a buffer's lock held."""
    for stream in (sys.__stdout__, sys.__stderr__):
        if isinstance(stream, io.TextIOWrapper) and isinstance(stream.buffer, io.FileIO):
            yield stream
