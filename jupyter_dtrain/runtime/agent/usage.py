"""The CPU time and memory of an agent's own processes, on a machine that it may share with others."""

from __future__ import annotations

import os
import resource
import sys
from typing import Any

from ..system import machine


class UsageSampler:
    def __init__(self) -> None:
        self._ours: dict[int, machine.ProcessStatus] = {}
        self._judged: set[tuple[int, int]] = set()  # by id and inode, since ids are used again
        self._total = self._cpu_seconds = 0.0

    def read(self, *, search: bool = True) -> dict[str, Any]:
        """Without /proc there are no figures."""
        if not os.path.exists("/proc/self/stat"):
            return {}
        if search:
            self._adopt_newcomers()
        ended = self._refresh()
        limit, used = machine.memory()
        return {
            "cpu_seconds": self._count_cpu_seconds(ended),
            # Shared pages count for each process, since telling them apart stalls a large one.
            "memory": min(used, sum(status.memory for status in self._ours.values())),
            "memory_limit": limit,
            "memory_free": limit - used,
        }

    def read_last(self, *, search: bool) -> dict[str, Any]:
        """Of processes that have ended, the system still knows the CPU time, and the peak of the largest."""
        reading = self.read(search=search) or {
            "cpu_seconds": self._count_cpu_seconds(_seconds_of_the_ended()),
            "memory": 0,
            "memory_limit": machine.memory()[0],
        }
        unit = 1 if sys.platform == "darwin" else 1024
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * unit
        return {**reading, "memory": max(reading["memory"], peak)}

    def _refresh(self) -> float:
        """Returns the CPU time of ended children. One that is reaped meanwhile must not count as both."""
        while True:
            ended = _seconds_of_the_ended()
            self._ours = {pid: status for pid in self._ours if (status := machine.process_status(pid))}
            if ended == _seconds_of_the_ended():
                return ended

    def _adopt_newcomers(self) -> None:
        """A stranger is looked at only once, so that many agents on a busy machine stay cheap."""
        with os.scandir("/proc") as entries:
            present = {(int(entry.name), entry.inode()) for entry in entries if entry.name.isdigit()}
        new = {pid: status for pid, _ in present - self._judged if (status := machine.process_status(pid))}
        self._judged = present
        while kin := [pid for pid, status in new.items() if self._is_kin(status)]:
            self._ours.update({pid: new.pop(pid) for pid in kin})

    def _is_kin(self, status: machine.ProcessStatus) -> bool:
        return status.parent == os.getpid() or status.parent in self._ours or status.session in self._ours

    def _count_cpu_seconds(self, ended: float) -> float:
        """It never falls, though an orphan takes its time with it when it ends."""
        total = ended + sum(status.cpu_seconds for status in self._ours.values())
        self._cpu_seconds += max(0, total - self._total)
        self._total = total
        return round(self._cpu_seconds, 2)


def _seconds_of_the_ended() -> float:
    ended = resource.getrusage(resource.RUSAGE_CHILDREN)
    return ended.ru_utime + ended.ru_stime
