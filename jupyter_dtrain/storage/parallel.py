"""Runs many requests in threads, reports their progress, and stops them at the first error or interrupt."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
Progress = Callable[[int, int], object]  # called with the bytes done or skipped, and the total

_TICK_SECONDS = 0.2


@dataclass(frozen=True)
class Transferred:
    copied: int  # the number of files copied
    skipped: int  # the number of files that were there already
    bytes: int  # the total size of the copied files
    beside: dict[str, str] = field(default_factory=dict)  # for each occupied path, the path used instead


class _TransferAborted(Exception):
    """Raised in a worker to stop it, once another has failed."""


class TransferPool:
    """Runs one transfer in threads. Progress is reported in the thread that created the pool."""

    def __init__(self, total: int = 0, progress: Progress | None = None) -> None:
        self._done, self._total, self._progress = 0, total, progress
        self._owner = threading.current_thread()
        self._lock = threading.Lock()
        self._failures: list[BaseException] = []

    def advance(self, size: int) -> None:
        """Counts bytes as done. Raises `_TransferAborted` in the calling worker if another has failed."""
        with self._lock:
            self._done += size
        if self._failures:
            raise _TransferAborted

    def map(self, work: Callable[[Item], Result], items: Sequence[Item], width: int = 8) -> list[Result]:
        """Returns the result of `work` for each item, in order. A worker may call this too."""
        results: list[Any] = [None] * len(items)
        indexes = iter(range(len(items)))  # shared: a future for each of a million files would be heavy

        def serve() -> None:
            try:
                for index in indexes:
                    self.advance(0)
                    results[index] = work(items[index])
            except Exception as error:
                self._failures.append(error)

        with ThreadPoolExecutor(width) as threads:
            try:
                workers = [threads.submit(serve) for _ in items[:width]]
                while wait(workers, _TICK_SECONDS).not_done:
                    self._report()
            except BaseException as error:
                self._failures.append(error)
                raise
        if self._failures:
            raise self._failures[0]
        self._report()
        return results

    def _report(self) -> None:
        if self._progress and threading.current_thread() is self._owner:
            self._progress(min(self._done, self._total), self._total)


def summed(copied_sizes: Sequence[int | None]) -> Transferred:
    """Totals a transfer from each file's size, where None stands for a file that was skipped."""
    sizes = [size for size in copied_sizes if size is not None]
    return Transferred(len(sizes), len(copied_sizes) - len(sizes), sum(sizes))
