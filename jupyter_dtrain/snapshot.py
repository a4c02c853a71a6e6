"""What a job looks like at one moment: small whatever the job's size, and all that a card is drawn from."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import StrEnum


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


@dataclass(frozen=True)
class Failure:
    summary: str  # one line, such as "rank 1 failed in cell 4, line 7: ValueError: bad batch"
    traceback: str = ""
    hint: str = ""

    def __str__(self) -> str:
        return "\n\n".join(part for part in (self.summary, self.traceback, self.hint) if part)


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
    activity: str = ""  # what the state alone does not say: "1 of 2 nodes up", "lost contact: …"
    link: str = ""  # to the job in its backend's console
    details: tuple[tuple[str, str], ...] = ()  # its cluster's configuration, such as the scheduler's address
    ranks: tuple[Rank, ...] = ()
    tail: tuple[LogLine, ...] = ()
    log_lines: int = 0  # in the whole log
    curves: tuple[Curve, ...] = ()
    figures: tuple[str, ...] = field(default=(), repr=False)  # the latest few, each a PNG in base64
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    failure: Failure | None = None
    pull: tuple[str, ...] = ()  # the variables that come back
    artifact_count: int = 0
    receipt: tuple[str, ...] = ()  # what travelled with the job: a summary, then details
