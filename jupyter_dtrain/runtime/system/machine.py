"""Reads the cores and memory that this process's container may use, and the status of a process."""

from __future__ import annotations

import contextlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_MEMORY_FILES = {  # by controller, which version 2 of cgroups does not name
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
_PAGE_CACHE = ("active_file", "inactive_file")


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def out_of_memory_kills() -> int:
    """Returns a count that rises whenever the system kills a process for lack of memory."""
    for counters in ("/sys/fs/cgroup/memory.events", "/proc/vmstat"):
        with contextlib.suppress(OSError):
            if found := re.search(r"^oom_kill (\d+)", Path(counters).read_text(), re.MULTILINE):
                return int(found[1])
    return 0


def memory() -> tuple[int, int]:
    """Returns the memory limit in bytes, and the bytes in use by any process that can't be reclaimed."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    found = [(total, total)]
    with contextlib.suppress(OSError):
        if available := _counter(Path("/proc/meminfo"), "MemAvailable:"):
            found = [(total, total - 1024 * available)]
        found += _memory_of_cgroups(Path("/proc/self/cgroup").read_text(), Path("/sys/fs/cgroup"))
    return min(found, key=lambda each: each[0])


def _memory_of_cgroups(membership: str, mount: Path) -> Iterator[tuple[int, int]]:
    """Yields the limit and use of this process's cgroup and of each above it, for either cgroup version."""
    for controller, path in re.findall(r"^\d+:(memory|):/(.*)", membership, re.MULTILINE):
        limit, usage, prefix = _MEMORY_FILES[controller]
        for group in (Path(path), *Path(path).parents):  # a container sees its own cgroup as the root
            folder = mount / controller / group
            with contextlib.suppress(OSError, ValueError):
                cache = sum(_counter(folder / "memory.stat", prefix + name) for name in _PAGE_CACHE)
                yield int((folder / limit).read_text()), max(0, int((folder / usage).read_text()) - cache)


def _counter(path: Path, name: str) -> int:
    found = re.search(rf"^{name} +(\d+)", path.read_text(), re.MULTILINE)
    return int(found[1]) if found else 0


class ProcessStatus(NamedTuple):
    state: str
    parent: int
    session: int
    flags: int
    cpu_seconds: float  # includes the children that the process has waited for
    memory: int  # resident, in bytes


def process_status(pid: int) -> ProcessStatus | None:
    """Returns the status from /proc, or None if the process is gone or there is no /proc."""
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            fields = file.read(4096).rpartition(b")")[2].split()
        seconds = sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")
        memory = int(fields[21]) * os.sysconf("SC_PAGE_SIZE")
        return ProcessStatus(
            fields[0].decode(), int(fields[1]), int(fields[3]), int(fields[6]), seconds, memory
        )
    except (OSError, IndexError):
        return None
