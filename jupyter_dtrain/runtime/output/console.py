"""Prints a node's events as readable lines, for whoever reads the agent's own output."""

from __future__ import annotations

import contextlib
import sys

from ..protocol.events import Event, source_of
from ..system.line_buffer import LineBuffer


class ConsolePrinter:
    def __init__(self, node: int) -> None:
        self._node, self._tagger = node, LineBuffer()

    def __call__(self, event: Event) -> None:
        if text := _text_of(event):
            tagged = self._tagger.tag(source_of({"node": self._node, **event}), text)
            with contextlib.suppress(OSError):  # nobody is reading; the event log has it all the same
                sys.stdout.buffer.write(tagged.encode(errors="replace"))
                sys.stdout.buffer.flush()


def _text_of(event: Event) -> str:
    if event["kind"] == "metrics":
        step = {} if event["step"] is None else {"step": event["step"]}
        return " ".join(f"{name}={value:g}" for name, value in {**step, **event["values"]}.items()) + "\n"
    if event["kind"] == "failure" and not event.get("echo"):
        return f"{event.get('traceback') or event['summary']}\n"
    if event["kind"] == "warning":
        return f"{event['text']}\n"
    return str(event["text"]) if event["kind"] == "log" else ""
