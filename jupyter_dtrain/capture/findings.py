"""What capture has to tell the user."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass
class Findings:
    problems: list[str] = field(default_factory=list)  # each is a reason to refuse
    warnings: list[str] = field(default_factory=list)
    held_back: list[str] = field(default_factory=list)  # for the receipt


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the closest known name; or nothing."""
    import difflib

    close = difflib.get_close_matches(
        word, [name for name in known if not name.startswith("_")], n=1, cutoff=0.7
    )
    return f" Did you mean `{close[0]}`?" if close else ""
