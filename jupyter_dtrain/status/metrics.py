"""Reduces a job's metrics to a few curves of a few points each, however many the job reports."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ..runtime.protocol.events import Event
from ..snapshot import Curve
from .metric_origins import LOGGED, ORIGINS, PRINTED, origin_of, shown_names
from .metric_parser import LONGEST_LINE, is_familiar, printed_metrics

MOST_CURVES = 12
_MOST_NAMES = 100  # the names of each origin that are tracked, to choose the curves from
_LONGEST_NAME = 100
_BUCKETS = 64

# Printed text is read in full while a rank has budget left, and sampled when it prints faster than that.
_FULL_BUDGET = 100_000  # characters
_BUDGET_PER_CHUNK = 1000
_SAMPLES_PER_CHUNK = 12
_ENDING = 300  # characters at the end of a sampled chunk that are always read
# With more than 64 ranks, only one chunk in 16 is read of a rank that has lately added to no curve.
_FEW_RANKS, _READ_ONE_IN = 64, 16


class Curves:
    """Builds curves from events. Where several ranks report one name, the lowest rank's values count."""

    def __init__(self, most: int | None = MOST_CURVES, buckets: int = _BUCKETS) -> None:
        """Shows at most `most` curves. With None, it tracks every name and reads every line."""
        self._most, self._buckets = most, buckets
        self._most_names = math.inf if most is None else _MOST_NAMES
        self._tables: dict[str, dict[str, _Series]] = {origin: {} for origin in ORIGINS}
        self._printed = self._tables[PRINTED]
        self._renamed: dict[str, str] = {}
        self._readers: dict[int, _LineReader] = {}
        self._attempt = 0

    def add(self, event: Event) -> None:
        if event["attempt"] > self._attempt:
            self._attempt = event["attempt"]
            self._readers.clear()
        if event["kind"] == "metrics":
            self.logged(event["rank"], event["step"], event["values"], origin_of(event))
            for name, full in event.get("renamed", {}).items():
                if name in self._tables[origin_of(event)]:
                    self._renamed[name] = full[: self._most and _LONGEST_NAME]
        elif event["kind"] == "log" and event["rank"] is not None:
            self.printed(event["rank"], event["text"])

    def logged(
        self, rank: int, step: float | None, values: Mapping[str, float], origin: str = LOGGED
    ) -> None:
        for name, value in values.items():
            self._record(origin, name[: self._most and _LONGEST_NAME], rank, step, value)

    def printed(self, rank: int, text: str) -> None:
        if rank not in self._readers:  # higher ranks seldom own a curve, and there may be hundreds
            self._readers[rank] = _LineReader(_FULL_BUDGET // (rank + 1) if self._most else math.inf)
        reader = self._readers[rank]
        reader.idle_chunks += 1
        if (
            self._most
            and len(self._readers) > _FEW_RANKS
            and reader.idle_chunks > _READ_ONE_IN
            and reader.idle_chunks % _READ_ONE_IN
        ):
            reader.skip(text)
            return
        for step, values in printed_metrics(reader.take(text)):
            for name, value in values.items():
                if name not in self._printed and len(self._printed) >= self._most_names:
                    # Printed settings look like metrics, and must not crowd out the real ones.
                    del self._printed[min(self._printed, key=lambda known: self._printed[known].count)]
                if self._record(PRINTED, name, rank, step, value):
                    reader.idle_chunks = 0

    def curves(self) -> tuple[Curve, ...]:
        every = {
            (origin, name): series
            for origin, table in self._tables.items()
            for name, series in table.items()
            if origin != PRINTED or series.count > 1 or is_familiar(name)
        }
        names = shown_names({metric: series.first for metric, series in every.items()}, self._renamed)
        ranked = sorted(
            names, key=lambda each: (each[0] == PRINTED, each[0] != LOGGED, not is_familiar(each[1]))
        )
        chosen = ranked[: self._most]
        # The code's own metrics keep their order. A library's order says nothing of what matters most.
        arrival = {each: index for index, each in enumerate(names) if each[0] in (LOGGED, PRINTED)}
        chosen.sort(key=lambda each: (each[0] == PRINTED, each[0] != LOGGED, arrival.get(each, 0)))
        return tuple(every[each].curve(names[each]) for each in chosen)

    def _record(self, origin: str, name: str, rank: int, step: float | None, value: float) -> bool:
        table = self._tables[origin]
        series = table.get(name)
        if rank < series.rank if series else self._has_room(table, name):
            series = table[name] = _Series(
                rank, self._buckets, self._attempt, origin not in (LOGGED, PRINTED)
            )
        if not series or series.rank != rank:
            return False
        series.add(step, value, self._attempt)
        return True

    def _has_room(self, table: dict[str, _Series], name: str) -> bool:
        """Returns whether the name gets a series. Familiar names, such as a loss, have extra room."""
        return len(table) < self._most_names or (len(table) < 2 * self._most_names and is_familiar(name))


class _Point(NamedTuple):
    position: int
    step: float
    value: float


def _height(point: _Point) -> float:
    return math.inf if math.isnan(point.value) else point.value  # a NaN is a spike too


class _Series:
    """Thins a metric to the lowest and highest point of each bucket. Buckets double in size as needed."""

    def __init__(self, rank: int, most_buckets: int, attempt: int, joins_runs: bool) -> None:
        """With `joins_runs`, steps that start again, as in a second `fit`, continue from the last step."""
        self.rank, self._most_buckets, self._attempt = rank, most_buckets, attempt
        self._joins_runs = joins_runs
        self._offset: float = 0  # the step at which the present run began
        self._restarts: list[_Point] = []  # the first point of each later attempt
        self.count = 0
        self._ends: list[_Point] = []  # the first point and the latest
        self._buckets: list[tuple[_Point, _Point]] = []
        self._run = 1
        self._repeats = 0
        self._went_back = False

    def add(self, step: float | None, value: float, attempt: int) -> None:
        if step is None or not math.isfinite(step):
            step = self._ends[-1].step + 1 if self._ends else 0
        else:
            step += self._offset
        restarted, self._attempt = attempt != self._attempt, attempt
        if restarted and not (self._by_position or self._offset):  # else it is unclear which run is repeated
            self._rewind_to(step)
        previous = self._ends[-1].step if self._ends else -math.inf
        if self._joins_runs and step < previous:
            step, self._offset = step - self._offset + previous, previous
        self._went_back |= step < previous
        self._repeats += step == previous
        point = _Point(self.count, step, value)
        self._ends[1:] = [point]
        if restarted:
            self._restarts.append(point)

        if self.count % self._run:
            self._buckets[-1] = _extremes(*self._buckets[-1], point)
        else:
            if len(self._buckets) == self._most_buckets:
                pairs = zip(self._buckets[::2], self._buckets[1::2], strict=True)
                self._buckets, self._run = [_extremes(*left, *right) for left, right in pairs], self._run * 2
            self._buckets.append((point, point))
        self.count += 1

    @property
    def first(self) -> float:
        return self._ends[0].value

    def curve(self, name: str) -> Curve:
        kept = sorted({*self._ends, *(point for bucket in self._buckets for point in bucket)})
        x_of = operator.attrgetter("position" if self._by_position else "step")
        points = tuple((x_of(point), point.value) for point in kept)
        return Curve(name, points, tuple(dict.fromkeys(map(x_of, self._restarts))))

    @property
    def _by_position(self) -> bool:
        """Returns whether the x axis is the order of arrival, as when steps restart or repeat each epoch."""
        return self._went_back or self._repeats > self.count / 2

    def _rewind_to(self, step: float) -> None:
        """Drops the points from this step on, since a later attempt repeats those steps."""
        if step > self._ends[-1].step:
            return
        kept = [[point for point in bucket if point.step < step] for bucket in self._buckets]
        self._buckets = [_extremes(*points) for points in kept if points]
        self._restarts = [point for point in self._restarts if point.step < step]
        self._ends = [self._ends[0], max(self._buckets[-1])] if self._buckets else []
        self._run = self._run if self._buckets else 1
        self.count, self._repeats = len(self._buckets) * self._run, 0


def _extremes(*points: _Point) -> tuple[_Point, _Point]:
    ordered = sorted(points, key=_height)
    return ordered[0], ordered[-1]


class _LineReader:
    """Turns one rank's chunks of output into whole lines: all of them, or a sample."""

    def __init__(self, full_budget: float) -> None:
        self._budget = self._full_budget = full_budget
        self._unfinished = ""
        self.idle_chunks = 0  # chunks since the rank last added to a curve

    def skip(self, chunk: str) -> None:
        if chunk[-1:] == "\n":
            self._unfinished = ""
        else:
            self.take(chunk)

    def take(self, chunk: str) -> str:
        text = self._unfinished + chunk
        end = max(text.rfind("\n"), text.rfind("\r")) + 1
        self._unfinished = text[end : end + 2 * LONGEST_LINE]
        self._budget = min(self._budget, self._full_budget) + _BUDGET_PER_CHUNK
        if end <= self._budget:
            self._budget -= end
            return text[:end]
        self._budget = 0
        return "\n".join(_sample(text, end))


def _sample(text: str, end: int) -> Iterator[str]:
    """Yields one line from each stretch of `text[:end]`, preferably a loss, and then the last lines."""
    ending = max(0, end - _ENDING)
    stretch, start = ending // _SAMPLES_PER_CHUNK + 1, 0
    while start < ending:
        loss = text.find("oss", start, min(start + stretch, ending))  # matches "loss" and "Loss"
        line_start, line_end = _line_around(text, max(loss, start))
        if line_end < ending:
            yield text[line_start:line_end]
        start = max(start + stretch, line_end + 1)
    yield text[_line_around(text, ending)[0] : end]


def _line_around(text: str, index: int) -> tuple[int, int]:
    """Returns the bounds of the line at `index`. A very long line is cut, but stays too long to parse."""
    floor, ceiling = max(0, index - 2 * LONGEST_LINE), index + 2 * LONGEST_LINE
    start = max(floor, *(text.rfind(mark, floor, index) + 1 for mark in "\r\n"))
    ends = (text.find(mark, index, ceiling) for mark in "\r\n")
    return start, min((end for end in ends if end >= 0), default=ceiling)
