"""Keeps the end of a job's log as a terminal would show it: a few short lines, with progress bars redrawn."""

from __future__ import annotations

import re
from collections import defaultdict, deque

from ..escapes import COLOUR, printable, uncoloured
from ..snapshot import LogLine

MOST_LINES = 200
LONGEST_LINE = 300
_MOST_UNFINISHED = 16  # lines; more would let a large job's progress bars crowd out all other output
_LONGEST_RAW = 2000  # characters of a line, with its escapes
_MOST_COLOURS = 4  # colour codes in force at once: bold, underline, foreground, background

_RESET = re.compile(r"\x1b\[0*[;m]")
_MOVE = re.compile(r"(\x08*+\r|\x08++|\x1b\[\d{0,3}[AF]|\x1b\[[01]?G|\x1b\[2K)")
_HALF_AN_ESCAPE = re.compile(r"\x1b(\[[0-?]{0,40})?\Z")


class LogTail:
    """Holds the finished lines in the order they ended, then the lines that each source is still drawing."""

    def __init__(self) -> None:
        self._finished: deque[tuple[str, str]] = deque(maxlen=MOST_LINES)  # source, raw text
        self._finished_count = 0
        self._cursors: defaultdict[str, _Cursor] = defaultdict(_Cursor)

    @property
    def count(self) -> int:
        """Returns the number of lines in the whole log."""
        return self._finished_count + len(self._unfinished())

    def feed(self, source: str, text: str) -> None:
        cursor = self._cursors[source]
        if text[-1:] == "\n" and cursor.is_idle() and (line := text[:-1]).isprintable():
            self._finished.append((source, line[:_LONGEST_RAW]))  # fast path for the usual plain line
            self._finished_count += 1
            return
        *ended, rest = (cursor.held + text).rsplit("\n", MOST_LINES + 1)
        if len(ended) > MOST_LINES:  # what would scroll away at once is only counted
            self._finished_count += ended.pop(0).count("\n") + 1
            cursor = self._cursors[source] = _Cursor()
        for line in ended:
            self._draw(source, line)
            self._finished.append((source, cursor.end_line()))
            self._finished_count += 1
        cursor.held = ""
        if rest:
            half = _HALF_AN_ESCAPE.search(rest[-50:])
            cursor.held = half[0] if half else ""
            self._draw(source, rest.removesuffix(cursor.held))

    def divide(self, source: str, text: str) -> None:
        """Ends every unfinished line, and adds the line that separates two attempts."""
        unfinished = self._unfinished()
        self._finished += unfinished[:_MOST_UNFINISHED]
        self._finished_count += len(unfinished)
        self._cursors.clear()
        self.feed(source, text)

    def lines(self) -> tuple[LogLine, ...]:
        rows = [*self._finished, *self._unfinished()[:_MOST_UNFINISHED]]
        return tuple(LogLine(source, _shortened(raw)) for source, raw in rows[-MOST_LINES:])

    def _unfinished(self) -> list[tuple[str, str]]:
        drawing = (source for source, cursor in self._cursors.items() if any(cursor.rows))
        sources = sorted(drawing, key=lambda source: (len(source), source))  # rank 2 before rank 10
        rows = ((source, row) for source in sources for row in self._cursors[source].rows)
        return [(source, row) for source, row in rows if uncoloured(row).strip()]

    def _draw(self, source: str, line: str) -> None:
        cursor = self._cursors[source]
        if len(line) > 2 * _LONGEST_RAW:  # only the line's start, or a redraw near its end, can be seen
            line = line[:_LONGEST_RAW] + line[-_LONGEST_RAW:]
        first, *others = [line] if line.isprintable() else _MOVE.split(line)
        cursor.write(first)
        for move, text in zip(others[::2], others[1::2], strict=True):
            match move[-1]:
                case "\r" | "G":
                    cursor.redrawing = True
                case "\b":
                    cursor.rows[0] = uncoloured(cursor.rows[0])[: -len(move)]
                case "K":
                    cursor.rows[0] = ""
                case _:
                    self._reopen(source, int(move[2:-1] or 1))
            cursor.write(text)

    def _reopen(self, source: str, how_many: int) -> None:
        """Moves the cursor up, so that the source can draw over its last finished lines."""
        cursor = self._cursors[source]
        cursor.redrawing = True
        for index in reversed(range(len(self._finished))):
            if how_many == 0 or len(cursor.rows) >= MOST_LINES:
                break
            if self._finished[index][0] == source:
                cursor.rows.insert(0, self._finished[index][1])
                del self._finished[index]
                self._finished_count -= 1
                how_many -= 1


class _Cursor:
    def __init__(self) -> None:
        self.rows = [""]  # the cursor's own row, then those below it
        self.redrawing = False  # the next text replaces the row
        self.held = ""  # an escape whose end is in the next chunk
        self._colours: list[str] = []  # the colour codes in force since the last reset

    def is_idle(self) -> bool:
        return self.rows == [""] and not self.held and not self._colours

    def write(self, text: str) -> None:
        if not text:
            return
        if not self.rows[0] or (self.redrawing and uncoloured(text)):
            self.rows[0], self.redrawing = "".join(self._colours), False
        self.rows[0] = (self.rows[0] + text)[:_LONGEST_RAW]
        for colour in COLOUR.findall(text) if "\x1b" in text else ():
            kept = [] if _RESET.match(colour) else self._colours[1 - _MOST_COLOURS :]
            self._colours = [*kept, colour] if colour.strip("\x1b[0m") else []

    def end_line(self) -> str:
        row = self.rows.pop(0)
        self.rows, self.redrawing = self.rows or [""], True
        return row


def _shortened(raw: str) -> str:
    parts, room = COLOUR.split(printable(raw).expandtabs().rstrip()), LONGEST_LINE
    for index in range(0, len(parts), 2):  # text and colours alternate
        if len(parts[index]) > room:
            return "".join(parts[:index]) + parts[index][:room] + "…"
        room -= len(parts[index])
    return "".join(parts)
