"""Inspects `checkpoint_dir()` from outside the ranks: lists its files, and finds those being written."""

from __future__ import annotations

import contextlib
import os
import stat
from pathlib import Path
from typing import NamedTuple

from ..system.machine import process_status

CAN_SEE_WRITERS = os.path.isdir("/proc/self/fdinfo")
MOST_FILES = 100_000
_EXITING = 4  # PF_EXITING, among a process's flags


class Stamp(NamedTuple):
    """Holds the facts of `stat` that change whenever the file does."""

    size: int
    mtime_ns: int
    ctime_ns: int
    inode: int
    mode: int

    @classmethod
    def of(cls, facts: os.stat_result) -> Stamp:
        return cls(facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns, facts.st_ino, facts.st_mode)

    @property
    def is_link(self) -> bool:
        return stat.S_ISLNK(self.mode)


State = dict[str, Stamp]  # files and links, by path within the folder


def state_of(folder: Path, most: float = MOST_FILES) -> State:
    """Returns the stamp of each file and link in the folder. Stops once it has more than `most`."""
    state: State = {}
    below = [""]
    while below:
        prefix = below.pop()
        with contextlib.suppress(OSError), os.scandir(f"{folder}/{prefix}") as found:
            for each in found:
                with contextlib.suppress(FileNotFoundError):
                    facts = each.stat(follow_symlinks=False)
                    if stat.S_ISDIR(facts.st_mode):
                        below.append(f"{prefix}{each.name}/")
                    elif stat.S_ISREG(facts.st_mode) or stat.S_ISLNK(facts.st_mode):
                        state[prefix + each.name] = Stamp.of(facts)
                if len(state) > most:
                    return state
    return state


def open_for_writing(folder: Path) -> dict[str, bool]:
    """Returns the files that any process has open for writing, each with whether it is only appended to."""
    prefix = f"{os.path.realpath(folder)}/"
    found: dict[str, bool] = {}
    for pid in process_ids():
        with contextlib.suppress(OSError):  # the process is gone, or is another user's
            for descriptor in os.listdir(f"/proc/{pid}/fd"):
                with contextlib.suppress(OSError, IndexError):
                    if (target := os.readlink(f"/proc/{pid}/fd/{descriptor}")).startswith(prefix):
                        info = Path(f"/proc/{pid}/fdinfo/{descriptor}").read_text()
                        flags, name = int(info.partition("flags:")[2].split()[0], 8), target[len(prefix) :]
                        if flags & (os.O_WRONLY | os.O_RDWR) and os.path.exists(target):
                            found[name] = found.get(name, True) and bool(flags & os.O_APPEND)
    return found


def process_ids() -> list[str]:
    return [name for name in os.listdir("/proc") if name.isdigit()] if CAN_SEE_WRITERS else []


def is_dying(pid: int) -> bool:
    """Tells whether the process is exiting. It closes its files well before its parent sees the exit."""
    status = process_status(pid)
    return (status.state in "ZX" or bool(status.flags & _EXITING)) if status else CAN_SEE_WRITERS
