"""Builds a job's snapshot from its events, in bounded memory. A new follower reads them all again."""

from __future__ import annotations

import dataclasses
import time
from collections import deque

from ..runtime.protocol.events import Event, past_timeout, source_of
from ..runtime.protocol.launch import Launch
from ..runtime.protocol.manifest import RETURNED
from ..snapshot import Attempt, Failure, Snapshot, State
from ..store.record import Record
from .attempt_state import AttemptState
from .hang_detector import HangDetector
from .log_tail import LogTail
from .metrics import Curves
from .splits import Splits
from .usage import UsageMeter

_FIGURES_KEPT = 4
_MOST_WARNINGS = 100
_DEADLINE_DRIFT = 2  # seconds; a smaller change is not worth saving the snapshot again
_FARTHEST_DEADLINE = 1e10  # seconds from now; a snapshot can't hold a date much beyond it
_UNDISTRIBUTED = (
    "The code {}, so from there on no batch was shared, and each rank ran as the code says. "
    "Add --distribute=false to run it so from the start."
)


class SnapshotBuilder:
    def __init__(self, record: Record, launch: Launch) -> None:
        self._first, self._launch = record.first_snapshot(), launch
        self._tail, self._curves, self._splits = LogTail(), Curves(), Splits()
        self.hangs, self._meter = HangDetector(launch), UsageMeter(launch)
        self.attempt_state, self.earlier = AttemptState(launch), tuple[Attempt, ...]()
        self._kept: tuple[str, ...] = ()
        self._problems: list[str] = []  # why variables that were asked for could not be saved
        self._warnings = dict.fromkeys(record.warnings)
        self._started_at: float | None = None
        self._deadline = 0.0
        self.figures: deque[str] = deque(maxlen=_FIGURES_KEPT)

    def begin(self, launch: Launch, earlier: tuple[Attempt, ...]) -> None:
        """Makes the attempt of `launch` the current one. Other attempts' events add only output and usage."""
        self.attempt_state, self.earlier, self._kept = AttemptState(launch), earlier, ()
        self.hangs.begin(launch.attempt)

    def add(self, event: Event) -> None:
        if event["kind"] == "attempt":
            self._tail.divide(source_of(event), event["text"])
            return
        self._curves.add(event)
        self.hangs.add(event)
        self._meter.add(event)
        self._splits.add(event)
        if is_current := event["attempt"] == self.attempt_state.launch.attempt:
            self.attempt_state.add(event)
        match event["kind"]:
            case "log":
                self._tail.feed(source_of(event), event["text"])
            case "figure":
                self.figures.append(event["png"])
            case "rank":
                self._started_at = self._started_at or event["time"]
            case "results" if is_current:
                asked, problems = self._first.pull, event["problems"]
                self._problems = [why for name, why in problems.items() if name in asked or name == RETURNED]
                # An earlier release's agents save only what was asked for, and don't list it.
                self._kept = tuple(event.get("kept", (name for name in asked if name not in problems)))
            case "undistributed":
                self._warnings[_UNDISTRIBUTED.format(event["reason"])] = None
            case "warning" if len(self._warnings) < _MOST_WARNINGS:
                self._warnings[event["text"]] = None

    def snapshot(
        self, *, finished: bool, cancelled_at: float | None, activity: str, retrying: bool, why_no_retry: str
    ) -> Snapshot:
        """Returns the job's snapshot. While it is `retrying`, an attempt's failure is not yet the job's."""
        attempt = self.attempt_state
        cause = attempt.cause(cancelled_at) if finished or not attempt.is_probing else None
        failure = self._failure(cause, why_no_retry) if cause and not retrying else None
        if not finished:
            state = State.RUNNING if self._started_at else State.PENDING
            activity = self._activity(activity, cause, retrying, cancelling=bool(cancelled_at))
        elif attempt.succeeded:
            state = State.SUCCEEDED
        elif cancelled_at and not failure:
            state = State.CANCELLED
        else:
            state = State.FAILED
            failure = failure or Failure("the job was stopped, and no node said why")
        began_at = self.earlier[-1].ended_at if self.earlier else self._first.submitted_at
        ended_at = max(began_at, attempt.last_change_at, 0 if attempt.succeeded else cancelled_at or 0)
        return dataclasses.replace(
            self._first,
            state=state,
            as_of=time.time(),
            started_at=self._started_at,
            ended_at=ended_at if finished else None,
            activity=activity,
            details=attempt.details(),
            ranks=attempt.ranks(finished, cause),
            tail=self._tail.lines(),
            log_lines=self._tail.count,
            curves=self._curves.curves(),
            splits=self._splits.splits(),
            warnings=(*self._warnings, *(self._problems if attempt.succeeded else ())),
            kept=tuple(name for name in self._kept if name != RETURNED),
            attempts=self.earlier,
            stacks=self.hangs.stacks(finished=finished),
            usage=self._meter.usage(finished=finished),
            failure=failure,
            timeout=self._launch.timeout,
            deadline=None if finished else self._current_deadline(),
        )

    def _current_deadline(self) -> float | None:
        """Returns when the timeout runs out, by this machine's wall clock as it is set now."""
        timeout, elapsed = self.attempt_state.launch.timeout, self.attempt_state.seconds_since_start
        if not timeout or elapsed is None or timeout > _FARTHEST_DEADLINE:
            return None
        if abs((deadline := time.time() + timeout - elapsed) - self._deadline) > _DEADLINE_DRIFT:
            self._deadline = deadline
        return self._deadline

    def _failure(self, cause: Event, why_no_retry: str) -> Failure:
        attempt, summary = self.attempt_state, cause["summary"]
        if summary == past_timeout(attempt.launch.timeout):  # a later attempt is given only what is left
            summary = past_timeout(self._launch.timeout)
        hints = attempt.hint_for(cause), why_no_retry if attempt.interrupted else ""
        return Failure(summary, cause.get("traceback", ""), "\n".join(filter(None, hints)))

    def _activity(self, reported: str, cause: Event | None, retrying: bool, cancelling: bool) -> str:
        if cancelling and (retrying or not cause):
            return reported or "cancelling"
        if self.attempt_state.is_probing:
            return reported or "a rank has failed; checking whether a node was lost"
        if cause and retrying:
            return reported or f"about to start attempt {len(self.earlier) + 2}, since {cause['summary']}"
        return reported or ("stopping the other ranks" if cause else self.attempt_state.activity())
