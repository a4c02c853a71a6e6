"""Makes sure that no process of a job outlives its agent, even if the agent is killed with SIGKILL.

The reaper is this file, run as a script. It reads a pipe that only the agent holds open. When that closes, it
kills the sessions that it was told of, every process that has the agent's mark, and their descendants.
"""

from __future__ import annotations

import os
import sys
import time

MARK_VARIABLE = "DTRAIN_LINEAGE"
_SIGKILL = 9
_GIVE_UP = 30  # seconds; a process stuck in the kernel can't be killed


def kill_marked(mark: str, sessions: frozenset[int] = frozenset()) -> None:
    """Kills the processes in `sessions` or with the variable `mark` ("NAME=value"), and their descendants."""
    if not os.path.isdir("/proc/self"):
        for session in sessions:
            _kill(-session)
        return
    deadline = time.monotonic() + _GIVE_UP
    while (pids := _find(mark.encode(), sessions)) and time.monotonic() < deadline:
        for pid in pids:
            _kill(pid)
        time.sleep(0.005)


def _find(mark: bytes, sessions: frozenset[int]) -> set[int]:
    found, parents = set(), {}
    for pid in (int(name) for name in os.listdir("/proc") if name.isdigit()):
        try:
            with open(f"/proc/{pid}/stat", "rb") as file:
                state, parent, _, session = file.read().rpartition(b")")[2].split()[:4]
            if state == b"Z" or int(session) == 0:  # a zombie, or a kernel thread
                continue
            parents[pid] = int(parent)
            if int(session) in sessions:
                found.add(pid)
            else:
                with open(f"/proc/{pid}/environ", "rb") as file:
                    if mark in file.read().split(b"\0"):
                        found.add(pid)
        except (OSError, ValueError):  # the process is gone, or is another user's
            continue
    while children := {pid for pid, parent in parents.items() if parent in found} - found:
        found |= children
    return found - {os.getpid()}


def _kill(pid: int) -> None:
    try:  # noqa: SIM105 (contextlib would double this script's start-up time)
        os.kill(pid, _SIGKILL)
    except OSError:
        pass


def _watch(mark: str, scratch: str) -> None:
    sessions: set[int] = set()
    for line in sys.stdin:  # "+PID" when a session starts; "-PID" when it is empty and its number free again
        (sessions.add if line[0] == "+" else sessions.discard)(int(line[1:]))
    kill_marked(mark, frozenset(sessions))
    _remove(scratch)


def _remove(folder: str) -> None:
    for entry in os.scandir(folder):
        (_remove if entry.is_dir(follow_symlinks=False) else os.unlink)(entry.path)
    os.rmdir(folder)


if __name__ == "__main__":
    _watch(*sys.argv[1:])
