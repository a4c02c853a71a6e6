"""Collects the nodes' answers to one request for stacks, and summarizes them."""

from __future__ import annotations

import copy
import math
import re
from collections.abc import Mapping, Sequence

from ..runtime.protocol.events import STEPS, Event
from ..runtime.protocol.launch import Launch
from ..snapshot import Stacks
from .stack_groups import StackGroup, StackGroups, as_stacks, describe_outliers, find_outliers

_MOST_ON_CARD = 8  # the most groups of ranks that a card shows
_SHORTEST_WAIT, _LONGEST_WAIT = 8, 30  # seconds to wait for a node's answer: the heartbeat limit, clamped
_ENDINGS = {"succeeded": "has finished", "failed": "has failed", "stopped": "was stopped"}


class StackDump:
    def __init__(self, launch: Launch, at: float, attempt: int, quiet: float, *, last: bool = False) -> None:
        """Takes the seconds without progress as `quiet`. The `last` dump is taken at a timeout."""
        self._launch, self.at, self.attempt, self.quiet = launch, at, attempt, quiet
        self.reason = "timeout" if last else "stalled" if quiet >= launch.limits.stall else "asked"
        # Each answer repeats the name, from which a new follower can rebuild the request.
        self.name = f"{round(at * 1000)}-{attempt}-{round(quiet * 1000)}"
        self.gave_up: set[int] = set()  # the ranks that a collective's timeout has ended
        self._noun = "node" if launch.spawns_ranks else "rank"  # what to call a process that an agent starts
        self.refusal = ""  # why the backend can't ask for stacks
        self.resumed_at = math.inf  # when progress came back, by the clock of its events
        self._groups, self._answered, self._world_size = StackGroups(), set[int](), 0
        self._nodes: Mapping[int, str] = {}
        self._ranks: dict[int, str] = {}
        self._awaited: set[int] = set()
        self._on_card: Stacks | None = None

    @classmethod
    def named(cls, launch: Launch, name: str) -> StackDump | None:
        found = re.fullmatch(r"(\d+)-(\d+)-(\d+)", name)
        return cls(launch, int(found[1]) / 1000, int(found[2]), int(found[3]) / 1000) if found else None

    def begin(self, nodes: Mapping[int, str], ranks: Mapping[int, str]) -> None:
        """Notes the states of the nodes and ranks, which later explain why some have no stack."""
        self._nodes, self._ranks = dict(nodes), dict(ranks)
        self._awaited = {
            node
            for node in nodes
            if any(ranks.get(rank) == "running" for rank in self._launch.ranks_of(node))
        }

    def add(self, event: Event, ranks: Mapping[int, str]) -> None:
        if (node := event["node"]) not in self._answered:
            self._answered.add(node)
            self._ranks.update({rank: ranks[rank] for rank in self._launch.ranks_of(node) if rank in ranks})
            self._world_size = max(self._world_size, event["world_size"])
            for group in event["groups"]:
                ended = self.gave_up if group["noun"] == self._noun else ()  # those stacks show only an exit
                if members := [each for each in group["members"] if each not in ended]:
                    self._groups.add(**{**group, "members": members})
            self._on_card = None

    def stop_awaiting(self, node: int, ranks: Mapping[int, str]) -> None:
        """Stops waiting for the answer of a node whose agent has ended."""
        if node in self._awaited:
            self.add({"node": node, "groups": [], "world_size": 0}, ranks)

    def is_complete(self, now: float) -> bool:
        wait = min(_LONGEST_WAIT, max(_SHORTEST_WAIT, self._launch.limits.heartbeat))
        return bool(self.refusal) or self._awaited <= self._answered or now - self.at > wait

    def on_card(self) -> Stacks:
        self._on_card = self._on_card or self.stacks(_MOST_ON_CARD)
        return self._on_card

    def stacks(self, most: int) -> Stacks:
        groups = [] if self.refusal else self._with_missing_ranks()
        unrelated = {
            rank
            for node, described in enumerate(self._launch.nodes)
            if described.role == "evaluator" or self._launch.serves(node)
            for rank in self._launch.ranks_of(node)
        }
        peers, odd = find_outliers(groups, unrelated)
        return Stacks(self.at, self.reason, self._headline(peers, odd), as_stacks(groups, odd, most))

    def _with_missing_ranks(self) -> list[StackGroup]:
        groups, noun = copy.deepcopy(self._groups), self._noun
        if self.gave_up:
            where = "gave up waiting in a collective"
            groups.add(noun=noun, where=where, members=self.gave_up, seen=True, awaits_peers=True)
        present = groups.members(noun)
        for node in range(len(self._launch.nodes)):
            for rank in set(self._launch.ranks_of(node)) - present:
                state = self._ranks.get(rank, "pending")
                # A node's own process may be one of the ranks that it has started.
                if not (self._launch.spawns_ranks and state == "running" and node in self._answered):
                    groups.add(
                        noun=noun,
                        where=self._why_missing(node, state),
                        members=[rank],
                        ended=state in _ENDINGS,
                    )
        gone = set(range(self._world_size)) - groups.members("rank")
        if gone and self._awaited <= self._answered and not groups.members("process"):
            groups.add(noun="rank", where="has exited, or does not answer", members=gone, ended=True)
        return groups.groups()

    def _why_missing(self, node: int, state: str) -> str:
        if state == "running":
            return "is exiting" if node in self._answered else "is on a node that does not answer"
        if state in _ENDINGS:
            return _ENDINGS[state]
        if (step := self._nodes.get(node)) in STEPS:
            return f"has not started, since its node is {STEPS[step]}"
        return "waits for the other nodes" if step == "ready" else "has not started"

    def _headline(self, peers: Sequence[StackGroup], odd: Sequence[StackGroup]) -> str:
        # A quiet job may be healthy, so it is "no progress" only if an outlier stands still.
        lacking = "output" if all(group.is_working for group in odd) else "progress"
        opening = {
            "asked": "",
            "timeout": "A collective timed out." if self.gave_up else "The job ran out of time.",
            "stalled": f"No {lacking} for {_duration(self.quiet)}.",
        }[self.reason]
        finding = self.refusal or (describe_outliers(odd) if odd else self._overview(peers))
        return f"{opening} {finding}".strip()

    def _overview(self, peers: Sequence[StackGroup]) -> str:
        seen = [group for group in peers if group.seen]
        several = sum(len(group.members) for group in peers) > 1
        if not seen:
            return "No rank shows a stack."
        if any(group.is_working for group in seen):
            some = "The" if all(group.is_working for group in seen) else "Some"
            return f"{some} ranks are at work." if several else "Its rank is at work."
        if len(peers) > 1:
            return "The ranks are in different places, and none stands out."
        doubt = ", in a long call or stuck" * (self.reason == "stalled")
        return f"{'All ranks stay' if several else 'Its rank stays'} at one line{doubt}."


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{max(1, round(seconds))} s"
    return f"{seconds // 60:.0f} min" if seconds < 7200 else f"{seconds // 3600:.0f} h"
