"""Defines what capture finds besides values and files: problems, warnings, patches and passed variables."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(frozen=True)
class PassedVariable:
    """Describes an environment variable that reaches the job as a secret does, and is never stored."""

    name: str
    value: str = field(repr=False)
    is_secret: bool
    is_required: bool  # the job's own code reads it by name
    why: str


class Patch(NamedTuple):
    """Describes one change to a module or a library, which the job repeats as it loads."""

    name: str
    call: object  # makes the change when it is unpickled
    value: object  # what the change stores, for messages
    why: str
    certain: bool = True  # if False, the job may not need the patch, so an unsendable one gives no warning


@dataclass
class Findings:
    problems: list[str] = field(default_factory=list)  # each is a reason to refuse
    warnings: list[str] = field(default_factory=list)
    held_back: list[str] = field(default_factory=list)  # what stays behind, for the receipt
    passed: list[PassedVariable] = field(default_factory=list)
