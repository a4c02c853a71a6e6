"""Many requests at once, with their progress, and a quick stop at the first error or an interrupt."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
Progress = Callable[[int, int], object]  # bytes done, skipped ones included, and bytes in all

_TICK_SECONDS = 0.2


@dataclass(frozen=True)
class Transferred:
    copied: int  # files
    skipped: int  # files that were there already
    bytes: int  # in those that were copied
    beside: dict[str, str] = field(default_factory=dict)  # paths that were taken, and those used instead


class _Stopped(Exception):
    """Unwinds a worker whose work is no longer wanted."""


class TransferPool:
    """Threads that work on one task. Progress is reported in the thread that made the crew."""

    def __init__(self, total: int = 0, progress: Progress | None = None) -> None:
        self._done, self._total, self._progress = 0, total, progress
        self._owner = threading.current_thread()
        self._lock = threading.Lock()
        self._failures: list[BaseException] = []

    def advance(self, size: int) -> None:
        """Count bytes as done. This is also where a worker is stopped."""
        with self._lock:
            self._done += size
        if self._failures:
            raise _Stopped

    def map(self, work: Callable[[Item], Result], items: Sequence[Item], width: int = 8) -> list[Result]:
        """Results are in the order of the items. A worker may call this too."""
        results: list[Any] = [None] * len(items)
        turns = iter(range(len(items)))  # shared, as a future for each of a million files would be heavy

        def serve() -> None:
            try:
                for turn in turns:
                    self.advance(0)
                    results[turn] = work(items[turn])
            except Exception as error:
                self._failures.append(error)

        with ThreadPoolExecutor(width) as pool:
            try:
                workers = [pool.submit(serve) for _ in items[:width]]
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
    """None stands for a file that was skipped."""
    sizes = [size for size in copied_sizes if size is not None]
    return Transferred(len(sizes), len(copied_sizes) - len(sizes), sum(sizes))
