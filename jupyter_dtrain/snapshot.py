"""Defines a job's snapshot: its state at one moment, small at any job size, and all that a card shows."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

from .typed_json import read_as

_END_OF_TIME = 1e11  # seconds; dates can't be written much beyond it
TRIALS_APART = 1e-6  # seconds between trials' times of submission, which keeps them in order in any list


class State(StrEnum):
    PENDING = "pending"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def finished(self) -> bool:
        return self not in (State.PENDING, State.RUNNING)

    def __repr__(self) -> str:
        return repr(self.value)


class Blocker(StrEnum):
    """Says why an unfinished job's state is not being updated. Test this value, not the `activity` text."""

    MISSING_SECRET = "missing_secret"
    LOST_CONTACT = "lost_contact"
    AWAITING_SUBMITTER = "awaiting_submitter"  # only the submitting machine can start the next attempt


@dataclass(frozen=True)
class Rank:
    rank: int
    node: int
    role: str
    state: str  # pending, running, succeeded, failed or stopped


@dataclass(frozen=True)
class LogLine:
    source: str  # "rank 3", or "node 0" for what the agent and --setup print
    text: str  # one line; the only escape sequences left are colours


@dataclass(frozen=True)
class Curve:
    name: str
    points: tuple[tuple[float, float], ...]  # (step, value), thinned; the last one is the latest
    restarts: tuple[float, ...] = ()  # the steps at which a later attempt took over


@dataclass(frozen=True)
class Split:
    """Describes how the ranks of a distributed job share one kind of call of a model."""

    name: str
    is_training: bool
    shares: tuple[tuple[int, int], ...] = ()  # each number of rows, with how many ranks get that many
    reason: str = ""  # why the call runs whole, if it does


@dataclass(frozen=True)
class Failure:
    summary: str  # one line, such as "rank 1 failed in cell 4, line 7: ValueError: bad batch"
    traceback: str = ""
    hint: str = ""

    def __str__(self) -> str:
        return "\n\n".join(part for part in (self.summary, self.traceback, self.hint) if part)


@dataclass(frozen=True)
class Attempt:
    """Describes an attempt that has ended and was followed by another."""

    ended_at: float
    cause: str  # one line, such as "node 1 was lost: its agent was killed by SIGKILL"
    resumed_from: str = ""  # the next attempt's checkpoint, such as "2 files, saved 40 s before"


@dataclass(frozen=True)
class Stack:
    who: str  # "ranks 0–6"
    where: str  # "all_reduce, cell 12 line 9"
    frames: str = ""  # the whole stack as text, the innermost call last
    odd: bool = False  # these ranks are not where most ranks are


@dataclass(frozen=True)
class Stacks:
    taken_at: float
    reason: str  # asked, stalled or timeout
    headline: str  # "No progress for 5 min. Rank 7 is the odd one out."
    groups: tuple[Stack, ...]


@dataclass(frozen=True)
class NodeUsage:
    """Holds a node's recent usage while the job runs, and its mean loads and peak memory at the end."""

    node: int
    cpu: float  # busy cores
    cores: float
    memory: int  # bytes
    memory_limit: int
    gpus: int = 0
    gpu_load: float | None = None  # from 0 to 1, the mean over the node's GPUs
    gpu_memory: int | None = None  # bytes in use on the fullest GPU
    gpu_memory_limit: int | None = None


@dataclass(frozen=True)
class Usage:
    nodes: tuple[NodeUsage, ...] = ()
    node_hours: float = 0  # summed over all attempts
    gpu_hours: float = 0
    hints: tuple[str, ...] = ()


@dataclass(frozen=True)
class Trial:
    """Describes a job's position in a sweep."""

    sweep: str  # the sweep's id
    name: str  # the sweep's name
    number: int  # from 0
    of: int
    values: tuple[tuple[str, str], ...]  # the swept names, and this job's values as Python writes them


@dataclass(frozen=True)
class Claim:
    """Records that a kernel is waiting for a job's variables, or has bound them."""

    kernel: str  # such as "kernel 4242"; empty once that kernel has ended
    bound: bool = False  # if False, the variables are bound before the first cell after the job ends
    names: tuple[str, ...] = ()  # the variables; until they are bound, an empty tuple means all
    notes: tuple[str, ...] = ()
    superseded: bool = False  # the cell was run again, so this job's results are not taken back


@dataclass(frozen=True)
class Snapshot:
    id: str
    name: str
    state: State
    backend: str
    framework: str
    shape: str  # such as "2 nodes × 4 procs"
    submitted_at: float
    as_of: float
    started_at: float | None = None
    ended_at: float | None = None
    activity: str = ""  # for display only, such as "1 of 2 nodes up" or "lost contact: …"
    blocker: Blocker | None = None
    link: str = ""  # to the job in its backend's console
    details: tuple[tuple[str, str], ...] = ()  # facts about the cluster, such as its scheduler's address
    ranks: tuple[Rank, ...] = ()
    tail: tuple[LogLine, ...] = ()
    log_lines: int = 0  # in the whole log
    curves: tuple[Curve, ...] = ()
    figures: tuple[str, ...] = field(default=(), repr=False)  # the latest few, each a PNG in base64
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    failure: Failure | None = None
    pull: tuple[str, ...] = ()  # the variables that --pull names
    kept: tuple[str, ...] = ()  # the variables that the job has changed and saved
    claim: Claim | None = None
    returned_files: int = 0  # how many of the job's files are now in the notebook's folder
    artifact_count: int = 0
    receipt: tuple[str, ...] = ()  # what was shipped with the job: a summary, then details
    retries: int = 0  # how many further attempts the job was allowed
    attempts: tuple[Attempt, ...] = ()  # the attempts before the current one
    stacks: Stacks | None = None
    usage: Usage = Usage()
    trial: Trial | None = None
    timeout: float | None = None  # seconds, for all attempts together
    deadline: float | None = None  # when the timeout runs out; known only while a node is up
    splits: tuple[Split, ...] = ()

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Snapshot:
        """Reads a saved snapshot. A wrong type raises here, and not later when a card is drawn."""
        snapshot = read_as(cls, saved)
        if "blocker" not in saved:
            snapshot = replace(snapshot, blocker=_blocker_in(snapshot.activity))
        moments = [snapshot.submitted_at, snapshot.as_of, snapshot.started_at or 0, snapshot.ended_at or 0]
        moments += [snapshot.deadline or 0, *(attempt.ended_at for attempt in snapshot.attempts)]
        moments += [snapshot.stacks.taken_at] if snapshot.stacks else []
        if not all(0 <= moment < _END_OF_TIME for moment in moments):
            raise ValueError("not a time")
        return snapshot


@dataclass(frozen=True)
class SweepSnapshot:
    id: str
    name: str
    trials: tuple[Snapshot, ...]  # in the grid's order, without those that were deleted
    max_parallel: int

    @property
    def state(self) -> State:
        return overall_state({trial.state for trial in self.trials})

    @property
    def finished(self) -> bool:
        return self.state.finished

    @property
    def submitted_at(self) -> float:
        """Returns the time of submission. Saved cards match by it, so deleting trials must not change it."""
        numbered = ((job.submitted_at, job.trial.number) for job in self.trials if job.trial)
        return next((moment - number * TRIALS_APART for moment, number in numbered), 0)

    @property
    def started_at(self) -> float | None:
        return min((trial.started_at for trial in self.trials if trial.started_at), default=None)

    @property
    def ended_at(self) -> float | None:
        ends = (trial.ended_at for trial in self.trials if trial.ended_at)
        return max(ends, default=None) if self.finished else None

    @property
    def as_of(self) -> float:
        return max((trial.as_of for trial in self.trials), default=0)


def overall_state(states: Collection[str]) -> State:
    """Returns the state of a sweep whose trials are in these states. It succeeds only if all do."""
    if State.PENDING in states or State.RUNNING in states:
        return State.PENDING if set(states) == {State.PENDING} else State.RUNNING
    if set(states) - {State.SUCCEEDED, State.CANCELLED}:
        return State.FAILED
    return State.CANCELLED if State.CANCELLED in states else State.SUCCEEDED


def _blocker_in(activity: str) -> Blocker | None:
    """Infers the blocker from `activity`, for a snapshot that was saved without a `blocker` field."""
    if activity.startswith("needs ") and activity != "needs attention":  # "needs attention" is an OCI state
        return Blocker.MISSING_SECRET
    if activity.startswith("waiting for the machine that submitted it"):
        return Blocker.AWAITING_SUBMITTER
    return Blocker.LOST_CONTACT if activity.startswith("lost contact") else None
