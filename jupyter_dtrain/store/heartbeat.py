"""Records that a follower is alive. Its lock is not enough, since hosts may share a home but not locks."""

from __future__ import annotations

import contextlib
import json
import math
import os
import signal
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from ..runtime.system.files import write_atomically
from .job_folder import JobFolder

_INTERVAL = 5
_STALE_AFTER = 60


@dataclass(frozen=True)
class ProcessIdentity:
    """Identifies one process uniquely, although pids are reused."""

    host: str
    boot: str
    pid: int
    started: str

    @classmethod
    def of(cls, pid: int) -> ProcessIdentity:
        fields = _read(f"/proc/{pid}/stat").rpartition(")")[2].split()
        return cls(os.uname().nodename, _read("/proc/sys/kernel/random/boot_id"), pid, "".join(fields[19:20]))


def wall_clock_offset() -> float:
    """Returns a value that is equal in all processes of a machine, and changes when its clock is stepped."""
    return time.time() - time.monotonic()


def start(folder: JobFolder) -> None:
    identity, recorded = vars(ProcessIdentity.of(os.getpid())), math.inf

    def beat() -> None:
        nonlocal recorded
        with contextlib.suppress(OSError):
            if abs((offset := wall_clock_offset()) - recorded) > 1:
                write_atomically(folder.heartbeat, json.dumps({**identity, "clock_offset": offset}))
                recorded = offset
        with contextlib.suppress(OSError):  # unlike a write, this works on a full disk
            os.utime(folder.heartbeat)

    def keep_beating() -> None:
        while True:
            time.sleep(_INTERVAL)
            beat()

    beat()
    threading.Thread(target=keep_beating, daemon=True).start()


def beats_elsewhere(folder: JobFolder) -> bool:
    identity, fresh = _last_beat(folder)
    return fresh and identity is not None and identity.host != os.uname().nodename


def end_if_frozen(folder: JobFolder) -> None:
    """Kills a follower that holds the lock but has stopped beating, so that another can take over."""
    identity, fresh = _last_beat(folder)
    if not fresh and identity and identity.started and identity == ProcessIdentity.of(identity.pid):
        with contextlib.suppress(OSError):
            os.kill(identity.pid, signal.SIGKILL)


def _last_beat(folder: JobFolder) -> tuple[ProcessIdentity | None, bool]:
    try:
        with folder.heartbeat.open("rb") as file:
            age, saved = time.time() - os.fstat(file.fileno()).st_mtime, json.load(file)
        offset, identity = saved.pop("clock_offset", None), ProcessIdentity(**saved)
        if offset is not None and identity.host == os.uname().nodename:
            age -= wall_clock_offset() - offset  # a step of the clock, as after a sleep, doesn't count
        return identity, age < _STALE_AFTER
    except (OSError, ValueError, TypeError, AttributeError):
        return None, False


def _read(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace").strip()
    except OSError:
        return ""
