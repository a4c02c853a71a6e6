"""What capture has to tell the user."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class PassedVariable:
    """An environment variable that reaches the job as a secret does, and so is never stored."""

    name: str
    value: str = field(repr=False)
    is_secret: bool
    is_required: bool  # the job's own code reads it by name
    why: str


@dataclass
class Findings:
    problems: list[str] = field(default_factory=list)  # each is a reason to refuse
    warnings: list[str] = field(default_factory=list)
    held_back: list[str] = field(default_factory=list)  # for the receipt
    passed: list[PassedVariable] = field(default_factory=list)
