"""Chooses which reports of a metric count, where one value is reported in several ways."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from decimal import Decimal

from ..runtime.protocol.events import FROM_LIBRARY, FROM_WRITER, Event

LOGGED, PRINTED = "logged", "printed"  # by `dtrain.log`, and in the job's output
ORIGINS = (LOGGED, FROM_LIBRARY, FROM_WRITER, PRINTED)  # each takes precedence over those after it

Metric = tuple[str, str]  # an origin and a name
_Words = tuple[str, ...]


def origin_of(event: Event) -> str:
    return PRINTED if event["kind"] == "log" else str(event.get("origin", LOGGED))


def shown_names(first_values: Mapping[Metric, float], renamed: Mapping[str, str]) -> dict[Metric, str]:
    """Returns the name to show for each metric that repeats none of an earlier origin, in `ORIGINS`' order.

    `renamed` has the full names of the tags that went to several writers.
    """
    shown: dict[Metric, str] = {}
    taken: set[_Words] = set()
    ends: set[_Words] = set()  # the words after each space in libraries' names
    found: list[tuple[_Words, float]] = []  # the words and first value of libraries' metrics
    for origin in ORIGINS:
        own = set()
        for name, first in ((name, first) for (each, name), first in first_values.items() if each == origin):
            full = renamed.get(name, name) if origin == FROM_WRITER else name
            words = _words(full)
            if words in taken or (
                origin == PRINTED and (words in ends or _is_printed_copy(words, first, found))
            ):
                continue
            shown[origin, name] = full
            own.add(words)
            if origin in (FROM_LIBRARY, FROM_WRITER):
                found.append((words, first))
            if origin == FROM_LIBRARY:  # in a progress bar, `fit loss=0.3` reads as `loss`
                ends.update(_words(name[space.end() :]) for space in re.finditer(" ", name))
        taken |= own
    return shown


def _words(name: str) -> _Words:
    """Returns the same words for `Loss/train`, `train_loss` and `Train Loss`."""
    return tuple(sorted(re.split(r"[\W_]+", name.lower())))


def _is_printed_copy(words: _Words, first: float, found: list[tuple[_Words, float]]) -> bool:
    """Tells whether a printed metric has part of another's name, and begins with its value, rounded."""
    if not math.isfinite(first):
        return False
    rounding = 0.51 * 10.0 ** int(Decimal(repr(first)).as_tuple().exponent)
    return any(
        abs(value - first) <= rounding
        and all(any(each.startswith(word) for each in longer) for word in words)
        for longer, value in found
    )
