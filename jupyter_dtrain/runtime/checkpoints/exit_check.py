"""Decides, from how a node's ranks ended, whether its checkpoint folder holds a whole save."""

from __future__ import annotations

import signal
from collections.abc import Mapping
from subprocess import Popen
from typing import NamedTuple

from .evidence import Evidence
from .scan import is_dying


class _AtSigterm(NamedTuple):
    candidate: int  # the id of the current candidate
    is_committed: bool
    is_writing: bool
    running: set[int]


class ExitCheck:
    def __init__(self, ranks: Mapping[int, Popen[bytes]]) -> None:
        self._ranks = ranks
        self._raised: set[int] = set()
        self._exited: set[int] = set()  # ranks that called sys.exit after our SIGTERM, with any code
        self._at_sigterm: _AtSigterm | None = None

    @property
    def has_raised(self) -> bool:
        return bool(self._raised)

    def note_failure(self, rank: int | None, called_exit: bool) -> None:
        if rank is not None:
            was_signalled = self._at_sigterm and rank in self._at_sigterm.running
            (self._exited if was_signalled and called_exit else self._raised).add(rank)

    def note_sigterm(self, evidence: Evidence, *, is_writing: bool) -> None:
        """Records the state of the folder just before the running ranks are sent SIGTERM."""
        current = evidence.current
        if running := {rank for rank, each in self._ranks.items() if each.returncode is None} - self._raised:
            self._at_sigterm = _AtSigterm(current.id, current is evidence.committed, is_writing, running)

    def no_rank_has_died(self) -> bool:
        """Tells whether no rank has died. A death closes a half-written file just like a finished one."""
        return not self._raised and all(
            not is_dying(process.pid) if process.returncode is None else self._has_exited(rank)
            for rank, process in list(self._ranks.items())
        )

    def ending(self, evidence: Evidence, is_dismissed: bool) -> str:
        """Returns `CheckpointPart.ending`. `is_dismissed` means that the node served ranks that are done."""
        at_sigterm = self._at_sigterm
        if is_dismissed and not (at_sigterm and at_sigterm.is_writing):
            return "finished"
        cut_off = {rank for rank in self._ranks if not self._has_exited(rank)}
        # A rank may have crashed while exiting, which is not a failure.
        if not (at_sigterm or self._raised or evidence.is_open or self._was_killed(cut_off)):
            return "finished"
        if evidence.current is evidence.committed and evidence.committed.id:
            return "paused"
        signalled = at_sigterm.running if at_sigterm else set()
        by_us = {rank for rank in cut_off & signalled if self._code(rank) == -signal.SIGTERM}
        is_unchanged = at_sigterm and evidence.current.id == at_sigterm.candidate
        killed = {rank for rank in cut_off if rank not in self._raised or self._code(rank) < 0}
        if (at_sigterm and at_sigterm.is_writing) or killed - (signalled if is_unchanged else by_us):
            return "torn"
        if (
            cut_off == by_us
            and not is_unchanged
            and not evidence.is_open
            and self._has_saved(evidence, by_us)
        ):
            return "stopped"
        return "torn" if by_us and not is_unchanged else "doubtful"

    def _has_saved(self, evidence: Evidence, by_us: set[int]) -> bool:
        """Tells whether the ranks that exited by themselves on SIGTERM first made a whole save."""
        saves, at_sigterm = evidence.saves, self._at_sigterm
        if not at_sigterm or by_us == at_sigterm.running or (by_us and saves.has_shards()):
            return False
        is_known = at_sigterm.is_committed or evidence.can_count_saves
        return is_known and saves.lacks_nothing(began_whole=at_sigterm.is_committed)

    def _was_killed(self, ranks: set[int]) -> bool:
        return any(-self._code(rank) not in (signal.SIGABRT, signal.SIGSEGV) for rank in ranks)

    def _has_exited(self, rank: int) -> bool:
        """Tells whether the rank exited by its own choice."""
        return rank not in self._raised and (self._code(rank) == 0 or rank in self._exited)

    def _code(self, rank: int) -> int:
        code = self._ranks[rank].returncode
        return -signal.SIGKILL if code is None else code
