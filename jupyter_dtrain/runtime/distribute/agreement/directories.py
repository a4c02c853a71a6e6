"""Sorts the entries of a directory where the ranks might otherwise list them in different orders.

Elsewhere the order is left as it is, since the kernel may have seen that order.
"""

from __future__ import annotations

import functools
import operator
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..patching import Replacement

# Classes that keep the functions from the time of their import, in some versions of Python.
_HOLDERS = (("pathlib", "_NormalAccessor"), ("glob", "_StringGlobber"))


class _SortedEntries:
    """Iterates over a directory's entries by name, in place of what `os.scandir` returns."""

    def __init__(self, scandir: Callable[..., Any], path: Any) -> None:
        with scandir(path) as entries:
            self._entries = iter(sorted(entries, key=operator.attrgetter("name")))

    def __iter__(self) -> _SortedEntries:
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def __enter__(self) -> _SortedEntries:
        return self

    def close(self, *_: object) -> None:
        self._entries = iter(())

    __exit__ = close


def start() -> None:
    """Sorts all listings on several machines. On one, it sorts the rank's own folder if that is needed."""
    has_one_node = os.environ.get("LOCAL_WORLD_SIZE") == os.environ["DTRAIN_WORLD_SIZE"]
    if not (has_one_node or os.environ["MASTER_ADDR"] == "127.0.0.1"):
        _sort(lambda path: True)
        return
    from ..effects import places

    if _order_follows_creation(places.own_folder / "probe"):  # so the ranks' copies of a folder may differ
        _sort(
            lambda path: (
                not isinstance(path, int) and places.is_own(f"{os.path.realpath(os.fsdecode(path))}/")
            )
        )


def _order_follows_creation(folder: Path) -> bool:
    """Tells whether the disk lists the same names in another order if they were made in another order."""
    orders = []
    for names in ("abcdefgh", "hgfedcba"):
        folder.mkdir(exist_ok=True)
        for name in names:
            (folder / name).touch()
        orders.append(os.listdir(folder))
        shutil.rmtree(folder)
    return orders[0] != orders[1]


def _sort(applies_to: Callable[[Any], bool]) -> None:
    """Makes `os.listdir` and `os.scandir` sort the entries of each path that `applies_to` accepts."""

    def handle(sort: Callable[..., Any], function: Callable[..., Any], /, path: Any = None) -> Any:
        return sort(function, path) if applies_to("." if path is None else path) else function(path)

    for name, sort in (("listdir", _sorted_names), ("scandir", _SortedEntries)):
        replacement = Replacement("os", name, functools.partial(handle, sort))
        for module, cls in _HOLDERS:
            if hasattr(holder := getattr(sys.modules.get(module), cls, None), name):
                setattr(holder, name, replacement)


def _sorted_names(listdir: Callable[..., Any], path: Any) -> list[Any]:
    return sorted(listdir(path))
