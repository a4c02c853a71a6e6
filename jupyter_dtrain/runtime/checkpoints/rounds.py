"""How the coordinator has all nodes seal their parts of one moment.

agent → coordinator    resting(mark, news), restless, sealed(whole), retired
coordinator → agent    seal(generation, mark, nodes), verdict(generation, safe)

A round starts when every node is at rest and one has news. Each then checks that it still is as it had said,
under that mark. So all parts are of the moment at which the round started.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable

from ..link import Message

KINDS = ("resting", "restless", "sealed", "retired")


class Rounds:
    def __init__(self, nodes: Iterable[int], send: Callable[..., object]) -> None:
        """`send` takes a node, a kind and its fields."""
        self._nodes, self._send = set(nodes), send
        self._marks: dict[int, int] = {}  # of those at rest
        self._with_news: set[int] = set()
        self._awaited: set[int] = set()
        self._generation, self._safe = 0, True

    def receive(self, node: int, message: Message) -> None:
        kind = message["kind"]
        self._marks.pop(node, None)
        self._with_news.discard(node)
        if kind == "resting":
            self._marks[node] = message["mark"]
            if message["news"]:
                self._with_news.add(node)
        elif kind == "retired":
            self._nodes.discard(node)
        if kind in ("sealed", "retired") and node in self._awaited:
            self._awaited.remove(node)
            self._safe &= message.get("whole", False)
            for each in () if self._awaited else self._nodes:
                self._send(each, "verdict", generation=self._generation, safe=self._safe)
        elif self._with_news and not self._awaited and len(self._marks) == len(self._nodes):
            self._begin()

    def _begin(self) -> None:
        # By the clock, so that a node which the platform restarts goes on from where it was.
        self._generation = max(self._generation + 1, time.time_ns() // 1_000_000)
        self._awaited, self._safe, nodes = set(self._nodes), True, sorted(self._nodes)
        for node in nodes:
            self._send(node, "seal", generation=self._generation, mark=self._marks[node], nodes=nodes)
