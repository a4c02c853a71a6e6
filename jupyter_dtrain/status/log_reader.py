"""Reads a job's whole log, and all its metrics, from its events."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..runtime.output.console import LineTagger
from ..runtime.protocol.events import Event, EventReader, is_secondary, source_of
from .metric_origins import Metric, origin_of, shown_names
from .metric_parser import printed_metrics

_LONGEST_METRIC_LINE = 2000


class LogReader:
    """Reads one rank's output as it was printed, or the output of all with a tag on each line."""

    def __init__(self, out: Path, rank: int | None = None, *, tracebacks: bool = True) -> None:
        self._events, self._rank, self._tracebacks = EventReader(out), rank, tracebacks
        self._tagger, self._mid_line = LineTagger(), False

    def read(self) -> Iterator[str]:
        """Yields the pieces of text that have arrived since the last call."""
        for event in self._events.read():
            if text := text_of(event, self._rank, tracebacks=self._tracebacks):
                if self._rank is None:
                    text = self._tagger.tag(source_of(event), text)
                elif event["kind"] == "attempt" and self._mid_line:
                    text = f"\n{text}"
                self._mid_line = not text.endswith("\n")
                yield text


def text_of(event: Event, rank: int | None, *, tracebacks: bool = True) -> str:
    """Returns the text that an event adds to one rank's log, or with no `rank` to the whole log."""
    if event["kind"] == "attempt":
        return str(event["text"])
    if is_secondary(event) if rank is None else event.get("rank") != rank:
        return ""
    if event["kind"] == "failure" and tracebacks:
        return f"{event.get('traceback') or event['summary']}\n"
    return str(event["text"]) if event["kind"] == "log" else ""


def read_metrics(out: Path) -> list[dict[str, Any]]:
    """Returns a row for each report or printed line, without the metrics that another origin gives too."""
    rows: list[tuple[Event, float | None, dict[str, float]]] = []
    unfinished: dict[int, str] = {}
    renamed: dict[str, str] = {}
    for event in EventReader(out).read():
        if event["kind"] == "metrics":
            rows.append((event, event["step"], event["values"]))
            renamed |= event.get("renamed", {})
        elif event["kind"] == "attempt":
            unfinished.clear()
        elif event["kind"] == "log" and event["rank"] is not None:
            lines, _, rest = (unfinished.get(event["rank"], "") + event.pop("text")).rpartition("\n")
            unfinished[event["rank"]] = rest[-_LONGEST_METRIC_LINE:]
            rows += [(event, step, values) for step, values in printed_metrics(lines + "\n")]

    first_values: dict[Metric, float] = {}
    for event, _, values in sorted(rows, key=lambda row: row[0]["rank"]):
        for name, value in values.items():
            first_values.setdefault((origin_of(event), name), value)
    names = shown_names(first_values, renamed)
    found = []
    for event, step, reported in rows:
        origin = origin_of(event)
        values = {names[origin, name]: value for name, value in reported.items() if (origin, name) in names}
        if values:
            own = {
                "rank": event["rank"],
                "step": step,
                "time": event["time"],
                "attempt": event["attempt"] + 1,
            }
            found.append(own | {f"{name}_" if name in own else name: value for name, value in values.items()})
    return found
