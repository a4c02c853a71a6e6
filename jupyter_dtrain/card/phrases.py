"""What the card says, whether it is drawn in HTML or in text."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence

from ..snapshot import Rank, Snapshot, State

# Each state has a shape as well as a colour, for those who can't tell the colours apart.
_MARKS = {"pending": "○", "running": "●", "succeeded": "✓", "failed": "✗"}
_MOST_RANGES = 6


def mark(state: str) -> str:
    return _MARKS.get(state, "■")


def format_duration(seconds: float) -> str:
    """A length of time in its two largest units, such as `42s`, `3m 07s` or `2d 4h`."""
    if seconds < 9.95:
        return f"{max(0.0, seconds):.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d {hours}h"
    if hours:
        return f"{hours}h {minutes:02}m"
    return f"{minutes}m {rest:02}s" if minutes else f"{rest}s"


def format_number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def elapsed(snapshot: Snapshot) -> str:
    """How long the job has run or, until it starts, waited."""
    seconds = (snapshot.ended_at or snapshot.as_of) - (snapshot.started_at or snapshot.submitted_at)
    # A live clock is redrawn too seldom for tenths to be true.
    return format_duration(seconds) if snapshot.state.finished or seconds > 10 else f"{max(0, int(seconds))}s"


def facts(snapshot: Snapshot) -> list[str]:
    framework = "" if snapshot.framework == "none" else snapshot.framework
    return [fact for fact in (snapshot.backend, snapshot.shape, framework) if fact]


def rank_states(ranks: Sequence[Rank]) -> list[tuple[str, str]]:
    """A phrase for each state, commonest first: `254 running`, then `2 failed (ranks 7, 12)`."""
    phrases: list[tuple[str, str]] = []
    for state, count in Counter(rank.state for rank in ranks).most_common():
        which = _ranges([rank.rank for rank in ranks if rank.state == state])
        aside = f" ({'rank' if count == 1 else 'ranks'} {which})" if phrases else ""
        phrases.append((state, f"{count} {state}{aside}"))
    return phrases


def outcome(snapshot: Snapshot) -> list[str]:
    phrases = []
    if snapshot.pull and snapshot.state not in (State.FAILED, State.CANCELLED):
        verb = "Returned" if snapshot.state.finished else "Will return"
        phrases.append(f"{verb} {', '.join(snapshot.pull)}")
    if snapshot.artifact_count:
        phrases.append(counted(snapshot.artifact_count, "artifact"))
    return phrases


def commands(snapshot: Snapshot) -> list[str]:
    """What the user may want to type next."""
    useful = {"logs": True, "cancel": not snapshot.state.finished, "download": snapshot.artifact_count > 0}
    return [f"dtrain {verb} {snapshot.id}" for verb, is_useful in useful.items() if is_useful]


def _ranges(numbers: list[int]) -> str:
    groups = itertools.groupby(enumerate(sorted(numbers)), key=lambda pair: pair[1] - pair[0])
    runs = [[number for _, number in group] for _, group in groups]
    ranges = [f"{run[0]}–{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return ", ".join(ranges if len(ranges) <= _MOST_RANGES else [*ranges[:_MOST_RANGES], "…"])
