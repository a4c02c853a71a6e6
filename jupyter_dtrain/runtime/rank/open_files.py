"""Writes out what a process's open files still buffer, since a signal ends it without unwinding."""

from __future__ import annotations

import gc
import os
import stat
from contextlib import suppress
from typing import Any

from ..graph.parts import kinds_of

# By package and class name. A writer comes before those that it may write into.
_NEED_AN_ENDING = (  # their formats can't be read without what `close` writes
    *("pyarrow.ParquetWriter", "tarfile.TarFile", "zipfile._ZipWriteFile", "zipfile.ZipFile"),
    *("gzip.GzipFile", "bz2.BZ2File", "lzma.LZMAFile"),
)
_WRITERS = (
    *("logging.Handler", "torch.SummaryWriter", "h5py.File", "_io._TextIOBase"),
    *_NEED_AN_ENDING,
    "_io._IOBase",
)


def flush(is_final: bool = False) -> None:
    """Flushes every writer. If nothing more will be written, it also closes compressed files and archives."""
    for kind, writer in _writers():
        with suppress(Exception):  # it is closed, or was interrupted in the middle of a write
            if kind in _NEED_AN_ENDING:
                if is_final:
                    writer.close()
            elif not (kind.startswith("_io.") and _may_block(writer)):
                writer.flush()


def _may_block(file: Any) -> bool:
    """Tells whether it leads to a pipe, a socket or a device, whose reader may have stopped."""
    try:
        return not stat.S_ISREG(os.fstat(file.fileno()).st_mode)
    except OSError:  # it writes into another object, such as a zip file
        return False


def _writers() -> list[tuple[str, Any]]:
    objects = gc.get_objects()
    kinds = {}
    for cls in {id(type(each)): type(each) for each in objects}.values():  # a class may be unhashable
        if kind := next(filter(_WRITERS.__contains__, kinds_of(cls)), None):
            kinds[id(cls)] = kind
    found = [(kinds[id(type(each))], each) for each in objects if id(type(each)) in kinds]
    return sorted(found, key=lambda pair: _WRITERS.index(pair[0]))
