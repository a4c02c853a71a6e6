"""Measures the CPU time and memory of an agent's own processes, on a machine that others may share."""

from __future__ import annotations

import os
import resource
import sys
from typing import Any

from ..system import machine


class UsageSampler:
    def __init__(self) -> None:
        self._ours: dict[int, machine.ProcessStatus] = {}
        self._seen: set[tuple[int, int]] = set()  # by pid and inode, since pids are reused
        self._total = self._cpu_seconds = 0.0

    def read(self, *, search: bool = True) -> dict[str, Any]:
        """Returns the CPU and memory use, or {} without /proc. `search` first looks for new processes."""
        if not os.path.exists("/proc/self/stat"):
            return {}
        if search:
            self._find_new_processes()
        ended = self._refresh()
        limit, used = machine.memory()
        return {
            "cpu_seconds": self._count_cpu_seconds(ended),
            # Shared pages count once for each process, since finding them stalls a large process.
            "memory": min(used, sum(status.memory for status in self._ours.values())),
            "memory_limit": limit,
            "memory_free": limit - used,
        }

    def read_last(self, *, search: bool) -> dict[str, Any]:
        """Returns the final reading, with the CPU time and largest memory peak of ended processes."""
        reading = self.read(search=search) or {
            "cpu_seconds": self._count_cpu_seconds(_cpu_seconds_of_ended_children()),
            "memory": 0,
            "memory_limit": machine.memory()[0],
        }
        unit = 1 if sys.platform == "darwin" else 1024
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * unit
        return {**reading, "memory": max(reading["memory"], peak)}

    def _refresh(self) -> float:
        """Updates our processes' status, and returns the CPU time of ended children, counting none twice."""
        while True:
            ended = _cpu_seconds_of_ended_children()
            self._ours = {pid: status for pid in self._ours if (status := machine.process_status(pid))}
            if ended == _cpu_seconds_of_ended_children():
                return ended

    def _find_new_processes(self) -> None:
        """Adds our new descendants. Any other process is read only once, to stay cheap on a busy machine."""
        with os.scandir("/proc") as entries:
            present = {(int(entry.name), entry.inode()) for entry in entries if entry.name.isdigit()}
        new = {pid: status for pid, _ in present - self._seen if (status := machine.process_status(pid))}
        self._seen = present
        while ours := [pid for pid, status in new.items() if self._is_ours(status)]:
            self._ours.update({pid: new.pop(pid) for pid in ours})

    def _is_ours(self, status: machine.ProcessStatus) -> bool:
        return status.parent == os.getpid() or status.parent in self._ours or status.session in self._ours

    def _count_cpu_seconds(self, ended: float) -> float:
        """Returns the CPU time so far. It never falls, even when an orphan ends and leaves the sum."""
        total = ended + sum(status.cpu_seconds for status in self._ours.values())
        self._cpu_seconds += max(0, total - self._total)
        self._total = total
        return round(self._cpu_seconds, 2)


def _cpu_seconds_of_ended_children() -> float:
    ended = resource.getrusage(resource.RUSAGE_CHILDREN)
    return ended.ru_utime + ended.ru_stime
