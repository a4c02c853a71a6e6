"""Reads a job's log one page at a time, in either direction, at a cost that does not grow with the log."""

from __future__ import annotations

import bisect
import heapq
import math
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..runtime.protocol.events import (
    DAMAGE,
    STREAM_NAME,
    Cursors,
    Event,
    EventReader,
    open_segment,
    origin_of,
    parse,
    phases_in,
    segment_path,
    source_of,
    streams_in,
)
from .log_reader import text_of

_PAGE_CHARACTERS = 256 << 10
_SECONDS_PER_PAGE = 0.5
_BLOCK_BYTES = 32 << 10
_MOST_SEGMENTS = 10**6
_POSITION = re.compile(rf"({STREAM_NAME})\.(\d{{1,6}})\.(\d{{1,15}})\.(\d{{1,15}})", re.ASCII)


@dataclass(frozen=True)
class Page:
    pieces: list[dict[str, str]]  # each piece has a source and its text; oldest first
    before: str | None  # None at the start of the log
    after: str
    more: bool  # the log goes on after this page


class LogPages:
    def __init__(self, out: Path, rank: int | None = None, search: str = "") -> None:
        self._out, self._rank, self._search = out, rank, search.casefold()

    def last(self) -> Page:
        ends = {name: _end_of(self._out / "events" / name) for name in streams_in(self._out)}
        return self._ending_at(ends, more=False)

    def before(self, cursor: Cursors) -> Page:
        return self._ending_at(cursor, more=True)

    def after(self, cursor: Cursors) -> Page:
        reader = EventReader(self._out, cursor)
        events = reader.read()
        pieces, _ = self._fill(events)
        end = _format_cursor(reader.cursors)
        return Page(pieces, _format_cursor(cursor) or None, end, more=next(events, None) is not None)

    def _ending_at(self, end: Cursors, more: bool) -> Page:
        start = dict(end)

        def events() -> Iterator[Event]:
            for names in reversed(phases_in(self._out)):
                streams = [_events_before(self._out, name, *end[name]) for name in names if name in end]
                for event, name, position in heapq.merge(
                    *streams, key=lambda each: each[0]["time"], reverse=True
                ):
                    start[name] = position
                    yield event

        pieces, is_whole = self._fill(events())
        return Page(pieces[::-1], None if is_whole else _format_cursor(start), _format_cursor(end), more)

    def _fill(self, events: Iterator[Event]) -> tuple[list[dict[str, str]], bool]:
        """Returns a page's pieces, and whether the events ran out before the page was full."""
        pieces, room, limit = [], _PAGE_CHARACTERS, time.monotonic() + _SECONDS_PER_PAGE
        for event in events:
            if text := self._matching(text_of(event, self._rank)):
                pieces.append({"source": source_of(event), "text": text})
                room -= len(text) + 32
            if room <= 0 or time.monotonic() > limit:
                return pieces, False
        return pieces, True

    def _matching(self, text: str) -> str:
        if not self._search:
            return text
        lines = text.split("\n") if self._search in text.casefold() else []
        return "".join(f"{line}\n" for line in lines if self._search in line.casefold())


def _format_cursor(cursor: Cursors) -> str:
    return "_".join(".".join(map(str, (name, *position))) for name, position in cursor.items())


def read_cursor(text: str) -> Cursors:
    positions = [_POSITION.fullmatch(part) for part in text.split("_") if text]
    if not all(positions):
        raise ValueError("expected a cursor as an earlier page gave it.")
    return {found[1]: list(map(int, found.groups()[1:])) for found in positions if found}


def _end_of(stream: Path) -> list[int]:
    count = bisect.bisect(range(_MOST_SEGMENTS), False, key=lambda n: not segment_path(stream, n).exists())
    end = None
    for line, segment, offset in _lines_before(stream, count - 1, math.inf):
        end = end or [segment, offset + len(line), 0]
        if event := parse(line):
            return [*end[:2], event["n"] + 1]
    return end or [0, 0, 0]


def _events_before(
    out: Path, name: str, segment: int, offset: int, number: int
) -> Iterator[tuple[Event, str, list[int]]]:
    """Yields a stream's events backwards, each with the stream's name and the position where it starts."""
    origin, moment = origin_of(name), math.inf
    for line, *position in _lines_before(out / "events" / name, segment, offset):
        event = parse(line) or {**DAMAGE, "time": moment}
        if event.get("n", -1) < number:  # skips an event that was written twice
            number, moment = event.get("n", number), event["time"]
            yield {**event, **origin}, name, [*position, number]


def _lines_before(stream: Path, segment: int, offset: float) -> Iterator[tuple[bytes, int, int]]:
    """Yields whole lines backwards, each with its segment and its offset there."""
    while segment >= 0 and segment_path(stream, segment).is_file():
        start, held = int(min(offset, segment_path(stream, segment).stat().st_size)), b""
        while start:
            size = min(start, max(_BLOCK_BYTES, len(held)))
            with open_segment(stream, segment) as file:  # not kept open: streams may number thousands
                start = file.seek(start - size)
                held = file.read(size) + held
            end = held.rfind(b"\n") + 1
            while end and ((first := held.rfind(b"\n", 0, end - 1) + 1) or not start):
                yield held[first:end], segment, start + first
                end = first
            held = held[:end]
        segment, offset = segment - 1, math.inf
