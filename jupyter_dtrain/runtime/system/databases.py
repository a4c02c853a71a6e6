"""Copies and compares SQLite files that are in use, and so have part of their content in a log beside them.

Such a file is only ever opened through SQLite, since closing it any other way drops this process's locks.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import zip_longest
from pathlib import Path
from typing import Any

from .files import copy_file

LOGS = ("-wal", "-journal")
_HEADER = b"SQLite format 3\0"
_LOG_STARTS = (b"\x37\x7f\x06", b"\xd9\xd5\x05", b"\0\0\0", b"")
_COUNTERS = (slice(24, 28), slice(40, 44), slice(92, 100))  # header bytes that a backup resets
_SECONDS_TO_WAIT = 5
_BUSY, _LOCKED = 5, 6


def is_log(path: str | Path) -> bool:
    try:
        with open(path, "rb") as file:
            return file.read(3) in _LOG_STARTS
    except OSError:
        return False


def is_in_use(path: Path) -> bool:
    real = os.path.realpath(path) if os.path.islink(path) else path
    return any(is_log(f"{real}{ending}") for ending in LOGS)


def is_companion(path: Path) -> bool:
    """Tells whether this is the log or index of a database in use. A copy of the database doesn't need it."""
    name, _, ending = str(path).rpartition("-")
    return f"-{ending}" in (*LOGS, "-shm") and os.path.isfile(name) and is_in_use(Path(name))


def changed_at(path: Path) -> int:
    """Returns the time of the last change to a file, or to its write-ahead log."""
    log = Path(f"{path}-wal")
    return max(each.lstat().st_ctime_ns for each in (path, log) if each is path or _size(each))


def size_with_log(path: Path) -> int:
    return path.stat().st_size + _size(Path(f"{path}-wal"))


def copy_with_log(source: Path, target: Path) -> None:
    """Copies any file. The copy of a database in use includes all that has been committed to its log."""
    back_up(source, target) if is_in_use(source) else copy_file(source, target)


def back_up(source: Path, target: Path) -> None:
    """Replaces the content of `target` with that of `source`. Open connections to `target` see the change."""

    def give_up_if_locked(status: int, *pages: int) -> None:
        if status in (_BUSY, _LOCKED):  # Python would try for ever
            raise OSError("database is locked")

    with _connected(source, "rw") as original, _connected(target, "rwc") as copy:
        original.backup(copy, progress=give_up_if_locked)
        copy.execute("PRAGMA wal_checkpoint")


def text_in(path: Path, most: int) -> bytes:
    """Returns about the first `most` bytes of the values in the database's tables."""
    text = bytearray()
    with _connected(path, "rw") as connection:
        connection.text_factory = lambda data: data.decode(errors="replace")
        tables = connection.execute("SELECT name FROM sqlite_master WHERE type = 'table' AND rootpage")
        for (table,) in tables.fetchall():
            for row in connection.execute('SELECT * FROM "{}"'.format(table.replace('"', '""'))):
                text += "\n".join(["", *map(str, row)]).encode()
                if len(text) > most:
                    return bytes(text)
    return bytes(text)


def is_database(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    if is_in_use(path):
        return True
    with open(path, "rb") as file:
        return file.read(len(_HEADER)) == _HEADER


def are_equal(one: Path, other: Path) -> bool:
    """Tells whether two databases have the same pages, whether those are in the file or in its log."""
    return all(first == second for first, second in zip_longest(_content(one), _content(other)))


@contextmanager
def joined(database: Path, logs: dict[str, Path]) -> Iterator[Path]:
    """Yields a temporary copy of the database with these logs applied. `logs` is keyed by their suffixes."""
    with tempfile.TemporaryDirectory() as folder:
        for ending, file in {"": database, **logs}.items():
            copy_file(file, copy := Path(folder, f"parts{ending}"))
            copy.chmod(0o600)
        back_up(Path(folder, "parts"), whole := Path(folder, "whole"))
        yield whole


def _content(path: Path) -> Iterator[bytes]:
    if is_in_use(path):
        with tempfile.TemporaryDirectory() as folder:
            back_up(path, copy := Path(folder, "copy"))
            yield from _content(copy)
        return
    with open(path, "rb") as file:
        header = bytearray(file.read(100))
        for counter in _COUNTERS:
            header[counter] = bytes(len(header[counter]))
        yield bytes(header)
        yield from iter(lambda: file.read(1 << 20), b"")


def _size(path: Path) -> int:
    return os.path.getsize(path) if os.path.isfile(path) else 0


@contextmanager
def _connected(path: Path, mode: str) -> Iterator[Any]:
    import sqlite3

    try:
        address = f"{path.absolute().as_uri()}?mode={mode}"
        with closing(sqlite3.connect(address, _SECONDS_TO_WAIT, uri=True)) as connection:
            yield connection
    except sqlite3.Error as error:
        raise OSError(str(error)) from None
