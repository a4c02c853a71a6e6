"""How an agent waits, and when it stops: on a failure, a signal, the timeout, or word from outside."""

from __future__ import annotations

import contextlib
import math
import queue
import signal
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Protocol

from .events import EventWriter, past_timeout
from .launch import STOP_FILE, Launch

if TYPE_CHECKING:
    from .post import Post

_SHORTEST_TICK, _LONGEST_TICK = 0.05, 0.2  # seconds; a long wait takes less from the ranks' cores
_WAIT_FOR_CAUSE = 3  # seconds; a rank may notice a broken connection before its peer has reported why


def pause_after(waited: float, shortest: float, longest: float) -> float:
    """Between two looks: a small share of the wait so far, so a short one is quick and a long one cheap."""
    return min(longest, max(shortest, waited / 50))


class Stopped(Exception):
    """The job is ending, so the steps that are left are skipped."""


class Helper(Protocol):
    """An engine's cluster, or MPI's launcher."""

    def failure(self) -> Mapping[str, Any] | None: ...


class Vigil:
    def __init__(self, launch: Launch, post: Post, events: EventWriter) -> None:
        self._launch, self._post, self._events = launch, post, events
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()  # safe to use from a signal handler
        self._deadline = time.monotonic() + (launch.timeout or math.inf)
        self._stop_at = math.inf
        self._signal: int | None = None
        self.succeeded, self.overdue = True, False
        self.helper: Helper | None = None

    def catch_signals(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, self._on_signal)

    # Waiting, in the main thread

    def wait(self, condition: Callable[[], bool], seconds: float = math.inf) -> bool:
        start = time.monotonic()
        while not condition():
            if (waited := time.monotonic() - start) >= seconds:
                return False
            with contextlib.suppress(queue.Empty):
                self._wakeups.get(timeout=pause_after(waited, _SHORTEST_TICK, _LONGEST_TICK))
        return True

    def wait_unless_stopped(self, condition: Callable[[], bool], seconds: float = math.inf) -> bool:
        met = self.wait(lambda: self._must_stop() or condition(), seconds)
        if self._stop_at <= time.monotonic() or not self.succeeded:
            self.wait(self._must_stop)
            raise Stopped
        return met

    def wait_for_peers(self, condition: Callable[[], bool], problem: str) -> None:
        seconds = self._launch.limits.roll_call
        if not self.wait_unless_stopped(condition, seconds):
            self.fail(
                summary=f"{problem} within {seconds:g} s", hint="Check that the nodes can reach each other."
            )
            raise Stopped

    def _must_stop(self) -> bool:
        if self._stop_at > time.monotonic():
            self.check_disk()
            if (self._post.out / STOP_FILE).exists():
                self.halt()
            elif self._signal:
                name = signal.Signals(self._signal).name
                self.fail(
                    summary=f"node {self._post.node} was stopped from outside the job, by {name}",
                    outside=True,
                )
            elif time.monotonic() >= self._deadline:
                self.overdue = True
                self.fail(summary=past_timeout(self._launch.timeout), hint="Give it longer with --timeout.")
            elif self.helper and (failure := self.helper.failure()):
                self.fail(**failure)
        return self._stop_at <= time.monotonic()

    # News, from any thread

    def wake(self) -> None:
        self._wakeups.put(None)

    def halt(self, delay: float = 0, succeeded: bool = False) -> None:
        self.succeeded &= succeeded
        self._stop_at = min(self._stop_at, time.monotonic() + delay)
        self.wake()

    def fail(self, **failure: Any) -> None:
        self._events.write("failure", **failure, late=self._stop_at <= time.monotonic())
        has_peers = self._launch.world_size > 1 or self.helper
        self.halt(delay=_WAIT_FOR_CAUSE if failure.get("echo") and has_peers else 0)

    def lose(self, node: int, fate: str, echo: bool = False) -> None:
        self.fail(summary=f"node {node} was lost: its agent {fate}", lost=node, echo=echo)
        self.halt()  # no better cause will be heard

    def check_disk(self) -> None:
        if self._events.error and self.succeeded:
            self.fail_on(self._events.error)

    def fail_on(self, error: OSError) -> None:
        self._events.close()
        here = "If the disk is full, free some space: dtrain delete --older-than 7d"
        remote = "Check that the job may write to --staging, or give its nodes more --disk."
        hint = remote if self._post.mirror else here
        self.fail(summary=f"node {self._post.node} could not go on: {error}", hint=hint)

    def _on_signal(self, number: int, frame: object) -> None:
        self._signal = number
        self.wake()
