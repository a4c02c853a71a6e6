"""Sends a closed file as a closed file of the same name and mode, and refuses an open one."""

from __future__ import annotations

import io
import os
import threading
from typing import Any

from ..reduction import Invoke, Reduction, Unsendable, new_instance

_IN_MEMORY = (io.BytesIO, io.StringIO)
_BUFFERED = (io.BufferedReader, io.BufferedWriter, io.BufferedRandom)
_CODECS = ("compress", "_compressor", "_buffer")  # a compressed file keeps these after closing


def reduce_file(sender: object, file: Any) -> Reduction:
    cls = type(file)
    if cls.__module__ in ("gzip", "bz2", "lzma") and file.closed:
        state = {name: None if name in _CODECS else each for name, each in vars(file).items()}
        return new_instance, (cls,), state
    if cls in _IN_MEMORY and file.closed:
        return _closed_in_memory, (cls,)
    if cls in _IN_MEMORY or not cls.__module__.startswith("_io"):
        return NotImplemented
    if not file.closed:
        use = "writing" if file.writable() else "reading"
        raise Unsendable(f"a file open for {use}", "Open it inside the cell.")
    text = (file.encoding, file.errors) if cls is io.TextIOWrapper else None
    binary = file.buffer if text else file
    raw = binary.raw if isinstance(binary, _BUFFERED) else binary
    mode = raw.mode if isinstance(raw, io.FileIO) else "rb+"
    return _closed, (getattr(raw, "name", None), mode, cls is not io.FileIO, text, vars(file))


def reduce_zip_file(sender: object, archive: Any) -> Reduction:
    if archive.fp is not None:
        raise Unsendable("an open zip file", "Open it inside the cell.")
    return new_instance, (type(archive),), {**vars(archive), "_lock": Invoke(threading.RLock)}


def _closed(name: Any, mode: str, is_buffered: bool, text: Any, attributes: dict[str, Any]) -> Any:
    def opener(path: object, flags: int) -> int:
        return os.open(os.devnull, os.O_RDWR)

    with open(os.devnull, mode, buffering=-1 if is_buffered else 0, opener=opener) as binary:
        vars(getattr(binary, "raw", binary))["name"] = name
        file = io.TextIOWrapper(binary, *text) if text else binary
    vars(file).update(attributes)
    return file


def _closed_in_memory(cls: Any) -> Any:
    with cls() as file:
        return file
