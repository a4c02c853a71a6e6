"""Keeps the values of secrets out of everything that a job reports."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable

MASK = "***"
_SHORTEST_LINE = 8  # of a secret with many; a shorter one, such as a lone brace, would mask everything


class Masker:
    def __init__(self, secrets: Iterable[str]) -> None:
        self._forms: list[str] = []
        self.add(*secrets)

    def add(self, *secrets: str) -> None:
        forms = {*self._forms, *(form for secret in secrets for form in _forms(secret) if form)}
        self._forms = sorted(forms, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, self._forms))) if forms else None

    def mask(self, text: str) -> str:
        return self._pattern.sub(MASK, text) if self._pattern else text

    def safe_length(self, text: str) -> int:
        """How much of a stream's text can be masked now, since no text to come could make a secret of it."""
        if not self._pattern:
            return len(text)
        starts = range(max(0, len(text) - len(self._forms[0]) + 1), len(text))
        for start in starts:
            rest = text[start:]
            if any(form.startswith(rest) and form != rest for form in self._forms):
                around = (match for match in self._pattern.finditer(text) if match.end() > start)
                return min(start, next((match.start() for match in around), start))
        return len(text)


def _forms(secret: str) -> Iterable[str]:
    """The ways in which a program is likely to print the secret."""
    yield from (secret, secret.strip(), repr(secret)[1:-1], json.dumps(secret)[1:-1])
    yield from (line.strip() for line in secret.splitlines() if len(line.strip()) >= _SHORTEST_LINE)
