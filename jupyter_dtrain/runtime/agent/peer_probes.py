"""Finds out whether all nodes still answer after a rank has failed, since a lost peer can cause any error.

agent → coordinator    probe, pong
coordinator → agent    ping; then, to those that sent `probe`, answered or unanswered(lost, fate)
"""

from __future__ import annotations

from collections.abc import Callable, Collection

TO_COORDINATOR = ("probe", "pong")
TO_AGENT = ("ping", "answered")


class Prober:
    """Pings the nodes on the coordinator's behalf. A node that gives no answer ends as a lost one."""

    def __init__(self, send: Callable[..., None]) -> None:
        self._send = send
        self._askers: set[int] = set()  # of the pings that are out
        self._next_askers: set[int] = set()  # their failures are newer than those pings
        self._unanswered: set[int] = set()
        self._loss: dict[str, object] = {}

    def receive(self, node: int, kind: str, working: Collection[int]) -> None:
        """Handles one message. `working` are the nodes that have connected and are not done."""
        if kind == "probe":
            self._next_askers.add(node)
        else:
            self._unanswered.discard(node)
        self._advance(working)

    def lose(self, node: int, fate: str) -> None:
        self._loss = self._loss or {"lost": node, "fate": fate}
        self._advance(())

    def _advance(self, working: Collection[int]) -> None:
        if self._loss:
            for asker in self._askers | self._next_askers:
                self._send(asker, "unanswered", **self._loss)
            self._askers, self._next_askers = set(), set()
        elif self._unanswered.isdisjoint(working):
            for asker in self._askers:
                self._send(asker, "answered")
            self._askers, self._next_askers = self._next_askers, set()
            self._unanswered = set(working) if self._askers else set()
            for node in self._unanswered:
                self._send(node, "ping")
