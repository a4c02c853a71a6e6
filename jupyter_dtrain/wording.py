"""Formats the phrases that messages share. Ships in every bundle."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence

_MOST_RANGES = 6
_MOST_NAMES = 8


def counted(count: float, noun: str) -> str:
    """Returns a phrase such as `1 node` or `1,024 ranks`."""
    return f"{count:,.12g} {noun}{'' if count == 1 else 's'}"


def ranges(numbers: Iterable[int]) -> str:
    """Returns the numbers as ranges, such as `0–6, 9`."""
    groups = itertools.groupby(enumerate(sorted(numbers)), key=lambda pair: pair[1] - pair[0])
    runs = [[number for _, number in group] for _, group in groups]
    spans = [f"{run[0]}–{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return ", ".join(spans if len(spans) <= _MOST_RANGES else [*spans[:_MOST_RANGES], "…"])


def numbered(noun: str, numbers: Sequence[int]) -> str:
    """Returns a phrase such as `rank 7` or `nodes 0–3, 5`. A list that is cut short gives its length."""
    plural, listed = noun + ("es" if noun.endswith("s") else "s"), ranges(numbers)
    count = f" ({len(numbers):,} in all)" if listed.endswith("…") else ""
    return f"{noun if len(numbers) == 1 else plural} {listed}{count}"


def listed(names: Iterable[str], form: str = "{}") -> str:
    """Returns the first few names, such as `model, optimizer, loss and 9 more`."""
    words = [form.format(name) for name in names]
    return (
        ", ".join(words)
        if len(words) <= _MOST_NAMES
        else f"{', '.join(words[: _MOST_NAMES - 1])} and {len(words) - _MOST_NAMES + 1:,} more"
    )


def split_phrase(is_training: bool, shares: Sequence[tuple[int, int]], reason: str) -> str:
    """Returns what follows a model's name. `shares` pairs a number of rows with how many ranks get it."""
    when = "" if is_training else " in evaluation"
    busy = sorted((rows, ranks) for rows, ranks in shares if rows)
    if reason or not busy:
        return f" runs whole on every rank{when}: {reason.rstrip('.') or 'its batch is empty'}"
    total, working = sum(rows * ranks for rows, ranks in busy), sum(ranks for _, ranks in busy)
    each = " or ".join(f"{rows:,}" for rows in sorted({busy[0][0], busy[-1][0]}))
    each = each.replace(" or ", " to ") if busy[-1][0] - busy[0][0] > 1 else each
    where = f"{each} on each of {working:,} ranks" if working > 1 else "on 1 rank"
    idle = sum(ranks for _, ranks in shares) - working
    rest = f" and none on {counted(idle, 'other')}" if idle else ""
    return f"{when}: {counted(total, 'row')} a {'step' if is_training else 'call'}, {where}{rest}"


def last_line(text: str) -> str:
    """Returns the last line that is not blank, which in a crashed process's log usually names the error."""
    return "".join(text.strip().splitlines()[-1:])


def table(rows: Sequence[Sequence[str]], width: Callable[[str], int] = len) -> str:
    """Returns the rows as text, in columns that are aligned on the left. `width` measures a cell."""
    widths = [max(map(width, column)) for column in zip(*rows)]
    padded = ((cell + " " * (most - width(cell)) for cell, most in zip(row, widths)) for row in rows)
    return "\n".join("  ".join(row).rstrip() for row in padded)
