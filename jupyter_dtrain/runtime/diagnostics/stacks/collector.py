"""The agent's side of the witnesses: it asks them all at once, and waits for none of them for long."""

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

from ...protocol.rank_channel import STACKS_FOLDER
from ...system import machine
from ...system.processes import in_background
from .server import SIGNAL

_SAMPLES, _SAMPLE_SECONDS = 8, 0.1  # to tell a rank that moves from one that stands still
_PATIENCE = 2  # seconds, for the GIL and then for the dump
_DUMPED_THREAD = re.compile(r"^(?:Current thread|Thread) (0x\w+).*\n((?:  .*\n)*)", re.MULTILINE)
_DUMPED_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_ESCAPE = re.compile(r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))")


class Frame(NamedTuple):
    file: str
    line: int
    function: str


@dataclass
class StackSample:
    threads: list[list[Frame]] = field(default_factory=list)  # the main one first; innermost calls last
    trouble: str = "does not answer"  # why there are none
    moving: bool = False
    rank: int | None = None  # in a process group of the code's own
    world_size: int = 0


class StackCollector:
    def __init__(self, scratch: Path) -> None:
        self._folder = scratch / STACKS_FOLDER
        self._folder.mkdir()

    def collect(self) -> dict[int, StackSample]:
        """By process id."""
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
        with contextlib.suppress(OSError, ValueError):  # it has just ended
            if _is_suspended(pid):  # and must get no signal, which it would handle as all threads run again
                sample.trouble = "is suspended, as by SIGSTOP or a debugger"
                return
            try:
                first = _request_stacks(path)
            except ConnectionRefusedError:
                sample.trouble = "is exiting, or has become another program"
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
        server.settimeout(_PATIENCE)
        server.connect(str(path))
        with server.makefile("rb") as answer:
            return json.loads(answer.readline())


def _force_dump(path: Path) -> list[list[Frame]]:
    who, dump = json.loads(path.with_suffix(".json").read_bytes()), path.with_suffix(".dump")
    os.truncate(dump, 0)
    os.kill(who["receiver"], SIGNAL)
    text, deadline = "", time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:  # nothing marks a dump's end, but the main thread comes last
        time.sleep(0.1)
        before, text = text, dump.read_text(errors="replace")
        if text == before and f"{who['main']:x}" in text:
            break
    threads = {int(ident, 16): _parse(frames) for ident, frames in _DUMPED_THREAD.findall(text)}
    return [threads.pop(who["main"], []), *threads.values()] if threads else []


def _parse(dumped: str) -> list[Frame]:
    text = _ESCAPE.sub(lambda escape: chr(int("".join(escape.groups("")), 16)), dumped)
    return [Frame(file, int(line), function) for file, line, function in _DUMPED_FRAME.findall(text)][::-1]
