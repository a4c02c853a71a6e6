"""Tracks the states of one attempt's nodes and ranks, and finds the root cause if it fails."""

from __future__ import annotations

import math
import re
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from ..backends import Status
from ..runtime.protocol.events import (
    STEPS,
    Event,
    first_cause,
    hint_for,
    is_secondary,
    is_symptom,
    steady_time,
)
from ..runtime.protocol.launch import Launch
from ..snapshot import Rank

_ADDRESSES_SHOWN = 16
_EXIT_OF_A_FAILED_AGENT = re.compile(r"\b(status|code)( of|:)? 1\b", re.IGNORECASE)
_ENDED = frozenset({"succeeded", "failed", "lost"})


class AttemptState:
    def __init__(self, launch: Launch, clock: Callable[[], float] = time.monotonic) -> None:
        self.launch, self._clock = launch, clock
        self._nodes: dict[int, str] = {}  # up, one of STEPS, ready, or one of _ENDED
        self._ranks: dict[int, str] = {}
        self._failures: list[Event] = []
        self._losses: dict[int | None, Event] = {}  # by node, as the backend reports them
        self._scheduler, self._addresses = "", dict[int, str]()  # of a Ray or Dask cluster
        self._node_of_rank = [node for node, each in enumerate(launch.nodes) for _ in range(each.procs)]
        self.last_event_at = self._failed_at = 0.0
        self._probing: set[int] = set()  # nodes that wait to hear whether a lost peer caused their failure
        self._origins: dict[int, float] = {}  # by node: its events' steady time when it first came up
        self._seconds_by_node: dict[int, float] = {}  # by node: the seconds that it has run
        self._began_at = math.inf  # when the first node came up, by `clock`
        self.seconds_run = 0.0  # by the nodes' own clocks, so time in a queue doesn't count
        self.events_by_node: Counter[int] = Counter()
        self.expects_heartbeats = False  # an earlier release's agents write no heartbeats
        self.waited_for_results = False

    def add(self, event: Event) -> None:
        if event["time"] > self.last_event_at:
            self.last_event_at = event["time"]
        self._track_time(event)
        self.events_by_node[event["node"]] += 1
        match event["kind"]:
            case "node":
                self.expects_heartbeats = "uptime" in event
                if event["state"] == "up" and len(self.launch.nodes) == 1:
                    # The platform has restarted a lone node. No peer has lost it, so it starts afresh.
                    self._failures = [each for each in self._failures if "node" not in each]
                self.waited_for_results |= event["state"] == "saving"
                outcome = "succeeded" if event.get("succeeded") else "failed"
                self._nodes[event["node"]] = outcome if event["state"] == "ended" else event["state"]
                if event.get("scheduler"):
                    self._scheduler, self._addresses[event["node"]] = event["scheduler"], event["address"]
            case "rank":
                self._ranks[event["rank"]] = event["state"]
            case "failure":
                self._add_failure(event)

    def _track_time(self, event: Event) -> None:
        """Measures each node's running time separately, since their clocks need not agree."""
        node = event["node"]
        if event["kind"] == "node" and event["state"] == "up":  # for the first time, or restarted
            self._origins[node] = steady_time(event) - self._seconds_by_node.get(node, 0)
        if node in self._origins and event["time"]:  # a damaged event has no time
            seconds = self._seconds_by_node[node] = steady_time(event) - self._origins[node]
            self.seconds_run = max(self.seconds_run, seconds)
            self._began_at = min(self._began_at, self._clock() - seconds)

    def _add_failure(self, event: Event) -> None:
        def is_first_report(other: Event) -> bool:
            same = all(other.get(key) == event.get(key) for key in ("node", "time", "rank"))
            return same and "unconfirmed" in other

        others = [each for each in self._failures if not is_first_report(each)]
        if event.get("unconfirmed"):
            self._probing.add(event["node"])
        elif "lost" in event or len(others) < len(self._failures):
            self._probing.discard(event["node"])
        self._failures = [*others, event | self._losses.get(event.get("lost"), {})]

    def add_status(self, status: Status, *, forced: bool) -> None:
        """Applies the backend's status, after all earlier events. `forced` means we ended the agents."""
        if status.error and (loss := self._loss_that_explains(status.error)):
            loss["hint"] = status.error
        elif status.error:
            summary, _, hint = status.error.partition("\n")
            if (seen := self.cause()) and "lost" in seen and f"node {seen['lost']} " not in status.error:
                hint = f"The other nodes report that {seen['summary']}.\n{hint}".rstrip()
            symptoms = list(filter(is_symptom, self._failures))
            for failure in symptoms:
                failure["late"] = True
            self.fail(summary, hint, killed=status.interrupted or any(map(_is_interruption, symptoms)))
        for node, how in status.exited_nodes.items():
            if self._nodes.get(node) not in _ENDED:
                if not forced:  # if forced, we ended the node, for a cause that is recorded already
                    self._lose_node(node, how)
                self._nodes[node] = "lost"

    def _loss_that_explains(self, error: str) -> Event | None:
        """Returns a node's loss, if the platform's error is only the exit of the node that reported it."""
        cause = self.cause()
        if not cause or "lost" not in cause or self._nodes.get(cause["node"]) != "failed":
            return None
        # A platform lets a job run on with a silent node. In format 1, only the summary tells of the silence.
        went_unnoticed = cause.get("silent", "was silent" in cause["summary"])
        return cause if went_unnoticed or _EXIT_OF_A_FAILED_AGENT.search(error.partition("\n")[0]) else None

    def fail(self, summary: str, hint: str = "", traceback: str = "", **marks: Any) -> None:
        """Records a failure that no agent could report."""
        if not any(failure["summary"] == summary for failure in self._failures):
            self._failed_at = time.time()
            self._failures.append(
                {"time": self._failed_at, "summary": summary, "hint": hint, "traceback": traceback, **marks}
            )

    def lose_silent_nodes(self, seconds: float) -> list[str]:
        """Counts all working nodes as lost. Returns the summaries of the failures that this adds."""
        unreported = sorted(self.working_nodes - self._reported_lost)
        summaries = [f"node {node} was lost: its agent was silent for {seconds:.0f} s" for node in unreported]
        for summary in summaries:
            self.fail(summary, killed=True)
        self._nodes.update(dict.fromkeys(self.working_nodes, "lost"))
        return summaries

    def _lose_node(self, node: int, how: str) -> None:
        ending, _, log_tail = how.partition("\n")
        summary = f"node {node} was lost: its agent {ending}"
        known = {"summary": summary, "traceback": log_tail, "silent": False}
        self._losses[node] = known  # kept for later reports by peers, which see only a closed connection
        for failure in self._failures:
            if failure.get("lost") == node:
                failure.update(known)
        cannot_start = bool(log_tail) and node not in self._nodes
        self.fail(summary, traceback=log_tail, killed=not cannot_start)

    @property
    def working_nodes(self) -> set[int]:
        return {node for node, state in self._nodes.items() if state not in _ENDED}

    @property
    def _reported_lost(self) -> set[int]:
        return {each["lost"] for each in self._failures if "lost" in each}

    @property
    def has_working_node(self) -> bool:
        return not _ENDED.issuperset(self._nodes.values())

    @property
    def peers_lost_the_rest(self) -> bool:
        """Returns whether each node that is still working has been reported lost by another."""
        return self.working_nodes <= self._reported_lost

    @property
    def is_probing(self) -> bool:
        """Returns whether a node is still finding out if a lost peer has caused its failure."""
        return any(self._nodes.get(node) not in _ENDED for node in self._probing)

    @property
    def has_failed_node(self) -> bool:
        """Returns whether a node has failed or was lost, so that the others would wait for it for ever."""
        return not {"failed", "lost"}.isdisjoint(self._nodes.values())

    @property
    def succeeded(self) -> bool:
        return list(self._nodes.values()).count("succeeded") == len(self.launch.nodes)

    @property
    def last_change_at(self) -> float:
        return max(self.last_event_at, self._failed_at)

    @property
    def seconds_left(self) -> float:
        return (self.launch.timeout or math.inf) - self.seconds_run

    @property
    def seconds_since_start(self) -> float | None:
        """Returns the seconds since the first node came up, even while nodes are silent, or None before."""
        return self._clock() - self._began_at if self._origins else None

    def cause(self, cancelled_at: float | None = None) -> Event | None:
        """Returns the failure that caused the others. What followed a cancel doesn't count."""
        failures = [
            each
            for each in self._failures
            if not cancelled_at or (each["time"] < cancelled_at and not is_symptom(each))
        ]
        cause = None if self.succeeded else first_cause(failures)
        losses = [each for each in failures if "lost" in each]
        if cause and losses and ("lost" in cause or is_secondary(cause)):
            # Each side of a partition reports the other as lost. Blame the node that most have lost.
            missed = Counter(each["lost"] for each in losses if not each.get("late"))
            return max(losses, key=lambda each: (missed[each["lost"]], each["lost"] != 0, -each["time"]))
        return cause

    @property
    def interrupted(self) -> bool:
        """Returns whether the attempt failed for a cause outside the job's code, such as a lost node."""
        cause = self.cause()
        return cause is not None and _is_interruption(cause)

    def hint_for(self, cause: Event) -> str:
        return hint_for(cause, [rank for rank, state in self._ranks.items() if state == "succeeded"])

    def details(self) -> tuple[tuple[str, str], ...]:
        addresses = [address for _, address in sorted(self._addresses.items())]
        listed = ", ".join(addresses[:_ADDRESSES_SHOWN]) + ", …" * (len(addresses) > _ADDRESSES_SHOWN)
        return (("scheduler", self._scheduler), ("nodes", listed)) if self._scheduler else ()

    def activity(self) -> str:
        nodes, states = len(self.launch.nodes), set(self._nodes.values())
        for step, activity in STEPS.items():
            if step in states:
                return activity
        if len(self._nodes) < nodes:
            return f"{len(self._nodes)} of {nodes} nodes up" if nodes > 1 else "starting"
        return ""

    def ranks(self, finished: bool, cause: Event | None) -> tuple[Rank, ...]:
        not_at_fault = {each.get("rank") for each in self._failures if is_secondary(each) or each.get("late")}
        not_at_fault.discard(cause and cause.get("rank"))
        found = []
        for rank, node in enumerate(self._node_of_rank):
            state = self._ranks.get(rank, "pending")
            if state in ("pending", "running") and (finished or self._nodes.get(node) == "lost"):
                state = "stopped"
            if state == "failed" and (rank in not_at_fault or not cause):
                state = "stopped"
            found.append(Rank(rank, node, self.launch.nodes[node].role, state))
        return tuple(found)


def _is_interruption(failure: Event) -> bool:
    return "lost" in failure or bool(failure.get("outside") or failure.get("killed"))
