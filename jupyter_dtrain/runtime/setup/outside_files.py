"""Finds the files that a job wrote outside its folder, which would be lost with the node."""

from __future__ import annotations

import glob
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..system.files import files_under

_MOST_FILES = 1_000_000  # that are looked at, under one name


def written_elsewhere(
    patterns: Iterable[str], since: int, own: Path, home: Path
) -> Iterator[tuple[Path, Path]]:
    """Yields each one's name among the artifacts, and its path. `own` is the node's folder."""
    for pattern in patterns:
        parts = (f"{home}{pattern[1:]}" if pattern.startswith("~") else pattern).split("*")
        for match in map(Path, glob.iglob("*".join(map(glob.escape, parts)))):
            if not own.is_relative_to(match) and not home.is_relative_to(match):
                for path in changed_since(match, since):
                    is_at_home = pattern.startswith("~") and path.is_relative_to(home)
                    yield (
                        Path("_home", path.relative_to(home))
                        if is_at_home
                        else Path("_root", *path.parts[1:]),
                        path,
                    )


def changed_since(place: Path, since: int) -> Iterator[Path]:
    """Yields the files at or under `place` that were changed after that time, by their disk's clock."""
    for path in itertools.islice(files_under(place), _MOST_FILES) if place.is_dir() else [place]:
        if not path.is_symlink() and path.is_file() and path.stat().st_ctime_ns > since:
            yield path
