"""Prints a node's events as readable lines, for whoever reads the agent's own output."""

from __future__ import annotations

import contextlib
import sys
from collections import Counter

from ...wording import split_phrase
from ..protocol.events import Event, is_secondary, source_of


class LineTagger:
    """Joins the text of many sources into one, in which each line starts with its source's name."""

    def __init__(self) -> None:
        self._mid_line: str | None = None  # the source whose line is unfinished

    def tag(self, source: str, text: str) -> str:
        tag = f"[{source}] "
        start = {source: "", None: tag}.get(self._mid_line, "\n" + tag)
        self._mid_line = None if text.endswith("\n") else source
        return start + text[:-1].replace("\n", "\n" + tag) + text[-1:]


class ConsolePrinter:
    def __init__(self, node: int) -> None:
        self._node, self._tagger = node, LineTagger()

    def __call__(self, event: Event) -> None:
        if text := _text_of(event):
            tagged = self._tagger.tag(source_of({"node": self._node, **event}), text)
            with contextlib.suppress(OSError):  # stdout may be closed; the event log still has the text
                sys.stdout.buffer.write(tagged.encode(errors="replace"))
                sys.stdout.buffer.flush()


def _text_of(event: Event) -> str:
    if event["kind"] == "metrics":
        step = {} if event["step"] is None else {"step": event["step"]}
        return " ".join(f"{name}={value:g}" for name, value in {**step, **event["values"]}.items()) + "\n"
    if event["kind"] == "failure" and not is_secondary(event):
        return f"{event.get('traceback') or event['summary']}\n"
    if event["kind"] == "split":
        shares: list[tuple[int, int]] = list(Counter(event["shares"]).items())
        return f"`{event['name']}`{split_phrase(event['is_training'], shares, event['reason'])}\n"
    if event["kind"] == "warning":
        return f"{event['text']}\n"
    return str(event["text"]) if event["kind"] == "log" else ""
