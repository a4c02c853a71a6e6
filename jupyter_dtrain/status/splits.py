"""Collects what the ranks of a distributed job have split, and what they run whole."""

from __future__ import annotations

from collections import Counter

from ..runtime.protocol.events import Event
from ..snapshot import Split

_MOST_SPLITS = 24


class Splits:
    def __init__(self) -> None:
        self._first: dict[tuple[str, bool, str], Split] = {}  # a later report may be of a last, short batch
        self._has_ended = False

    def add(self, event: Event) -> None:
        if event["kind"] == "undistributed":
            self._has_ended = True
        elif event["kind"] == "split" and len(self._first) < _MOST_SPLITS:
            name, is_training, reason = key = event["name"], event["is_training"], event["reason"]
            shares = tuple(sorted(Counter[int](event["shares"]).items()))
            self._first.setdefault(key, Split(name, is_training, shares, reason))

    def splits(self) -> tuple[Split, ...]:
        """Returns the calls in training first, or none once the job is no longer distributed."""
        found = () if self._has_ended else self._first.values()
        return tuple(sorted(found, key=lambda split: not split.is_training))
