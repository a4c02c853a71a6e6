"""The steward: one process on the cluster that sees a job through, whether or not a follower is watching."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import queue
import time
from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Protocol

from ..protocol.launch import TOKEN_VARIABLE, Launch
from ..system.network import host_and_port
from ..system.processes import in_background
from . import batches
from .batches import Slice, State
from .checkpoint_cache import CLEARED, CheckpointCache

_PART_BYTES = 16 << 20
_QUICKEST, _SLOWEST = 0.02, 5  # seconds between two reports; the older the job, the longer
_SECONDS_TO_SAVE = 600  # that a stopped node has for its files


class Lost(Exception):
    """A machine is gone. Its text completes "its agent …", and names the machine."""


class Unsatisfiable(Exception):
    """The cluster will never have room. After its first line, advice."""


class NodeProvider(Protocol):
    """The machines of one job, as an engine lends them."""

    def reserve(self) -> str:
        """What it is still waiting for, or "" once each node has a machine. Returns within a second."""

    def host(self, node: int) -> str:
        """The address at which the other machines reach it."""

    def call(self, node: int, function: str, *arguments: Any) -> Any:
        """Run that function of `station` on the node's machine, once. Called from a thread for each node."""

    def told_to_stop(self) -> bool: ...

    def last_ask(self) -> str:
        """The name of the latest request for stacks, if there has been one. It does not block."""


class JobController:
    def __init__(
        self, launch: Launch, luggage: Path, depot: Path, crew: NodeProvider, env: Mapping[str, str]
    ) -> None:
        """`env` is for the agents, and holds the job's secrets."""
        self._launch, self._luggage, self._depot, self._crew = launch, luggage, depot, crew
        self._env = {**env, TOKEN_VARIABLE: os.urandom(32).hex()}
        self._safe = CheckpointCache(depot)
        self._suffix = os.urandom(4).hex()
        self._state, self._written = State(), 0
        self._last_written: State | None = None
        self._started = time.monotonic()
        self._stopping_since = math.inf
        self._leader: Future[str] = Future()
        self._reports: queue.Queue[tuple[int, list[Slice], str | None]] = queue.Queue(4)

    def run(self) -> bool:
        """Whether the job succeeded. By then the depot is complete, and the machines are cleared."""
        self._depot.mkdir(parents=True, exist_ok=True)
        try:
            if self._reserve():
                self._gather()
        except Unsatisfiable as error:
            self._state.error = str(error)
        state = self._state
        state.activity, state.over = "", True
        self._write([])
        return len(state.gone) == len(self._launch.nodes) and not (state.error or any(state.gone.values()))

    def _reserve(self) -> bool:
        while not self._told_to_stop():
            self._state.activity = self._crew.reserve()
            if not self._state.activity:
                return True
            self._write([])
            if time.monotonic() - self._started > (self._launch.timeout or math.inf):
                raise Unsatisfiable(
                    f"the job was still {self._state.activity} at its timeout of {self._launch.timeout:g} s\n"
                    "Ask for less, or give it longer with --timeout."
                )
        return False

    def _gather(self) -> None:
        nodes = range(len(self._launch.nodes))
        attendants = [in_background(self._attend, node) for node in nodes]
        slices: list[Slice] = []
        due = 0.0
        while len(self._state.gone) < len(nodes):
            if self._told_to_stop() or any(self._state.gone.values()):
                self._stopping_since = min(self._stopping_since, time.monotonic())
            with contextlib.suppress(queue.Empty):
                node, more, ending = self._reports.get(timeout=min(0.2, self._pause()))
                slices += more
                if ending is not None:
                    self._state.gone[str(node)] = ending
            if time.monotonic() >= due or sum(len(data) for *_, data in slices) >= _PART_BYTES:
                self._write(slices)
                slices, due = [], time.monotonic() + self._pause()
        self._write(slices)
        for slices in self._safe.hand_over(_PART_BYTES):
            self._write(slices)
        for attendant in attendants:
            attendant.join(timeout=30)

    def _attend(self, node: int) -> None:
        name = f"dtrain-{self._launch.job_id}-{node}-{self._suffix}"
        try:
            if self._start(node, name):
                self._watch(node, name)
            else:
                self._reports.put((node, [], ""))
        except Lost as error:
            self._reports.put((node, [], str(error)))
        except Exception as error:
            self._reports.put((node, [], f"could not work on {self._crew.host(node)}: {error}"))
        with contextlib.suppress(Exception):
            self._crew.call(node, "clear", name)

    def _start(self, node: int, name: str) -> bool:
        """False if the job was stopped first."""
        with open(self._luggage, "rb") as file:
            while self._stopping_since == math.inf and (part := file.read(_PART_BYTES)):
                self._crew.call(node, "receive", name, file.tell() - len(part), part)
        while node and not self._leader.done() and self._stopping_since == math.inf:
            time.sleep(0.01)
        if self._stopping_since < math.inf:
            return False
        host, leader = self._crew.host(node), self._leader.result() if node else ""
        lease = max(10 * _SLOWEST, 5 * self._launch.limits.heartbeat)
        port = self._crew.call(node, "start", name, node, host, leader, self._env, lease)
        if not node:
            self._leader.set_result(host_and_port(host, port))
        return True

    def _watch(self, node: int, name: str) -> None:
        sent: dict[str, int] = {}
        patience, asked = 2 * self._launch.limits.stop_grace + _SECONDS_TO_SAVE, False
        passed_on, heard_at, frozen = "", time.monotonic(), False
        while True:
            overdue = self._stopping_since < math.inf and frozen
            overdue |= time.monotonic() - self._stopping_since > patience
            if overdue or (self._stopping_since < math.inf and not asked):
                self._crew.call(node, "stop", name, overdue)
                asked = True
            if (ask := self._crew.last_ask()) != passed_on:
                self._crew.call(node, "ask", name, passed_on := ask)
            slices, ending = self._crew.call(node, "report", name, sent)
            heard_at = time.monotonic() if slices or not sent else heard_at
            frozen = time.monotonic() - heard_at > 2 * self._launch.limits.heartbeat  # an agent keeps writing
            for path, offset, _, data in slices:
                if offset == CLEARED:
                    del sent[path]
                else:
                    sent[path] = offset + len(data)
            if (others := self._safe.keep(slices)) or ending is not None:
                self._reports.put((node, others, ending))
            if ending is not None:
                return
            awaits_receipt = len(others) < len(slices)
            if not awaits_receipt and sum(len(data) for *_, data in slices) < _PART_BYTES // 16:
                time.sleep(min(0.25, self._pause()) if asked else min(1, self._pause()))

    def _told_to_stop(self) -> bool:
        self._state.cancelled = self._state.cancelled or self._crew.told_to_stop()
        return self._state.cancelled

    def _pause(self) -> float:
        """A short job is watched closely, and a long one leaves few parcels."""
        age = time.monotonic() - self._started
        return max(_QUICKEST, min(age / 50, 0.5 + age / 600, _SLOWEST))

    def _write(self, slices: list[Slice]) -> None:
        if slices or self._state != self._last_written:
            draft = self._depot / "draft"
            draft.write_bytes(batches.pack(self._state, slices))
            draft.replace(self._depot / batches.name_of(self._written))
            self._written += 1
            self._last_written = dataclasses.replace(self._state, gone=dict(self._state.gone))
