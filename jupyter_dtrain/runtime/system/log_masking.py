"""Masks secrets in a job's log lines and reports, before the agent writes any of them to its event log."""

from __future__ import annotations

import codecs
import contextlib
import fcntl
import json
import os
import re
import select
import time
from collections.abc import Iterable, Iterator

MASK = "***"
_SHORTEST_LINE = 8  # a secret's shorter lines, such as a lone brace, would mask too much

CHUNK_BYTES = 256 << 10
_PARTIAL_LINE_SECONDS = 0.2  # seconds that a partial line waits for its end; a progress bar never sends one
_GATHER_SECONDS = 0.01  # seconds between small reads, so that the cost is per chunk and not per line
_F_SETPIPE_SZ = 1031


class Masker:
    """Replaces the values of secrets in a text with `***`."""

    def __init__(self, secrets: Iterable[str]) -> None:
        self._forms: list[str] = []
        self.add(*secrets)

    def add(self, *secrets: str) -> None:
        forms = {*self._forms, *(form for secret in secrets for form in _forms(secret) if form)}
        self._forms = sorted(forms, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, self._forms))) if forms else None

    def mask(self, text: str) -> str:
        return self._pattern.sub(MASK, text) if self._pattern else text

    def safe_length(self, text: str) -> int:
        """Returns how much of a stream's text can be masked now. The rest may be a secret's start."""
        if not self._pattern:
            return len(text)
        starts = range(max(0, len(text) - len(self._forms[0]) + 1), len(text))
        for start in starts:
            rest = text[start:]
            if any(form.startswith(rest) and form != rest for form in self._forms):
                around = (match for match in self._pattern.finditer(text) if match.end() > start)
                return min(start, next((match.start() for match in around), start))
        return len(text)


def _forms(secret: str) -> Iterable[str]:
    """Yields the forms in which a program is likely to print the secret."""
    yield from (secret, secret.strip(), repr(secret)[1:-1], json.dumps(secret)[1:-1])
    yield from (line.strip() for line in secret.splitlines() if len(line.strip()) >= _SHORTEST_LINE)


def read_masked(pipe: int, masker: Masker) -> Iterator[str]:
    """Yields a process's output until the pipe closes: masked, bounded, and in whole lines where possible."""
    with contextlib.suppress(OSError):  # Linux only
        fcntl.fcntl(pipe, _F_SETPIPE_SZ, CHUNK_BYTES)
    poller = select.poll()
    poller.register(pipe, select.POLLIN)
    decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
    held, unfinished = "", ""  # a possible start of a secret; masked text with no line end yet
    due = 0.0

    while True:
        # Take the time before the read: if this thread ran late, the end of the line is already in the pipe.
        polled_at = time.monotonic()
        if poller.poll(max(0, due - polled_at) * 1000 if unfinished else None):
            data = os.read(pipe, CHUNK_BYTES)
            if not data:
                break
            text = held + decoder.decode(data)
            safe = masker.safe_length(text)
            held = text[safe:]
            lines, newline, rest = masker.mask(text[:safe]).rpartition("\n")
            if newline or not unfinished:
                due = time.monotonic() + _PARTIAL_LINE_SECONDS
            if newline:
                yield unfinished + lines + newline
                unfinished = ""
            unfinished += rest
            if len(data) < CHUNK_BYTES // 8:
                time.sleep(_GATHER_SECONDS)
        if unfinished and (len(unfinished) >= CHUNK_BYTES // 4 or polled_at >= due):
            yield unfinished
            unfinished = ""

    last = unfinished + masker.mask(held + decoder.decode(b"", final=True))
    if last:
        yield last
