"""What capture has to tell the user."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass
class Findings:
    problems: list[str] = field(default_factory=list)  # each is a reason to refuse
    warnings: list[str] = field(default_factory=list)
    held_back: list[str] = field(default_factory=list)  # for the receipt
