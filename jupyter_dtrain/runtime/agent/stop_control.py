"""Decides when an agent stops: on a failure, a signal, the timeout or a request. All its waits are here."""

from __future__ import annotations

import contextlib
import math
import queue
import signal
import threading
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from ..protocol.events import SECONDARY, EventWriter, is_secondary, past_timeout
from ..protocol.launch import STOP_FILE, Launch
from ..system.polling import poll_interval
from ..system.processes import in_background

if TYPE_CHECKING:
    from ..frameworks.engines.engine import Engine
    from ..frameworks.mpi.world import MpiWorld
    from ..protocol.agent_args import AgentArgs
    from ..system.peer_connection import PeerConnection

_SHORTEST_TICK, _LONGEST_TICK = 0.05, 0.2  # seconds; a long wait polls slowly, to spare the ranks' cores
_WAIT_FOR_CAUSE = 3  # seconds; a rank may notice a broken connection before its peer has reported why


class Stopped(Exception):
    """Raised when the job is ending, so that the agent skips its remaining steps."""


class StopController:
    def __init__(self, launch: Launch, args: AgentArgs, events: EventWriter) -> None:
        self._launch, self._args, self._events = launch, args, events
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()  # safe to use from a signal handler
        self._deadline = time.monotonic() + (launch.timeout or math.inf)
        self._stop_at = math.inf
        self._signal: int | None = None
        self._lock = threading.RLock()  # guards the next three attributes
        self._unconfirmed: list[dict[str, Any]] = []  # failures that await the answer to a probe
        self._lost: set[int] = set()
        self._first_failure: Mapping[str, Any] = {}
        self._finished = threading.Event()
        self.succeeded = True
        self.overdue = False  # the job or a collective has timed out, so the ranks' stacks are wanted
        self.sidecar: Engine | MpiWorld | None = None  # runs beside the ranks; its failure ends the job
        self.coordinator: PeerConnection | None = None

    def catch_signals(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, self._on_signal)

    def start_heartbeat(self) -> None:
        """Writes an event whenever there has been none for a while, so that silence means a frozen agent."""
        interval = self._launch.limits.heartbeat / 4

        def beat() -> None:
            while not self._finished.wait(self._events.written_at + interval - time.monotonic()):
                if time.monotonic() >= self._events.written_at + interval:
                    self._events.write("heartbeat")

        in_background(beat)

    def finish(self) -> None:
        """Waits until the cause of any failure is known. A silent peer is lost before this times out."""
        self.wait(lambda: not self._unconfirmed, 3 * self._launch.limits.heartbeat)
        if not self._args.relay:  # a controller needs heartbeats until the agent exits
            self._finished.set()

    @property
    def may_restart(self) -> bool:
        """Tells whether the platform may run this node again: it was stopped from outside, with no --retries.

        Only a job's sole node may be restarted, since one of several could not rejoin its peers.
        """
        interrupted = self._first_failure.get("outside") or self._first_failure.get("killed")
        is_alone = len(self._launch.nodes) == 1
        return bool(self._signal and interrupted) and is_alone and not self._launch.retries

    # Waiting, in the main thread

    def wait(self, condition: Callable[[], bool], seconds: float = math.inf) -> bool:
        start = time.monotonic()
        while not condition():
            if (waited := time.monotonic() - start) >= seconds:
                return False
            with contextlib.suppress(queue.Empty):
                self._wakeups.get(timeout=poll_interval(waited, _SHORTEST_TICK, _LONGEST_TICK))
        return True

    def wait_unless_stopped(self, condition: Callable[[], bool], seconds: float = math.inf) -> bool:
        met = self.wait(lambda: self._must_stop() or condition(), seconds)
        if self._stop_at <= time.monotonic() or not self.succeeded:
            self.wait(self._must_stop)
            raise Stopped
        return met

    def wait_for_peers(self, condition: Callable[[], bool], problem: str) -> None:
        seconds = self._launch.limits.rendezvous
        if not self.wait_unless_stopped(condition, seconds):
            self.fail(
                summary=f"{problem} within {seconds:g} s", hint="Check that the nodes can reach each other."
            )
            raise Stopped

    def _must_stop(self) -> bool:
        if self._stop_at > time.monotonic():
            self.check_disk()
            if (self._args.out / STOP_FILE).exists():
                self.stop()
            elif self._signal:
                name = signal.Signals(self._signal).name
                self.fail(
                    summary=f"node {self._args.node} was stopped from outside the job, by {name}",
                    outside=True,
                )
            elif time.monotonic() >= self._deadline:
                self.overdue = True
                self.fail(summary=past_timeout(self._launch.timeout), hint="Give it longer with --timeout.")
            elif self.sidecar and (failure := self.sidecar.failure()):
                self.fail(probe=True, **failure)
        return self._stop_at <= time.monotonic()

    # Called from any thread

    def wake(self) -> None:
        self._wakeups.put(None)

    def stop(self, delay: float = 0, succeeded: bool = False) -> None:
        self.succeeded &= succeeded
        self._stop_at = min(self._stop_at, time.monotonic() + delay)
        self.wake()

    def fail(self, probe: bool = False, **failure: Any) -> None:
        """Reports a failure and stops the job.

        With `probe`, a lost peer may be the real cause. The failure is then written as secondary, and again
        without that mark once all nodes have answered.
        """
        with self._lock:
            failure = {"time": time.time(), "late": self._stop_at <= time.monotonic(), **failure}
            if not failure["late"]:
                self._first_failure = self._first_failure or failure
                self.overdue |= bool(failure.get("timed_out"))
            if probe and not failure["late"] and self.coordinator and len(self._launch.nodes) > 1:
                self._events.write("failure", **{**failure, SECONDARY: True}, unconfirmed=True)
                self._unconfirmed.append(failure)
                if len(self._unconfirmed) == 1:
                    self.coordinator.send("probe")
            else:
                self._events.write("failure", **failure)
            has_peers = self._launch.world_size > 1 or self.sidecar
            self.stop(delay=_WAIT_FOR_CAUSE if is_secondary(failure) and has_peers else 0)

    def handle_probe(self, kind: str) -> None:
        """Answers a ping, or confirms the failures that waited for all nodes to answer."""
        if kind == "ping" and self.coordinator:
            self.coordinator.send("pong")
        elif kind == "answered":
            with self._lock:
                for failure in self._unconfirmed:
                    self._events.write("failure", **failure)
                self._unconfirmed = []

    def note_lost(self, node: int, reason: str, *, silent: bool, secondary: bool = False) -> None:
        with self._lock:
            if node not in self._lost:
                self._lost.add(node)
                # A node that never answered a failure's probe counts as lost before that failure.
                marks: dict[str, Any] = {"late": False} if self._unconfirmed else {}
                marks.update({SECONDARY: secondary, "silent": silent})
                self.fail(summary=f"node {node} was lost: its agent {reason}", lost=node, **marks)
            self._unconfirmed = []
            self.stop()  # without delay, since no better cause will arrive

    def check_disk(self) -> None:
        if self._events.error and self.succeeded:
            self.fail_on(self._events.error)

    def fail_on(self, error: OSError) -> None:
        self._events.close()
        here = "If the disk is full, free some space: dtrain delete --older-than 7d"
        remote = "Check that the job may write to --staging, or give its nodes more --disk."
        hint = remote if self._args.mirror else here
        self.fail(summary=f"node {self._args.node} could not go on: {error}", hint=hint)

    def _on_signal(self, number: int, frame: object) -> None:
        self._signal = number
        self.wake()
