"""Whether the way in which a node's ranks have ended leaves its checkpoints whole."""

from __future__ import annotations

import signal
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .looking import State, is_dying
from .vouching import has_vouched


class Endings:
    def __init__(self, ranks: Mapping[int, subprocess.Popen[bytes]], folder: Path) -> None:
        self._ranks, self._folder = ranks, folder
        self._raised: set[int] = set()
        self._exited: set[int] = set()  # by sys.exit, with whatever code
        self._signalled: set[int] = set()  # by us, while no file was open
        self._interrupted = False  # by us, while one was
        self._at_signal: State | None = None
        self._rested_at_signal = False

    def note_failure(self, failure: Mapping[str, Any]) -> None:
        if (rank := failure.get("rank")) is not None:
            (self._exited if ": SystemExit" in failure["summary"] else self._raised).add(rank)

    def note_sigterm(self, state: State, *, writing: bool, rested: bool) -> None:
        running = {rank for rank, process in self._ranks.items() if process.returncode is None}
        self._signalled = set() if writing else {each for each in running if each not in self._raised}
        self._interrupted = writing and bool(running)
        self._at_signal, self._rested_at_signal = state, rested

    def sees_no_harm(self) -> bool:
        """So far: a rank that dies closes its half-written file, which then looks like any other."""
        return not self._raised and all(
            not is_dying(process.pid) if process.returncode is None else self._has_left(rank)
            for rank, process in list(self._ranks.items())
        )

    def ending(self, state: State, *, sealed: bool) -> str:
        """As `Part.ending`, once all have ended. `sealed` if a generation holds this very state."""
        cut_off = {rank for rank in self._ranks if not self._has_left(rank)}
        succeeded = self._at_signal is None and not self._raised  # though one may have crashed on its way out
        # A handler that only exits cuts a save of several files short, as the signal itself would.
        left_unrested = bool(self._signalled) and state == self._at_signal and not self._rested_at_signal
        if succeeded or not (cut_off or self._interrupted or left_unrested):
            return "finished"
        if sealed or all(has_vouched(self._folder, rank, state) for rank in self._ranks):
            return "paused"
        killed = {rank for rank in cut_off if rank not in self._raised or self._code(rank) < 0}
        by_us = {rank for rank in cut_off & self._signalled if self._code(rank) == -signal.SIGTERM}
        if state == self._at_signal:
            killed -= self._signalled
            if self._rested_at_signal and cut_off <= self._signalled:
                return "paused"
        elif cut_off == by_us and by_us and len(by_us) < len(self._ranks):
            return "paused"  # the others have saved in their handlers
        return "torn" if killed or self._interrupted else "doubtful"

    def _has_left(self, rank: int) -> bool:
        """By its own will."""
        return rank not in self._raised and (self._code(rank) == 0 or rank in self._exited)

    def _code(self, rank: int) -> int:
        code = self._ranks[rank].returncode
        return -signal.SIGKILL if code is None else code
