"""Counts the steps that ranks make, from what they log and print."""

from __future__ import annotations

import re
from collections import Counter, defaultdict

from ...escapes import uncoloured
from ...runtime.protocol.events import Event, source_of
from ...status.metric_parser import LONGEST_LINE, printed_metrics

ENOUGH = 3
_MOST_LINES = 200  # of one piece of output
_MOST_KINDS = 10_000  # of one source's
_ALL_BUT_LETTERS = re.compile(r"[\W\d_]+")
# These repeat before training has begun.
_PRELUDE = re.compile(
    r"warn|deprecat|download|fetching|loading|generating|extracting|retry|waiting|^\W*(map|filter)\b"
    r"|\d ?[kmg]?i?B/s|\.(cc|cpp):\d+\]",
    re.IGNORECASE,
)


class Steps:
    """A step is one more report of a kind: the same metrics, or the same line but for its numbers."""

    def __init__(self) -> None:
        self._kinds: defaultdict[str, Counter[object]] = defaultdict(Counter)
        self.made: dict[str, int] = {}  # by source, for those that report

    def add(self, event: Event) -> None:
        if event["kind"] == "metrics":
            self._count(source_of(event), tuple(event["values"]), telling=True)
        elif event["kind"] == "log":
            self._read(source_of(event), event["text"])

    def _read(self, source: str, text: str) -> None:
        seen = set()
        for raw in text.replace("\b", "").splitlines()[-_MOST_LINES:]:
            line = uncoloured(raw[:LONGEST_LINE]).strip()
            kind = _ALL_BUT_LETTERS.sub("", line)
            # A printed table or model repeats its lines too, but all at once.
            if any(printed_metrics(line)) or (line and kind not in seen and not _PRELUDE.search(line)):
                self._count(source, kind, telling=False)
                seen.add(kind)

    def _count(self, source: str, kind: object, *, telling: bool) -> None:
        """Unless it is `telling`, a report that comes only once may be a mere greeting."""
        kinds = self._kinds[source]
        if kind in kinds or len(kinds) < _MOST_KINDS:
            kinds[kind] += 1
            if telling or kinds[kind] > 1:
                self.made[source] = max(self.made.get(source, 0), kinds[kind])
