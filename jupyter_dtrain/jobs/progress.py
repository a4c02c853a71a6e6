"""Folds a job's events into its snapshot, in bounded memory. A new follower folds them all again."""

from __future__ import annotations

import dataclasses
import time
from collections import deque

from ..runtime.events import Event, first_cause, is_symptom, source_of
from ..runtime.launch import Launch
from ..snapshot import Failure, Rank, Snapshot, State
from .curves import Curves
from .hangs import HangWatch
from .record import Record
from .tail import Tail
from .usage import Meter

_ADDRESSES_SHOWN = 16
_FIGURES_KEPT = 4
_STEPS = {
    "setting up": "running --setup",
    "installing": "installing packages",
    "copying": "copying data",
    "joining": "forming the cluster",
}


class Progress:
    def __init__(self, record: Record, launch: Launch) -> None:
        self._first, self._launch = record.first_snapshot(), launch
        self._tail, self._curves = Tail(), Curves()
        self.hangs, self._meter = HangWatch(launch), Meter(launch)
        self._nodes: dict[int, str] = {}  # up, one of _STEPS, ready, succeeded, failed or lost
        self._ranks: dict[int, Event] = {}  # the latest of each
        self._failures: list[Event] = []
        self._scheduler, self._addresses = "", dict[int, str]()  # of a cluster of Ray or Dask
        self._pull = record.pull
        self._warnings = dict.fromkeys(record.warnings)
        self._started_at: float | None = None
        self._last_event_at = record.submitted_at
        self.first_node_up_at: float | None = None
        self.figures: deque[str] = deque(maxlen=_FIGURES_KEPT)

    def add(self, event: Event) -> None:
        self._last_event_at = max(self._last_event_at, event["time"])
        self._curves.add(event)
        self.hangs.add(event)
        self._meter.add(event)
        match event["kind"]:
            case "log":
                self._tail.feed(source_of(event), event["text"])
            case "figure":
                self.figures.append(event["png"])
            case "node":
                outcome = "succeeded" if event.get("succeeded") else "failed"
                self._nodes[event["node"]] = outcome if event["state"] == "ended" else event["state"]
                self.first_node_up_at = self.first_node_up_at or event["time"]
                if event.get("scheduler"):
                    self._scheduler, self._addresses[event["node"]] = event["scheduler"], event["address"]
            case "rank":
                self._ranks[event["rank"]] = event
                self._started_at = self._started_at or event["time"]
            case "failure":
                self._failures.append(event)
            case "results":
                self._warnings.update(dict.fromkeys(event["problems"].values()))
                self._pull = tuple(name for name in self._pull if name not in event["problems"])
            case "warning":
                self._warnings[event["text"]] = None

    def fail(self, summary: str, hint: str = "", traceback: str = "", *, explains_loss: bool = False) -> None:
        """For what no agent could report."""
        for failure in filter(is_symptom, self._failures if explains_loss else ()):
            failure["late"] = True
        if not any(failure["summary"] == summary for failure in self._failures):
            self._last_event_at = time.time()
            self._failures.append(
                {"time": time.time(), "summary": summary, "hint": hint, "traceback": traceback}
            )

    def agent_gone(self, node: int, how: str, *, forced: bool) -> None:
        """Only once all its events have been added."""
        if self._nodes.get(node) in ("succeeded", "failed", "lost"):
            return
        self._nodes[node] = "lost"
        if forced:  # by the follower, so the job's fate was sealed before
            return
        fate, _, last_words = how.partition("\n")
        known = {"summary": f"node {node} was lost: its agent {fate}", "traceback": last_words}
        for failure in self._failures:
            if failure.get("lost") == node:  # its peers saw only a closed connection
                failure.update(known)
        self.fail(known["summary"], traceback=last_words)

    @property
    def at_work(self) -> bool:
        return not {"succeeded", "failed", "lost"}.issuperset(self._nodes.values())

    @property
    def doomed(self) -> bool:
        """Whether a node has ended badly, so that the others would wait for it in vain."""
        return not {"failed", "lost"}.isdisjoint(self._nodes.values())

    def snapshot(self, *, over: bool, cancelled_at: float | None, activity: str = "") -> Snapshot:
        succeeded = list(self._nodes.values()).count("succeeded") == len(self._launch.nodes)
        uncancelled = (
            each
            for each in self._failures
            if not cancelled_at or (each["time"] < cancelled_at and not is_symptom(each))
        )
        cause = None if succeeded else first_cause(uncancelled)
        if not over:
            state = State.RUNNING if self._started_at else State.PENDING
            activity = activity or self._activity(stopping=bool(cause), cancelling=bool(cancelled_at))
        elif succeeded:
            state = State.SUCCEEDED
        elif cancelled_at and not cause:
            state = State.CANCELLED
        else:
            state = State.FAILED
            cause = cause or {"time": 0, "summary": "the job was stopped, and no node said why"}
        return dataclasses.replace(
            self._first,
            state=state,
            as_of=time.time(),
            started_at=self._started_at,
            ended_at=max(self._last_event_at, 0 if succeeded else cancelled_at or 0) if over else None,
            activity=activity,
            details=self._details(),
            ranks=self._rank_states(over, cause),
            tail=self._tail.lines(),
            log_lines=self._tail.count,
            curves=self._curves.curves(),
            warnings=tuple(self._warnings),
            pull=self._pull,
            stacks=self.hangs.stacks(over=over),
            usage=self._meter.usage(over=over),
            failure=self._describe(cause) if cause else None,
        )

    def _describe(self, cause: Event) -> Failure:
        hint = cause.get("hint", "")
        left = [rank for rank, last in self._ranks.items() if last["state"] == "succeeded"]
        if cause.get("echo") and left:
            hint = f"Rank {min(left)} had already finished. Every rank must take part in every collective."
        return Failure(cause["summary"], cause.get("traceback", ""), hint)

    def _details(self) -> tuple[tuple[str, str], ...]:
        addresses = [address for _, address in sorted(self._addresses.items())]
        listed = ", ".join(addresses[:_ADDRESSES_SHOWN]) + ", …" * (len(addresses) > _ADDRESSES_SHOWN)
        return (("scheduler", self._scheduler), ("nodes", listed)) if self._scheduler else ()

    def _activity(self, stopping: bool, cancelling: bool) -> str:
        nodes = len(self._launch.nodes)
        if stopping or cancelling:
            return "stopping the other ranks" if stopping else "cancelling"
        for step, activity in _STEPS.items():
            if step in self._nodes.values():
                return activity
        if len(self._nodes) < nodes:
            return f"{len(self._nodes)} of {nodes} nodes up" if nodes > 1 else "starting"
        return ""

    def _rank_states(self, over: bool, cause: Event | None) -> tuple[Rank, ...]:
        blameless = {each.get("rank") for each in self._failures if each.get("echo") or each.get("late")}
        blameless.discard(cause and cause.get("rank"))
        found = []
        for node, description in enumerate(self._launch.nodes):
            for rank in self._launch.ranks_of(node):
                state = self._ranks[rank]["state"] if rank in self._ranks else "pending"
                if state in ("pending", "running") and (over or self._nodes.get(node) == "lost"):
                    state = "stopped"
                if state == "failed" and (rank in blameless or not cause):
                    state = "stopped"
                found.append(Rank(rank, node, description.role, state))
        return tuple(found)
