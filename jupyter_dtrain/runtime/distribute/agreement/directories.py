"""Sorts the entries of directories when the ranks are on several machines, whose disks may order them apart.

On one machine the order is left as it is, since the kernel may have seen that order.
"""

from __future__ import annotations

import operator
import os
import sys
from collections.abc import Callable
from typing import Any

from .replacing import Replacement

# Classes that keep the functions from the time of their import, in some versions of Python.
_HOLDERS = (("pathlib", "_NormalAccessor"), ("glob", "_StringGlobber"))


class _SortedEntries:
    """Stands in for what `os.scandir` returns."""

    def __init__(self, scandir: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        with scandir(*args, **kwargs) as entries:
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
    has_one_node = os.environ.get("LOCAL_WORLD_SIZE") == os.environ["DTRAIN_WORLD_SIZE"]
    if has_one_node or os.environ["MASTER_ADDR"] == "127.0.0.1":
        return
    for name, handle in (("listdir", _sorted_names), ("scandir", _SortedEntries)):
        replacement = Replacement("os", name, handle)
        for module, cls in _HOLDERS:
            if hasattr(holder := getattr(sys.modules.get(module), cls, None), name):
                setattr(holder, name, replacement)


def _sorted_names(listdir: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Any]:
    return sorted(listdir(*args, **kwargs))
