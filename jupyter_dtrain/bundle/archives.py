"""Writes reproducible tar archives, which depend only on their files' names, contents and executable bits."""

from __future__ import annotations

import gzip
import os
import tarfile
from collections.abc import Iterable
from pathlib import Path
from typing import IO

_TIME = 946_684_800  # 2000-01-01, since a wheel can't hold a date before 1980


def members(folder: Path) -> list[tuple[str, Path]]:
    """Returns everything in a folder but `__pycache__`, as pairs of a relative name and a path."""
    paths = (
        path for path in sorted(folder.rglob("*")) if "__pycache__" not in path.relative_to(folder).parts
    )
    return [(str(path.relative_to(folder)), path) for path in paths]


def write_tar(members: Iterable[tuple[str, Path]], output: IO[bytes] | gzip.GzipFile) -> None:
    """Writes an archive in which any user can read every file, because a container may run as any user."""
    with tarfile.open(fileobj=output, mode="w|", format=tarfile.PAX_FORMAT, bufsize=1 << 20) as archive:
        for name, path in members:
            entry = tarfile.TarInfo(name)
            entry.mtime, entry.mode = _TIME, 0o755 if path.stat().st_mode & 0o100 else 0o644
            if path.is_dir():
                entry.type = tarfile.DIRTYPE
                archive.addfile(entry)
            else:
                entry.size = os.path.getsize(path)
                with path.open("rb") as file:
                    archive.addfile(entry, file)


def compressed(output: IO[bytes]) -> gzip.GzipFile:
    """Wraps a stream in fast gzip. Most of a job's bytes are weights, which no higher level shrinks."""
    return gzip.GzipFile(filename="", mode="wb", fileobj=output, compresslevel=1, mtime=0)
