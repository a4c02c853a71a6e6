"""Runs in the coordinator: picks one candidate from each node, all of the same save, and commits them.

agent → coordinator    summary(number, …), committed(whole), gave_up, left(retired)
coordinator → agent    begun, commit(generation, candidate, nodes, without), verdict(generation, safe),
                       ack(number), blocks(left), excuse_absent
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable

from ..system.peer_connection import Message
from .evidence import BLOCKS, SAVES

TO_COORDINATOR = ("summary", "committed", "gave_up", "left")
TO_AGENT = ("begun", "commit", "verdict", "ack", "blocks", "excuse_absent")


class CommitCoordinator:
    def __init__(self, nodes: Iterable[int], send: Callable[..., object]) -> None:
        """`send` takes a node, the kind of a message, and its fields."""
        self._nodes, self._send = set(nodes), send  # a node leaves this set once its ranks finish
        self._gone: set[int] = set()
        self._summaries: dict[int, Message] = {}
        self._unanswered: dict[int, int] = {}  # the number of each node's latest summary
        self._committed: dict[int, int] = {}  # the id of each node's last committed candidate
        self._pending: dict[int, int] = {}  # by node, the candidate ids of the commit in progress
        self._awaited: set[int] = set()
        self._generation, self._safe, self._blocks_left = 0, True, 0
        self._has_begun = self._excuses_absent = False

    def receive(self, node: int, message: Message) -> None:
        kind = message["kind"]
        if kind == "summary":
            self._summaries[node], self._unanswered[node] = message, message["number"]
            if message["is_writer"] and not self._has_begun:
                self._has_begun = True
                self._broadcast(self._summaries, "begun")
            elif self._has_begun and message["number"] == 1:
                self._broadcast([node], "begun")
        elif kind == "gave_up":
            self._excuses_absent = True
            self._broadcast(self._summaries, "excuse_absent")
        elif kind == "left":
            self._gone.add(node)
            if message.get("retired"):
                self._nodes.discard(node)
        if kind in ("committed", "left") and node in self._awaited:
            self._note_reply(node, message.get("whole", False))
        if not self._awaited and (choice := self._choose()):
            self._commit(choice)
        self._announce_blocks()
        if not self._awaited:  # an ack must mean that every possible commit is done
            for each, number in self._unanswered.items():
                self._broadcast([each], "ack", number=number)
            self._unanswered.clear()

    def _choose(self) -> dict[int, int] | None:
        """Returns, by node, the ids of the newest candidates that fit together, or None if none are new."""
        if not self._nodes <= self._summaries.keys() or not any(
            candidate["id"] > self._committed.get(node, 0)
            for node in self._nodes
            for candidate in self._summaries[node]["candidates"]
        ):
            return None
        points = {
            (counter, span[0])
            for node in self._nodes
            for candidate in self._summaries[node]["candidates"]
            for counter, span in candidate["spans"].items()
        }
        choices = [each for point in points if (each := self._candidates_at(*point)) and self._is_newer(each)]
        return max(choices, key=lambda choice: sum(choice.values()), default=None)

    def _candidates_at(self, counter: str, value: float) -> dict[int, int] | None:
        """Returns each writing node's candidate at that value of the counter, or None if a node lacks one."""
        found: dict[int, Message] = {}
        for node in self._nodes:
            for candidate in self._summaries[node]["candidates"]:
                first, last = candidate["spans"].get(counter, (0, 0))
                if first <= value < last:
                    found[node] = candidate
        has_shards = any(candidate["has_shards"] for candidate in found.values())
        # A node that has never written is assumed to have nothing to save once the others save again.
        excused = not has_shards and (counter == SAVES or (counter == BLOCKS and self._excuses_absent))
        for node, summary in self._summaries.items():
            if node not in self._nodes:
                # The node has finished, and its files may belong to a later save.
                if summary["has_saved_twice"] or (has_shards and summary["is_writer"]):
                    return None
            elif node not in found and (summary["is_writer"] or (summary["has_ranks"] and not excused)):
                return None
        return {node: found[node]["id"] for node in found if self._summaries[node]["is_writer"]}

    def _is_newer(self, choice: dict[int, int]) -> bool:
        gains = [id - self._committed.get(node, 0) for node, id in choice.items()]
        return min(gains) >= 0 and any(gains) and self._gone.isdisjoint({0, *choice} & self._nodes)

    def _commit(self, choice: dict[int, int]) -> None:
        if 0 in self._nodes:  # node 0's part lists the files that no node has changed
            choice.setdefault(0, 0)
        # Numbered by the clock, so that the numbers still rise after the platform restarts the node.
        self._generation = max(self._generation + 1, time.time_ns() // 1_000_000)
        self._pending, self._awaited, self._safe = choice, set(choice), True
        members = {"nodes": sorted(choice), "without": sorted(self._nodes - choice.keys())}
        for node, id in choice.items():
            self._send(node, "commit", generation=self._generation, candidate=id, **members)

    def _note_reply(self, node: int, whole: bool) -> None:
        self._awaited.remove(node)
        self._safe &= whole
        if not whole:  # ignore the node's candidates until it sends another summary
            self._summaries[node]["candidates"] = []
        if not self._awaited:
            self._committed.update(self._pending if self._safe else {})
            self._broadcast(self._pending, "verdict", generation=self._generation, safe=self._safe)

    def _announce_blocks(self) -> None:
        summaries = [self._summaries.get(node, {"has_ranks": True}) for node in self._nodes - self._gone]
        counts = [each.get("blocks_left") for each in summaries if each["has_ranks"]]
        left = min((each or 0 for each in counts if each is not None or not self._excuses_absent), default=0)
        if left > self._blocks_left:
            self._blocks_left = left
            self._broadcast(self._summaries, "blocks", left=left)

    def _broadcast(self, nodes: Iterable[int], kind: str, **fields: object) -> None:
        for node in set(nodes) - self._gone:
            self._send(node, kind, **fields)
