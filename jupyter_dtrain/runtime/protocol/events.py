"""Writes and reads the event log, which holds all that an agent reports, as JSON lines in numbered segments.

Each run of an agent writes one stream, `events/<attempt>-<node>-<incarnation>/`. Written bytes never change,
so a copy of the folder can be updated, and read from a cursor, any number of times. The follower writes a
dividing line in `events/retry-<attempt>/`, which comes before the streams of that attempt.
"""

from __future__ import annotations

import contextlib
import heapq
import itertools
import json
import os
import re
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

# An event has "n", "time", "uptime", "kind", and the kind's own fields; readers add "node" and "attempt".
# "time" is the node's wall clock, which can be set. Durations come from "uptime", the age of the stream.
Event = dict[str, Any]

Cursors = dict[str, list[int]]  # by stream: a segment, an offset in it, and the number of the event there

# The key that marks a failure as secondary: probably caused by another failure, as a broken connection is.
SECONDARY = "echo"

# The "origin" of metrics: a training library, or a TensorBoard writer. Those of `dtrain.log` have none.
FROM_LIBRARY, FROM_WRITER = "library", "writer"

SEGMENT_BYTES = 16 << 20
RESERVED_BYTES = 256 << 10
STREAM_NAME = r"(?:\d{1,9}-\d{1,9}|retry)-\d{1,9}"
_SEGMENT = "{:06d}.jsonl"
_READ_AHEAD = 8 << 20  # bytes, for all streams together
_SMALLEST_BLOCK = 4 << 10
_decode = json.JSONDecoder().raw_decode  # `json.loads` costs more for each of many short lines

# A node's states between "up" and "ready", in the words that users see.
STEPS = {
    "setting up": "running --setup",
    "installing": "installing packages",
    "copying": "copying data",
    "joining": "forming the cluster",
    "saving": "saving its variables",
}

DAMAGE: Event = {"time": 0, "kind": "log", "rank": None, "text": "[a part of this log is damaged on disk]\n"}


class ReservedSpace:
    """Sets disk space aside, so that a full disk can still be reported on that disk."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "reserved"
        with contextlib.suppress(OSError):  # the bytes are random, or a compressing disk would set none aside
            self._path.write_bytes(os.urandom(RESERVED_BYTES))

    def release(self) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()


def segment_path(stream: Path, number: int) -> Path:
    return stream / _SEGMENT.format(number)


def divider_path(out: Path, attempt: int) -> Path:
    return segment_path(out / "events" / f"retry-{attempt}", 0)


def write_divider(out: Path, attempt: int, text: str) -> None:
    path = divider_path(out, attempt)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps({"n": 0, "time": time.time(), "kind": "attempt", "text": text}) + "\n")
    draft.replace(path)


def origin_of(stream: str) -> dict[str, int]:
    """Returns the "attempt" and "node" that a reader adds to each event of this stream."""
    first, second = stream.split("-")[:2]
    if first == "retry":
        return {"attempt": int(second), "node": 0}
    return {"attempt": int(first), "node": int(second)}


def phases_in(out: Path) -> list[list[str]]:
    """Returns the streams in groups that follow one another, whatever the nodes' clocks say."""

    def phase(stream: str) -> tuple[int, bool]:
        return origin_of(stream)["attempt"], not stream.startswith("retry")

    return [list(group) for _, group in itertools.groupby(sorted(streams_in(out), key=phase), phase)]


def streams_in(out: Path) -> list[str]:
    try:
        with os.scandir(out / "events") as found:
            names = [each.name for each in found if not each.is_symlink()]
    except (FileNotFoundError, NotADirectoryError):
        return []
    return sorted(filter(re.compile(STREAM_NAME, re.ASCII).fullmatch, names))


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
        self._reserved = ReservedSpace(self._stream)
        self._lock = threading.Lock()
        self._count = self._segment = self._size = 0
        self._opened_at = self.written_at = time.monotonic()

    def write(self, kind: str, **fields: Any) -> None:
        with self._lock:
            if self.error and kind in ("log", "metrics", "figure"):
                return
            self.written_at = time.monotonic()
            uptime = round(self.written_at - self._opened_at, 3)
            event = {"n": self._count, "time": time.time(), "uptime": uptime, "kind": kind, **fields}
            if self._listener:
                self._listener(event)
            try:
                self._append(json.dumps(event, separators=(",", ":")).encode() + b"\n")
            except OSError as error:
                self.error = error
                self._reserved.release()

    def warn(self, text: str) -> None:
        self.write("warning", text=text)

    def close(self) -> None:
        self._reserved.release()

    def _append(self, line: bytes) -> None:
        if self._size >= SEGMENT_BYTES:
            self._segment, self._size = self._segment + 1, 0
        path = segment_path(self._stream, self._segment)
        try:
            with open(path, "ab") as file:
                file.write(line)
        except OSError:
            os.truncate(path, self._size)  # safe, since readers never consume half a line
            raise
        self._size += len(line)
        self._count += 1


class EventReader:
    """Yields each event once, ordered by attempt and then by time. Each `read` continues from the last."""

    def __init__(self, out: Path, cursors: Cursors | None = None) -> None:
        self._out = out
        self.cursors = dict(cursors or {})
        self._exhausted: set[str] = set()
        self._backlog: Iterator[Event] = iter(())

    def read(self) -> Iterator[Event]:
        phases = phases_in(self._out)
        for names in phases:
            block = max(_SMALLEST_BLOCK, min(_READ_AHEAD // len(names), _READ_AHEAD // 32))
            streams = [self._unread(name, block) for name in names if name not in self._exhausted]
            for _, name, cursor, event in heapq.merge(*streams):
                self.cursors[name] = cursor
                yield event
            if names is not phases[-1]:
                self._exhausted.update(names)

    def read_batch(self, add: Callable[[Event], object], seconds: float) -> bool:
        """Passes events to `add` for a limited time. Returns whether no unread event is left."""
        limit = time.monotonic() + seconds
        for events in (self._backlog, self.read()):
            self._backlog = events
            for event in events:
                add(event)
                if time.monotonic() > limit:
                    return False
        return True

    def _unread(self, name: str, block: int) -> Iterator[tuple[float, str, list[int], Event]]:
        origin = origin_of(name)
        segment, offset, expected = self.cursors.get(name, (0, 0, 0))
        for line, in_segment, end in _lines_from(f"{self._out}/events/{name}", segment, offset, block):
            event = parse(line)
            if event is None:
                event = dict(DAMAGE)
            elif event["n"] < expected:
                continue
            else:
                expected = event["n"] + 1
            event.update(origin)
            yield event["time"], name, [in_segment, end, expected], event


def _lines_from(stream: str, segment: int, offset: int, block: int) -> Iterator[tuple[bytes, int, int]]:
    """Yields whole lines with their segment and end offset. No file stays open: there may be thousands."""
    while True:
        # Check before reading: a segment is complete once the next segment exists.
        complete = os.access(f"{stream}/{_SEGMENT.format(segment + 1)}", os.F_OK)
        try:
            descriptor = os.open(f"{stream}/{_SEGMENT.format(segment)}", os.O_RDONLY | os.O_NOFOLLOW)
        except (FileNotFoundError, NotADirectoryError):
            return
        try:
            size = block
            while len(data := os.pread(descriptor, size, offset)) == size and b"\n" not in data:
                size *= 4
        finally:
            os.close(descriptor)
        start = 0
        while end := data.find(b"\n", start) + 1:
            yield data[start:end], segment, offset + end
            start = end
        if len(data) == size:
            offset += start
        elif complete:
            segment, offset = segment + 1, 0
        else:
            return


def parse(line: bytes) -> Event | None:
    try:
        event, end = _decode(text := line.decode())
    except ValueError:
        return None
    is_whole = not text[end:].strip() and isinstance(event, dict)
    return event if is_whole and "n" in event and "time" in event and "kind" in event else None


def steady_time(event: Event) -> float:
    """Returns a time for measuring durations in one stream. An earlier release's events have no uptime."""
    return float(event["uptime" if "uptime" in event else "time"])


def is_secondary(failure: Event) -> bool:
    return bool(failure.get(SECONDARY))


def first_cause(failures: Iterable[Event]) -> Event | None:
    """Returns the earliest failure, preferring one that neither a lost peer nor the order to stop caused."""
    return min(
        failures,
        key=lambda each: (each.get("late", False), is_secondary(each), each["time"]),
        default=None,
    )


def is_symptom(failure: Event) -> bool:
    """Tells whether the failure only shows that something ended a process, and not why."""
    return "lost" in failure or any(failure.get(mark) for mark in (SECONDARY, "late", "outside"))


def hint_for(cause: Event, finished_ranks: Collection[int]) -> str:
    if is_secondary(cause) and finished_ranks:
        early = min(finished_ranks)
        return f"Rank {early} had already finished. Every rank must take part in every collective."
    return str(cause.get("hint", ""))


def past_timeout(seconds: float | None) -> str:
    """Returns the summary of a timeout's failure, by which the follower also recognises it."""
    return f"the job ran past its timeout of {seconds or 0:g} s"


def source_of(event: Event) -> str:
    if event["kind"] == "attempt":
        return "dtrain"
    return f"node {event['node']}" if event.get("rank") is None else f"rank {event['rank']}"
