"""Has a rank's children write their output by the line, as they would on a terminal.

A rank is unbuffered, so `print` writes each argument by itself. Its children share its pipe, and two that
printed at once would mix their words.
"""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ..graph.parts import Invoke
from ..system.import_hooks import when_imported

_BOOTSTRAP = f"""
import contextlib, sys
sys.path[:] = path
with contextlib.suppress(ImportError):  # the code has replaced its path
    import {__name__} as whole_lines
    whole_lines.start_in_spawned()
"""


def start_in_children() -> None:
    os.register_at_fork(before=_flush, after_in_child=_buffer_lines)
    when_imported("multiprocessing.spawn", _tell_spawned)


def start_in_spawned() -> None:
    _buffer_lines()
    start_in_children()


def _tell_spawned(spawn: Any) -> None:
    original = spawn.get_preparation_data

    def get_preparation_data(name: str) -> dict[str, Any]:
        data = original(name)
        return {**data, "whole_lines": Invoke(exec, _BOOTSTRAP, {"path": data["sys_path"]})}

    spawn.get_preparation_data = get_preparation_data


def _buffer_lines() -> None:
    for stream in _unbuffered_streams():
        with suppress(OSError, ValueError):
            stream.reconfigure(line_buffering=True, write_through=False)


def _flush() -> None:
    """Or both sides of a fork would write the start of a line."""
    for stream in _unbuffered_streams():
        with suppress(OSError, ValueError):
            stream.flush()


def _unbuffered_streams() -> Iterator[io.TextIOWrapper]:
    """Those with no buffer beneath them, whose lock a fork could leave held."""
    for stream in (sys.__stdout__, sys.__stderr__):
        if isinstance(stream, io.TextIOWrapper) and isinstance(stream.buffer, io.FileIO):
            yield stream
