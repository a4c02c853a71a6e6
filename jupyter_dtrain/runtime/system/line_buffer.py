"""Turns a process's output into pieces of text: masked, bounded, and whole lines where possible."""

from __future__ import annotations

import codecs
import contextlib
import fcntl
import os
import select
import time
from collections.abc import Iterator

from .log_masking import Masker

CHUNK_BYTES = 256 << 10
_PATIENCE = 0.2  # how long the start of a line waits for its end; a progress bar never sends one
_GATHER = 0.01  # a pause between small reads, so that the cost is per chunk and not per line
_F_SETPIPE_SZ = 1031


def pieces(pipe: int, masker: Masker) -> Iterator[str]:
    with contextlib.suppress(OSError):  # Linux only
        fcntl.fcntl(pipe, _F_SETPIPE_SZ, CHUNK_BYTES)
    poller = select.poll()
    poller.register(pipe, select.POLLIN)
    decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
    held, unfinished = "", ""  # a possible start of a secret; masked text with no line end yet
    due = 0.0

    while True:
        # Before the read: if it was we who were late, the end of the line is waiting in the pipe.
        looked_at = time.monotonic()
        if poller.poll(max(0, due - looked_at) * 1000 if unfinished else None):
            data = os.read(pipe, CHUNK_BYTES)
            if not data:
                break
            text = held + decoder.decode(data)
            safe = masker.safe_length(text)
            held = text[safe:]
            lines, newline, rest = masker.mask(text[:safe]).rpartition("\n")
            if newline or not unfinished:
                due = time.monotonic() + _PATIENCE
            if newline:
                yield unfinished + lines + newline
                unfinished = ""
            unfinished += rest
            if len(data) < CHUNK_BYTES // 8:
                time.sleep(_GATHER)
        if unfinished and (len(unfinished) >= CHUNK_BYTES // 4 or looked_at >= due):
            yield unfinished
            unfinished = ""

    last = unfinished + masker.mask(held + decoder.decode(b"", final=True))
    if last:
        yield last


class LineBuffer:
    """Weaves the pieces of many sources into one text in which each line names its source."""

    def __init__(self) -> None:
        self._mid_line: str | None = None  # the source whose line is unfinished

    def tag(self, source: str, text: str) -> str:
        tag = f"[{source}] "
        start = {source: "", None: tag}.get(self._mid_line, "\n" + tag)
        self._mid_line = None if text.endswith("\n") else source
        return start + text[:-1].replace("\n", "\n" + tag) + text[-1:]
