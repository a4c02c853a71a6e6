"""Runs a rehearsal until it has made a few steps, ends, fails, or runs out of time."""

from __future__ import annotations

import math
import re
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from ...backends.base import ProgressFn
from ...escapes import uncoloured
from ...runtime.protocol.events import Event, EventReader, first_cause, source_of
from ...status.log_tail import LogTail
from ...status.metric_parser import LONGEST_LINE, printed_metrics
from .sandbox import Sandbox
from .scale_down import ScaledJob

# In seconds.
_TICK = 0.05
_BATCH = 0.2  # the longest spent reading events at a time, so that a flood of output never delays the end
_AFTER_STEPS = 0.5  # the wait after the last step, for a failure that is about to be reported
_FOR_SILENT_RANKS = 3  # the wait for ranks that have reported nothing, and may just be slow to start
_FOR_THE_CAUSE = 10  # the wait after a failure, since the first to be reported may not be the cause

ENOUGH_STEPS = 3
_MOST_LINES = 200  # the most lines that are read from one chunk of output
_MOST_KINDS = 10_000  # different lines that are counted for each source
_ALL_BUT_LETTERS = re.compile(r"[\W\d_]+")
# Matches lines that repeat before training has begun, and so are not steps.
_STARTUP_LINE = re.compile(
    r"warn|deprecat|download|fetching|loading|generating|extracting|retry|waiting|^\W*(map|filter)\b"
    r"|\d ?[kmg]?i?B/s|\.(cc|cpp):\d+\]",
    re.IGNORECASE,
)


class StepCounter:
    """Counts each repeated report as a step: the same metrics, or the same line with other numbers."""

    def __init__(self) -> None:
        self._kinds: defaultdict[str, Counter[object]] = defaultdict(Counter)
        self.made: dict[str, int] = {}  # the number of steps, for each source that has reported any

    def add(self, event: Event) -> None:
        if event["kind"] == "metrics":
            self._count(source_of(event), tuple(event["values"]), is_metrics=True)
        elif event["kind"] == "log":
            self._read(source_of(event), event["text"])

    def _read(self, source: str, text: str) -> None:
        seen = set()
        for raw in text.replace("\b", "").splitlines()[-_MOST_LINES:]:
            line = uncoloured(raw[:LONGEST_LINE]).strip()
            kind = _ALL_BUT_LETTERS.sub("", line)
            # A printed table or model repeats its lines too, but all at once.
            if any(printed_metrics(line)) or (line and kind not in seen and not _STARTUP_LINE.search(line)):
                self._count(source, kind, is_metrics=False)
                seen.add(kind)

    def _count(self, source: str, kind: object, *, is_metrics: bool) -> None:
        """Counts one report. A printed line counts only once it repeats, since it may be a banner."""
        kinds = self._kinds[source]
        if kind in kinds or len(kinds) < _MOST_KINDS:
            kinds[kind] += 1
            if is_metrics or kinds[kind] > 1:
                self.made[source] = max(self.made.get(source, 0), kinds[kind])


@dataclass
class RehearsalOutcome:
    steps: StepCounter = field(default_factory=StepCounter)
    tail: LogTail = field(default_factory=LogTail)
    failures: list[Event] = field(default_factory=list)
    finished: dict[str, int] = field(default_factory=dict)  # the ranks that ran to their end, by source
    problems: dict[str, str] = field(default_factory=dict)  # why a variable could not be saved, by its name
    complete: bool = False  # the whole job ran to its end
    seconds: float = 0

    def add(self, event: Event) -> None:
        self.steps.add(event)
        match event["kind"]:
            case "log":
                self.tail.feed(source_of(event), event["text"])
            case "failure":
                self.failures.append(event)
            case "rank" if event["state"] == "succeeded":
                self.finished[source_of(event)] = event["rank"]
            case "results":
                self.problems |= event["problems"]

    @property
    def cause(self) -> Event | None:
        return first_cause(self.failures)

    @property
    def lagging_ranks(self) -> list[str]:
        """Returns the ranks that report progress, but have not yet made enough steps."""
        behind = (source for source, made in self.steps.made.items() if made < ENOUGH_STEPS)
        return sorted(each for each in behind if each.startswith("rank") and each not in self.finished)

    @property
    def progressed(self) -> bool:
        return max(self.steps.made.values(), default=0) >= ENOUGH_STEPS and not self.lagging_ranks


def run(
    scaled: ScaledJob, bundle: Path, sandbox: Sandbox, limit: float, show: ProgressFn
) -> RehearsalOutcome:
    def add(event: Event) -> None:
        outcome.add(event)
        if event["kind"] == "rank" and "pid" in event:
            sandbox.kill_on_exit(event["pid"])

    outcome, events, started = RehearsalOutcome(), EventReader(sandbox.out), time.monotonic()
    sandbox.start_agents(scaled.python, bundle, scaled.launch, scaled.env)
    failed_at = progressed_at = math.inf
    while True:
        codes = sandbox.exit_codes()  # read first, so that an agent's last events are not missed
        caught_up = events.read_batch(add, _BATCH)
        before, now = outcome.seconds, time.monotonic() - started
        outcome.seconds = now
        if caught_up and any(codes) and not outcome.failures:
            summary = f"an agent has ended without a report. {sandbox.last_error()}".strip()
            outcome.failures.append({"time": time.time(), "summary": summary})
        if caught_up and None not in codes:
            outcome.complete = not outcome.failures
            return outcome
        if outcome.failures:
            failed_at = min(failed_at, now)
            end = failed_at + _FOR_THE_CAUSE
        else:
            progressed_at = min(progressed_at, now) if outcome.progressed else math.inf
            all_heard = len({*outcome.steps.made, *outcome.finished}) >= scaled.launch.world_size
            end = min(limit, progressed_at + (_AFTER_STEPS if all_heard else _FOR_SILENT_RANKS))
        if now >= end:
            return outcome
        if int(now) > int(before):
            made = min(ENOUGH_STEPS, min(outcome.steps.made.values(), default=0))
            show(f"Rehearsing: {made} of {ENOUGH_STEPS} steps, {now:.0f} s of at most {limit:g}")
        time.sleep(_TICK if caught_up else 0)
