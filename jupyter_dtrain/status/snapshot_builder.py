"""Folds a job's events into its snapshot, in bounded memory. A new follower folds them all again."""

from __future__ import annotations

import dataclasses
import math
import time
from collections import deque
from collections.abc import Iterable

from ..runtime.protocol.events import Event, past_timeout, source_of
from ..runtime.protocol.launch import Launch
from ..runtime.protocol.manifest import RETURNED
from ..snapshot import Attempt, Failure, Snapshot, State
from ..store.record import Record
from .attempt_state import AttemptState
from .hang_detector import HangDetector
from .log_tail import LogTail
from .metrics import Curves
from .usage import UsageMeter

_FIGURES_KEPT = 4
_MOST_WARNINGS = 100
_SHORTEST_ATTEMPT = 1  # second
_DEADLINE_DRIFT = 2  # seconds; a smaller change is not worth saving the snapshot again
_FARTHEST_DEADLINE = 1e10  # seconds from now; a snapshot can't hold a date much beyond it


class SnapshotBuilder:
    def __init__(self, record: Record, launch: Launch) -> None:
        self._first, self._launch = record.first_snapshot(), launch
        self._tail, self._curves = LogTail(), Curves()
        self.hangs, self._meter = HangDetector(launch), UsageMeter(launch)
        self.course, self._earlier = AttemptState(launch), tuple[Attempt, ...]()
        self._kept: tuple[str, ...] = ()
        self._problems: list[str] = []  # with the variables that were asked for
        self._warnings = dict.fromkeys(record.warnings)
        self._started_at: float | None = None
        self._why_no_retry = ""
        self._deadline = 0.0
        self.figures: deque[str] = deque(maxlen=_FIGURES_KEPT)

    def begin(self, launch: Launch, earlier: tuple[Attempt, ...]) -> None:
        """Makes that attempt the present one. Of the others' events, only what they put out counts."""
        self.course, self._earlier, self._kept = AttemptState(launch), earlier, ()
        self.hangs.begin(launch.attempt)

    def add(self, event: Event) -> None:
        if event["kind"] == "attempt":
            self._tail.divide(source_of(event), event["text"])
            return
        self._curves.add(event)
        self.hangs.add(event)
        self._meter.add(event)
        if is_present := event["attempt"] == self.course.launch.attempt:
            self.course.add(event)
        match event["kind"]:
            case "log":
                self._tail.feed(source_of(event), event["text"])
            case "figure":
                self.figures.append(event["png"])
            case "rank":
                self._started_at = self._started_at or event["time"]
            case "results" if is_present:
                asked, problems = self._first.pull, event["problems"]
                self._problems = [why for name, why in problems.items() if name in asked or name == RETURNED]
                self._kept = tuple(event.get("kept", (name for name in asked if name not in problems)))
            case "warning":
                self._warn([event["text"]])

    @property
    def seconds_left(self) -> float:
        """Of the job's timeout."""
        return (self.course.launch.timeout or math.inf) - self.course.seconds_run

    @property
    def retry_is_due(self) -> bool:
        return self.course.interrupted and not self._obstacle()

    def give_up(self, why: str) -> None:
        self._why_no_retry = why

    def snapshot(self, *, over: bool, cancelled_at: float | None, activity: str = "") -> Snapshot:
        course, retrying = self.course, self.retry_is_due
        cause = course.cause(cancelled_at) if over or not course.undecided else None
        failure = self._describe(cause) if cause and not retrying else None
        if not over:
            state = State.RUNNING if self._started_at else State.PENDING
            activity = self._activity(activity, cause, retrying, cancelling=bool(cancelled_at))
        elif course.succeeded:
            state = State.SUCCEEDED
        elif cancelled_at and not failure:
            state = State.CANCELLED
        else:
            state = State.FAILED
            failure = failure or Failure("the job was stopped, and no node said why")
        began_at = self._earlier[-1].ended_at if self._earlier else self._first.submitted_at
        ended_at = max(began_at, course.last_news_at, 0 if course.succeeded else cancelled_at or 0)
        return dataclasses.replace(
            self._first,
            state=state,
            as_of=time.time(),
            started_at=self._started_at,
            ended_at=ended_at if over else None,
            activity=activity,
            details=course.details(),
            ranks=course.ranks(over, cause),
            tail=self._tail.lines(),
            log_lines=self._tail.count,
            curves=self._curves.curves(),
            warnings=(*self._warnings, *(self._problems if course.succeeded else ())),
            kept=tuple(name for name in self._kept if name != RETURNED),
            attempts=self._earlier,
            stacks=self.hangs.stacks(over=over),
            usage=self._meter.usage(over=over),
            failure=failure,
            timeout=self._launch.timeout,
            deadline=None if over else self._present_deadline(),
        )

    def _present_deadline(self) -> float | None:
        """Returns when the timeout runs out, by this machine's wall clock as it is set now."""
        timeout, elapsed = self.course.launch.timeout, self.course.seconds_since_start
        if not timeout or elapsed is None or timeout > _FARTHEST_DEADLINE:
            return None
        if abs((deadline := time.time() + timeout - elapsed) - self._deadline) > _DEADLINE_DRIFT:
            self._deadline = deadline
        return self._deadline

    def _warn(self, texts: Iterable[str]) -> None:
        for text in texts:
            if len(self._warnings) < _MOST_WARNINGS:
                self._warnings[text] = None

    def _obstacle(self) -> str:
        """Why an interruption is not followed by another attempt, as advice."""
        retries, resume = self._first.retries, f"To go on from its checkpoints: --resume {self._first.id}"
        if not retries:
            return "With --retries N, a job starts again by itself after a failure of this kind."
        if len(self._earlier) >= retries:
            return (
                f"That was the last of the {retries + 1} attempts that --retries {retries} allows. {resume}"
            )
        if self.seconds_left < _SHORTEST_ATTEMPT:
            return f"Its --timeout left no time for another attempt. {resume}"
        return self._why_no_retry and f"{self._why_no_retry} {resume}"

    def _describe(self, cause: Event) -> Failure:
        course, summary = self.course, cause["summary"]
        if summary == past_timeout(course.launch.timeout):  # a later attempt is given only what is left
            summary = past_timeout(self._launch.timeout)
        hints = course.hint_for(cause), self._obstacle() if course.interrupted else ""
        return Failure(summary, cause.get("traceback", ""), "\n".join(filter(None, hints)))

    def _activity(self, told: str, cause: Event | None, retrying: bool, cancelling: bool) -> str:
        if cancelling and (retrying or not cause):
            return told or "cancelling"
        if self.course.undecided:
            return told or "a rank has failed; checking whether a node was lost"
        if cause and retrying:
            return told or f"about to start attempt {len(self._earlier) + 2}, since {cause['summary']}"
        return told or ("stopping the other ranks" if cause else self.course.activity())
