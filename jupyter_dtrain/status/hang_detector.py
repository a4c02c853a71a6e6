"""Detects a job that makes no progress, asks for its ranks' stacks, and chooses which dump to show."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from pathlib import Path

from ..errors import Refused
from ..runtime.protocol.events import Event, is_secondary, steady_time
from ..runtime.protocol.launch import TIMEOUT_REQUEST, Launch
from ..snapshot import Stacks
from ..store import stack_requests
from ..store.heartbeat import wall_clock_offset
from ..store.job_folder import JobFolder
from .stack_dump import StackDump

_PROGRESS = frozenset({"log", "metrics", "figure", "rank"})
_SHOWN_FOR = 60  # seconds for which the card shows stacks that a user has asked for
_FINAL_OUTPUT = 60  # seconds of output that count as the end of a hung job, and not as progress
_LONGEST_BACK_OFF = 3600
_MOST_IN_ANSWER = 1024  # the most groups of ranks in an answer to a user's request


class HangDetector:
    def __init__(self, launch: Launch) -> None:
        self._launch, self._attempt = launch, -1
        self._lags: dict[int, float] = {}  # by node: the smallest lag of its steady time behind our clock
        self._served: list[Path] = []  # the requests that the latest dump will answer
        self.begin(0)

    def begin(self, attempt: int) -> None:
        """Forgets all that was known of earlier attempts."""
        if attempt > self._attempt:
            self._attempt, self._failing = attempt, False
            self._nodes: dict[int, str] = {}
            self._ranks: dict[int, str] = {}
            self._progress_at: dict[int, float] = {}  # by node: the steady time of its last progress
            self._last_progress_at = 0.0  # by the nodes' wall clocks
            self._waiting_ranks: set[int] = set()  # ranks that failed while they waited for others
            self._collective_timed_out = False
            self._clock_offset = wall_clock_offset()
            self._latest: StackDump | None = None
            self._before: StackDump | None = None  # the previous dump, shown until the latest is complete
            self._lags.clear()
            self._served.clear()

    def add(self, event: Event) -> None:
        attempt, at, kind, node = event["attempt"], event["time"], event["kind"], event["node"]
        if attempt > self._attempt:
            self.begin(attempt)
        if attempt < self._attempt or not at:
            return
        if kind == "node" and event["state"] == "up":  # a restarted agent's steady time begins anew
            self._lags.pop(node, None)
            self._progress_at[node] = steady_time(event)
        if (lag := self._now() - steady_time(event)) < self._lags.get(node, math.inf):
            self._lags[node] = lag
        if kind in _PROGRESS:
            self._progress_at[node] = steady_time(event)
            self._last_progress_at = max(self._last_progress_at, at)
            for each in (self._latest, self._before):
                if each and at < each.resumed_at:
                    each.resumed_at = at
        if kind == "rank":
            self._ranks[event["rank"]] = event["state"]
        elif kind == "node":
            self._nodes[node] = "succeeded" if event.get("succeeded") else event["state"]
            if event["state"] == "ended" and self._latest:
                self._latest.stop_awaiting(node, self._ranks)
        elif kind == "failure":
            self._failing = True
            self._collective_timed_out |= bool(event.get("timed_out") and not event.get("late"))
            if is_secondary(event) and "rank" in event:
                self._waiting_ranks.add(event["rank"])
        elif kind == "stacks":
            self._add_answer(event)

    def ask_if_due(self, folder: JobFolder, ask: Callable[[str], None]) -> None:
        """Answers users' requests, and asks for stacks if needed. Call it once all events are added."""
        now = self._now()
        if latest := self._latest:
            if not latest.is_complete(now):
                return
            is_last = latest.reason == "timeout"  # no dump follows a timeout's, so it answers every request
            if served := stack_requests.waiting(folder) if is_last else self._served:
                stack_requests.answer(folder, served, latest.stacks(_MOST_IN_ANSWER))
                self._served = []
            if is_last:
                return
        requests, quiet = stack_requests.waiting(folder), self._quiet(now)
        if not requests and not self._is_due(quiet, now):
            return
        new = StackDump(self._launch, round(now, 3), self._attempt, quiet)
        if "running" in self._ranks.values():
            try:
                ask(new.name)
            except Refused as refusal:
                new.refusal = str(refusal)
        self._open(new)
        self._served = requests

    def stacks(self, *, finished: bool) -> Stacks | None:
        latest, now = self._latest, self._now()
        if latest and (latest.reason == "timeout" or latest.is_complete(now)):
            shown: StackDump | None = latest
        else:
            shown = self._before
        return shown.on_card() if shown and self._is_relevant(shown, now, finished=finished) else None

    def _now(self) -> float:
        """Returns the wall clock's time, and shifts the saved times if that clock has been stepped."""
        if abs(step := round(wall_clock_offset() - self._clock_offset)) > 1:
            self._clock_offset += step
            self._lags = {node: lag + step for node, lag in self._lags.items()}
            for each in filter(None, (self._latest, self._before)):
                each.at += step
        return time.time()

    def _is_relevant(self, shown: StackDump, now: float, *, finished: bool) -> bool:
        if finished and set(self._nodes.values()) == {"succeeded"}:
            return False
        if shown.reason == "asked":
            return not finished and bool(self._ranks) and now - shown.at < _SHOWN_FOR
        if shown.reason == "timeout" or shown.resumed_at == math.inf:
            return True
        went_on_for = self._last_progress_at - shown.resumed_at
        return finished and went_on_for < min(_FINAL_OUTPUT, self._launch.limits.stall)

    def _add_answer(self, event: Event) -> None:
        latest = self._latest
        if latest and latest.reason == "timeout":
            if event["ask"] != TIMEOUT_REQUEST:
                return
        elif event["ask"] == TIMEOUT_REQUEST:
            latest = self._open(StackDump(self._launch, event["time"], self._attempt, 0, last=True))
            if self._collective_timed_out:
                latest.gave_up = set(self._waiting_ranks)
        elif not latest or event["ask"] != latest.name:  # an earlier or remote follower asked for this dump
            named = StackDump.named(self._launch, event["ask"])
            if not named or named.attempt != self._attempt or (latest and named.at < latest.at):
                return
            latest = self._open(named)
        latest.add(event, self._ranks)

    def _open(self, new: StackDump) -> StackDump:
        new.begin(self._nodes, self._ranks)
        self._before, self._latest = self._latest, new
        return new

    def _stall(self) -> StackDump | None:
        """Returns the latest dump, if it was taken in a stall that still lasts."""
        latest = self._latest
        return latest if latest and latest.reason == "stalled" and latest.resumed_at == math.inf else None

    def _quiet(self, now: float) -> float:
        """Returns the seconds since any rank showed progress. The nodes' clocks may differ from ours."""
        if self._failing or "running" not in self._ranks.values():
            return 0
        if stall := self._stall():
            return stall.quiet + max(0, now - stall.at)
        return max(0, now - max(at + self._lags[node] for node, at in self._progress_at.items()))

    def _is_due(self, quiet: float, now: float) -> bool:
        stall = self._stall()
        backed_off = not stall or now - stall.at >= min(stall.quiet, _LONGEST_BACK_OFF)
        return quiet >= self._launch.limits.stall and backed_off
