"""Runs in the agent: asks each rank's `stack_server` for its stacks, all at once and with a short wait."""

from __future__ import annotations

import contextlib
import json
import os
import re
import socket
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ..protocol.rank_channel import DUMP_SIGNAL, STACKS_FOLDER
from ..system import machine
from ..system.processes import in_background

_SAMPLES, _SAMPLE_SECONDS = 8, 0.1  # several samples tell a moving rank from a stuck one
_TIMEOUT = 2  # seconds to wait for the GIL, and again for the dump
_DUMPED_THREAD = re.compile(r"^(?:Current thread|Thread) (0x\w+).*\n((?:  .*\n)*)", re.MULTILINE)
_DUMPED_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_ESCAPE = re.compile(r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))")


class Frame(NamedTuple):
    file: str
    line: int
    function: str


@dataclass
class StackSample:
    threads: list[list[Frame]] = field(default_factory=list)  # main thread first; innermost calls last
    problem: str = "does not answer"  # why there are no threads
    moving: bool = False
    rank: int | None = None  # the rank in a process group that the code formed itself
    world_size: int = 0


class StackCollector:
    def __init__(self, scratch: Path) -> None:
        self._folder = scratch / STACKS_FOLDER
        self._folder.mkdir()

    def collect(self) -> dict[int, StackSample]:
        """Returns a sample of each process that has a stack server, by pid."""
        self.remove_dead()
        samples = {int(path.stem): StackSample() for path in self._folder.glob("*.json")}
        for thread in [in_background(self._fill_in, *each) for each in samples.items()]:
            thread.join()
        return samples

    def remove_dead(self) -> None:
        for path in self._folder.iterdir():
            try:
                os.kill(int(path.stem), 0)
            except OSError:
                path.unlink(missing_ok=True)

    def _fill_in(self, pid: int, sample: StackSample) -> None:
        path = self._folder / str(pid)
        with contextlib.suppress(OSError, ValueError):  # the process has just ended
            if _is_suspended(pid):  # a dump signal would only be handled as the threads resume
                sample.problem = "is suspended, as by SIGSTOP or a debugger"
                return
            try:
                first = _request_stacks(path)
            except ConnectionRefusedError:
                sample.problem = "is exiting, or has become another program"
                return
            except (socket.timeout, BlockingIOError):
                sample.threads = [] if _is_suspended(pid) else _force_dump(path)
                return
            sample.threads = [[Frame(*frame) for frame in thread] for thread in first["threads"]]
            sample.rank, sample.world_size = first.get("rank"), first.get("world_size", 0)
            for _ in range(_SAMPLES - 1):
                time.sleep(_SAMPLE_SECONDS)
                if _request_stacks(path)["threads"][0] != first["threads"][0]:
                    sample.moving = True
                    return


def _is_suspended(pid: int) -> bool:
    status = machine.process_status(pid)
    return status is not None and status.state in "Tt"


def _request_stacks(path: Path) -> Any:
    with socket.socket(socket.AF_UNIX) as server:
        server.settimeout(_TIMEOUT)
        server.connect(str(path))
        with server.makefile("rb") as answer:
            return json.loads(answer.readline())


def _force_dump(path: Path) -> list[list[Frame]]:
    """Has faulthandler dump the stacks of a process whose GIL is held, and returns them."""
    ids, dump = json.loads(path.with_suffix(".json").read_bytes()), path.with_suffix(".dump")
    os.truncate(dump, 0)
    os.kill(ids["receiver"], DUMP_SIGNAL)
    text, deadline = "", time.monotonic() + _TIMEOUT
    while time.monotonic() < deadline:  # nothing marks a dump's end, but the main thread comes last
        time.sleep(0.1)
        before, text = text, dump.read_text(errors="replace")
        if text == before and f"{ids['main']:x}" in text:
            break
    threads = {int(ident, 16): parse_dump(frames) for ident, frames in _DUMPED_THREAD.findall(text)}
    return [threads.pop(ids["main"], []), *threads.values()] if threads else []


def parse_dump(dumped: str) -> list[Frame]:
    """Returns the frames that faulthandler wrote for one thread, the innermost last."""
    text = _ESCAPE.sub(lambda escape: chr(int("".join(escape.groups("")), 16)), dumped)
    return [Frame(file, int(line), function) for file, line, function in _DUMPED_FRAME.findall(text)][::-1]
