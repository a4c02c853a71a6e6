"""When a folder counts as at rest, so that no save is likely to be under way."""

from __future__ import annotations

import time
from collections import Counter, deque
from pathlib import Path
from typing import NamedTuple

from .looking import CAN_SEE_WRITERS, State, open_for_writing, state_of

_ROUNDS_TO_LEARN = 3  # of saves to one name, after which the pauses before them no longer count


class _Pause(NamedTuple):
    shortest: float  # it began and ended between two looks
    longest: float
    ended_by: frozenset[str]


class Rest:
    """It takes `limit` seconds, or in a job that never pauses for so long, half of its longest pause."""

    def __init__(self, folder: Path, limit: float) -> None:
        self._folder, self._limit = folder, limit
        self._pauses = deque([_Pause(2 * limit, 2 * limit, frozenset())], maxlen=1000)
        self._needed = limit
        self._changed_at = self._looked_at = time.monotonic()
        self.closed = True  # no file was open at the last look, and none was opened during it
        self._logs: set[str] = set()
        self.state = state_of(folder)  # without files that are open as logs, which are never whole
        self.writing: list[str] = []

    @property
    def quiet_for(self) -> float:
        return time.monotonic() - self._changed_at

    @property
    def reached(self) -> bool:
        return self.closed and self._looked_at - self._changed_at >= self._needed

    def look(self, *, closely: bool = False) -> None:
        """Writers are slow to find, so unless it is to look `closely`, only a change makes it do so."""
        now, state = time.monotonic(), self._read()
        closed = self.closed
        if closely or state != self.state or not closed:
            writers = open_for_writing(self._folder) if state or self._logs else {}
            self._logs = {name for name, appends in writers.items() if appends}
            self.writing = sorted(writers.keys() - self._logs)
            before, state = state, self._read()
            closed = not self.writing and state == before
        if state != self.state and self.closed:
            names = frozenset(name for name in state if state[name] != self.state.get(name))
            self._learn(_Pause(self._looked_at - self._changed_at, now - self._changed_at, names))
        if state != self.state or closed != self.closed:
            self._changed_at = now
        self.state, self.closed, self._looked_at = state, closed, now

    def _read(self) -> State:
        return {name: stamp for name, stamp in state_of(self._folder).items() if name not in self._logs}

    def _learn(self, pause: _Pause) -> None:
        """A pause is remembered for as long as it lasted, so a slow save is not taken for many quick ones."""
        self._pauses.append(pause)
        longest = since = 0.0
        saves: Counter[str] = Counter()
        for each in reversed(self._pauses):
            if since < max(each.longest, self._limit):
                longest = max(longest, each.shortest)
            since += each.longest
            saves.update(each.ended_by & pause.ended_by)
            if max(saves.values(), default=0) >= _ROUNDS_TO_LEARN:
                break
        self._needed = min(self._limit, longest / 2) if CAN_SEE_WRITERS else self._limit
