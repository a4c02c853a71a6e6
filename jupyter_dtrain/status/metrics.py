"""A job's metrics as a few curves of a few points, however many it reports."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ..runtime.protocol.events import Event
from ..snapshot import Curve
from .metric_parser import LONGEST_LINE, is_familiar, printed_metrics

MOST_CURVES = 12
_MOST_NAMES = 100  # followed, of each kind, so that there is a choice of which to show
_LONGEST_NAME = 100
_BUCKETS = 64
MOST_POINTS = 2 * _BUCKETS + 2

# Printed text is read in full while a rank has allowance left, and sampled when it prints faster than that.
_FULL_ALLOWANCE = 100_000  # characters
_ALLOWANCE_PER_CHUNK = 1000
_SAMPLES_PER_CHUNK = 12
_ENDING = 300  # characters at the end of a sampled chunk that are read all the same
# Of many ranks, one that has added to no curve in so many chunks has only one in so many read, until it does.
_FEW_RANKS, _TRIAL = 64, 16


class Curves:
    """Where several ranks report one name, its curve is that of the lowest rank."""

    def __init__(self, most: int | None = MOST_CURVES, buckets: int = _BUCKETS) -> None:
        """With `most=None` it follows every name in full and reads every line, whatever that costs."""
        self._most, self._buckets = most, buckets
        self._most_names = math.inf if most is None else _MOST_NAMES
        self._logged: dict[str, _Series] = {}
        self._printed: dict[str, _Series] = {}
        self._readers: dict[int, _LineReader] = {}
        self._attempt = 0

    def add(self, event: Event) -> None:
        if event["attempt"] > self._attempt:
            self._attempt = event["attempt"]
            self._readers.clear()
        if event["kind"] == "metrics":
            self.logged(event["rank"], event["step"], event["values"])
        elif event["kind"] == "log" and event["rank"] is not None:
            self.printed(event["rank"], event["text"])

    def logged(self, rank: int, step: float | None, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._record(self._logged, name[: self._most and _LONGEST_NAME], rank, step, value)

    def printed(self, rank: int, text: str) -> None:
        if rank not in self._readers:  # higher ranks seldom own a curve, and there may be hundreds
            self._readers[rank] = _LineReader(_FULL_ALLOWANCE // (rank + 1) if self._most else math.inf)
        reader = self._readers[rank]
        reader.barren += 1
        if (
            self._most
            and len(self._readers) > _FEW_RANKS
            and reader.barren > _TRIAL
            and reader.barren % _TRIAL
        ):
            reader.pass_over(text)
            return
        for step, values in printed_metrics(reader.take(text)):
            for name, value in values.items():
                if name not in self._printed and len(self._printed) >= self._most_names:
                    # Dumped settings look like metrics, and must not keep the real ones out.
                    del self._printed[min(self._printed, key=lambda known: self._printed[known].count)]
                if self._record(self._printed, name, rank, step, value):
                    reader.barren = 0

    def curves(self) -> tuple[Curve, ...]:
        taken = {_spelling(name) for name in self._logged}
        printed = {
            name: series
            for name, series in self._printed.items()
            if _spelling(name) not in taken and (series.count > 1 or is_familiar(name))
        }
        every = self._logged | printed
        shown = set(sorted(every, key=lambda name: (name in printed, not is_familiar(name)))[: self._most])
        return tuple(series.curve(name) for name, series in every.items() if name in shown)

    def _record(
        self, table: dict[str, _Series], name: str, rank: int, step: float | None, value: float
    ) -> bool:
        series = table.get(name)
        if rank < series.rank if series else self._has_room(table, name):
            series = table[name] = _Series(rank, self._buckets, self._attempt)
        if not series or series.rank != rank:
            return False
        series.add(step, value, self._attempt)
        return True

    def _has_room(self, table: dict[str, _Series], name: str) -> bool:
        """A loss gets its curve even after a hundred norms of layers."""
        return len(table) < self._most_names or (len(table) < 2 * self._most_names and is_familiar(name))


def _spelling(name: str) -> str:
    """The same for `train/loss`, `train_loss` and `Train Loss`."""
    return re.sub(r"\W", "_", name.lower())


class _Point(NamedTuple):
    position: int
    step: float
    value: float


def _height(point: _Point) -> float:
    return math.inf if math.isnan(point.value) else point.value  # a NaN is a spike too


class _Series:
    """Keeps the lowest and highest of each run of points. When the buckets are used up, runs double."""

    def __init__(self, rank: int, most_buckets: int, attempt: int) -> None:
        self.rank, self._most_buckets, self._attempt = rank, most_buckets, attempt
        self._restarts: list[_Point] = []  # the first point of each later attempt
        self.count = 0
        self._ends: list[_Point] = []  # the first point and the latest
        self._buckets: list[tuple[_Point, _Point]] = []
        self._run = 1
        self._stalls = 0
        self._went_back = False

    def add(self, step: float | None, value: float, attempt: int) -> None:
        if step is None or not math.isfinite(step):
            step = self._ends[-1].step + 1 if self._ends else 0
        restarted, self._attempt = attempt != self._attempt, attempt
        if restarted and not self._by_position:
            self._take_back_from(step)
        previous = self._ends[-1].step if self._ends else -math.inf
        self._went_back |= step < previous
        self._stalls += step == previous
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

    def curve(self, name: str) -> Curve:
        kept = sorted({*self._ends, *(point for bucket in self._buckets for point in bucket)})
        across = operator.attrgetter("position" if self._by_position else "step")
        points = tuple((across(point), point.value) for point in kept)
        return Curve(name, points, tuple(dict.fromkeys(map(across, self._restarts))))

    @property
    def _by_position(self) -> bool:
        """Steps that restart or stand still within each epoch are no axis; the order of arrival is."""
        return self._went_back or self._stalls > self.count / 2

    def _take_back_from(self, step: float) -> None:
        """A later attempt does these steps again, and it is its values that count."""
        if step > self._ends[-1].step:
            return
        kept = [[point for point in bucket if point.step < step] for bucket in self._buckets]
        self._buckets = [_extremes(*points) for points in kept if points]
        self._restarts = [point for point in self._restarts if point.step < step]
        self._ends = [self._ends[0], max(self._buckets[-1])] if self._buckets else []
        self._run = self._run if self._buckets else 1
        self.count, self._stalls = len(self._buckets) * self._run, 0


def _extremes(*points: _Point) -> tuple[_Point, _Point]:
    ordered = sorted(points, key=_height)
    return ordered[0], ordered[-1]


class _LineReader:
    """Turns one rank's chunks into whole lines: all of them, or a sample."""

    def __init__(self, full_allowance: float) -> None:
        self._allowance = self._full_allowance = full_allowance
        self._unfinished = ""
        self.barren = 0  # chunks since it last added to a curve

    def pass_over(self, chunk: str) -> None:
        if chunk[-1:] == "\n":
            self._unfinished = ""
        else:
            self.take(chunk)

    def take(self, chunk: str) -> str:
        text = self._unfinished + chunk
        end = max(text.rfind("\n"), text.rfind("\r")) + 1
        self._unfinished = text[end : end + 2 * LONGEST_LINE]
        self._allowance = min(self._allowance, self._full_allowance) + _ALLOWANCE_PER_CHUNK
        if end <= self._allowance:
            self._allowance -= end
            return text[:end]
        self._allowance = 0
        return "\n".join(_sample(text, end))


def _sample(text: str, end: int) -> Iterator[str]:
    """One line from each stretch of `text[:end]`, a loss if it has one, and then the last lines."""
    ending = max(0, end - _ENDING)
    stretch, start = ending // _SAMPLES_PER_CHUNK + 1, 0
    while start < ending:
        loss = text.find("oss", start, min(start + stretch, ending))  # whichever case the L has
        line_start, line_end = _line_around(text, max(loss, start))
        if line_end < ending:
            yield text[line_start:line_end]
        start = max(start + stretch, line_end + 1)
    yield text[_line_around(text, ending)[0] : end]


def _line_around(text: str, index: int) -> tuple[int, int]:
    """Gives up on a line that is too long to hold metrics, with a part that is too long as well."""
    floor, ceiling = max(0, index - 2 * LONGEST_LINE), index + 2 * LONGEST_LINE
    start = max(floor, *(text.rfind(mark, floor, index) + 1 for mark in "\r\n"))
    ends = (text.find(mark, index, ceiling) for mark in "\r\n")
    return start, min((end for end in ends if end >= 0), default=ceiling)
