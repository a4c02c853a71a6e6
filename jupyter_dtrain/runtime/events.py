"""The event log: all that an agent has to say, as JSON lines in numbered segments.

Each life of an agent writes one stream, `events/<attempt>-<node>-<incarnation>/`. Bytes once written
never change, so a copy of the folder can be brought up to date, and read from a cursor, any number of times.
"""

from __future__ import annotations

import contextlib
import heapq
import itertools
import json
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

Event = dict[str, Any]  # "n", "time", "kind", and the kind's own fields; readers add "node", "attempt"

Cursors = dict[str, list[int]]  # by stream: a segment, an offset in it, and the number of the event there

SEGMENT_BYTES = 16 << 20
BALLAST_BYTES = 256 << 10

DAMAGE: Event = {"time": 0, "kind": "log", "rank": None, "text": "[a part of this log is damaged on disk]\n"}


class Ballast:
    """Disk space set aside, so that a full disk can still be reported on that disk."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with contextlib.suppress(OSError):
            path.write_bytes(os.urandom(BALLAST_BYTES))  # random, or a compressing disk would set none aside

    def release(self) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()


def segment_path(stream: Path, number: int) -> Path:
    return stream / f"{number:06d}.jsonl"


def streams_in(out: Path) -> list[str]:
    if not (out / "events").is_dir():
        return []
    with os.scandir(out / "events") as found:
        return sorted(each.name for each in found if each.name.count("-") == 2 and not each.is_symlink())


def open_segment(stream: Path, number: int) -> BinaryIO:
    return open(os.open(segment_path(stream, number), os.O_RDONLY | os.O_NOFOLLOW), "rb")


class EventWriter:
    """Appends to a new stream, from any thread. After a failed write, `error` is set and logs are dropped."""

    def __init__(
        self,
        out: Path,
        node: int,
        attempt: int = 0,
        first_incarnation: int = 0,
        listener: Callable[[Event], object] | None = None,
    ) -> None:
        self._listener = listener
        for incarnation in itertools.count(first_incarnation):
            self._stream = out / "events" / f"{attempt}-{node}-{incarnation}"
            with contextlib.suppress(FileExistsError):
                self._stream.mkdir(parents=True)
                break
        self.error: OSError | None = None
        self._ballast = Ballast(self._stream / "ballast")
        self._lock = threading.Lock()
        self._count = self._segment = self._size = 0

    def write(self, kind: str, **fields: Any) -> None:
        with self._lock:
            if self.error and kind in ("log", "metrics", "figure"):
                return
            event = {"n": self._count, "time": time.time(), "kind": kind, **fields}
            if self._listener:
                self._listener(event)
            try:
                self._append(json.dumps(event, separators=(",", ":")).encode() + b"\n")
            except OSError as error:
                self.error = error
                self._ballast.release()

    def close(self) -> None:
        self._ballast.release()

    def _append(self, line: bytes) -> None:
        if self._size >= SEGMENT_BYTES:
            self._segment, self._size = self._segment + 1, 0
        path = segment_path(self._stream, self._segment)
        try:
            with open(path, "ab") as file:
                file.write(line)
        except OSError:
            os.truncate(path, self._size)  # readers never take half a line, so this takes nothing back
            raise
        self._size += len(line)
        self._count += 1


class EventReader:
    """Yields each event once, in order of time. Each `read` goes on where the last one was left."""

    def __init__(self, out: Path, cursors: Cursors | None = None) -> None:
        self._out = out
        self.cursors = dict(cursors or {})

    def read(self) -> Iterator[Event]:
        streams = map(self._unread, streams_in(self._out))
        for event, name, cursor in heapq.merge(*streams, key=lambda entry: entry[0]["time"]):
            self.cursors[name] = cursor
            yield event

    def _unread(self, name: str) -> Iterator[tuple[Event, str, list[int]]]:
        stream, (attempt, node) = self._out / "events" / name, map(int, name.split("-")[:2])
        segment, offset, expected = self.cursors.get(name, (0, 0, 0))
        while segment_path(stream, segment).exists():
            # Asked first: once there is a next segment, this one is complete.
            complete = segment_path(stream, segment + 1).exists()
            with open_segment(stream, segment) as file:
                file.seek(offset)
                for line in file:
                    if not line.endswith(b"\n"):
                        break
                    offset += len(line)
                    event = parse(line)
                    if event is None:
                        event = DAMAGE
                    elif event["n"] < expected:
                        continue
                    else:
                        expected = event["n"] + 1
                    yield {**event, "node": node, "attempt": attempt}, name, [segment, offset, expected]
            if not complete:
                return
            segment, offset = segment + 1, 0


def parse(line: bytes) -> Event | None:
    with contextlib.suppress(ValueError):
        event = json.loads(line)
        if isinstance(event, dict) and {"n", "time", "kind"} <= event.keys():
            return event
    return None


def first_cause(failures: Iterable[Event]) -> Event | None:
    """The first real failure: not one that a peer's death, or the order to stop, brought about."""
    return min(
        failures,
        key=lambda each: (each.get("late", False), each.get("echo", False), each["time"]),
        default=None,
    )


def is_symptom(failure: Event) -> bool:
    """Whether it only shows that something has ended a process, and not why."""
    return "lost" in failure or any(failure.get(mark) for mark in ("echo", "late", "outside"))


def source_of(event: Event) -> str:
    return f"node {event['node']}" if event.get("rank") is None else f"rank {event['rank']}"
