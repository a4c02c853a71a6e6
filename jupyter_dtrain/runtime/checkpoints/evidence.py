"""Tracks, for each state of a node's checkpoint folder, the evidence that it lay between two saves.

Each state is a *candidate*. Evidence is a *span*: two values of a counter between which the folder did not
change. The counters are the steps of an optimiser or of `dtrain.log`, and the numbers of saves and of
`dtrain.checkpoint()` blocks. A checkpoint is one candidate from each node, whose spans of one counter
overlap.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from .file_events import FileEvent
from .records import CheckpointPart
from .saves import Save, Saves
from .scan import State

SAVES, BLOCKS = "saves", "blocks"  # the names of two counters
Span = tuple[float, float]

_MOST_COUNTERS = 32  # kept for each rank
_MOST_PROVEN, _MOST_UNPROVEN = 3, 16  # limits on earlier candidates; unproven ones share their files


@dataclass(eq=False)
class Candidate:
    """Describes one state of the folder, which may become the node's part of a checkpoint."""

    id: int
    state: State
    position: int  # the value of `Saves.position` in this state
    is_copied: bool = False
    part: CheckpointPart | None = None  # set once the copies have their digests
    steps: dict[int, dict[str, Span]] = field(default_factory=dict)  # by rank and counter
    spans: dict[str, Span] = field(default_factory=dict)  # the spans common to all of the node's ranks
    has_shards: bool = False


class Evidence:
    def __init__(self, saves: Saves, state: State, *, has_own_files: bool = False) -> None:
        self.saves = saves
        self.current = Candidate(0, state, saves.position)
        self.committed = self.current
        self._earlier: list[Candidate] = []
        self._in_doubt: list[tuple[Candidate, Save]] = []  # see `Save.awaited`
        self._has_own_files = has_own_files
        self.blocks: dict[int, int] = {}  # the number of blocks that each rank has entered
        self.blocks_left = 0  # the number of blocks that all of the node's ranks have left
        self._last_left: Candidate | None = None  # the candidate when a rank last left a block
        self._excuses_absent = False
        self._inside: set[int] = set()
        self._raised: set[int] = set()  # ranks that raised in their last block
        self._still_saving: set[int] = set()  # ranks that left a block with a background save running
        self._step: float | None = None
        self.can_count_saves = True  # false once a write may have been missed or cut short

    @property
    def is_open(self) -> bool:
        """Tells whether a rank is inside a `dtrain.checkpoint()` block, or has raised in its last one."""
        return bool(self._inside or self._raised)

    @property
    def is_in_block(self) -> bool:
        return bool(self._inside)

    def observe(self, events: Iterable[FileEvent], state: State, logs: Collection[str] = ()) -> None:
        """Records the folder's state after these events. `state` leaves out the `logs`, which stay open."""
        for save in self.saves.add(events, self._step):
            self._in_doubt = []
            for each in (*self._earlier, self.current) if save.is_whole and self.can_count_saves else ():
                if each.position == save.end and save.names <= {*each.state, *logs}:
                    if save.awaited:
                        self._in_doubt.append((each, save))
                    else:
                        each.spans[SAVES] = _point(save.number)
        if (state, self.saves.position) != (self.current.state, self.current.position):
            self._earlier.append(self.current)
            self.current = Candidate(self.current.id + 1, state, self.saves.position)
            self.current.has_shards = self.saves.has_shards()
            self._prune()

    def note_copy(self, candidate: Candidate, part: CheckpointPart) -> None:
        """Records a candidate's contents, which may prove that an earlier candidate's save was whole."""
        candidate.part = part
        for earlier, save in self._in_doubt if candidate.position > self.saves.start else ():
            old, new = earlier.part.entries if earlier.part else {}, part.entries
            if (
                save.awaited in new
                and new.keys() <= old.keys()
                and old[save.awaited].digest != new[save.awaited].digest
            ):
                earlier.spans[SAVES] = _point(save.number)

    def note_step(self, rank: int, counter: str, value: float, is_reported: bool = False) -> None:
        """Records a rank's step. The folder must have been scanned while the rank waited at that step."""
        if is_reported:
            self._step = value if self._step is None else max(self._step, value)
        if self.is_open:
            return
        own = self.current.steps.setdefault(rank, {})
        own[counter] = own.pop(counter, (value,))[0], value
        if len(own) > _MOST_COUNTERS:
            self.current.spans.pop(oldest := next(iter(own)), None)
            del own[oldest]
        ranks = [self.current.steps.get(each, {}) for each in self.saves.ranks]
        if ranks and all(counter in each for each in ranks):
            span = max(each[counter][0] for each in ranks), min(each[counter][1] for each in ranks)
            if span[0] < span[1] and (not is_reported or self.saves.note_reports()):
                self.current.spans[counter] = span

    def note_background_save(self, rank: int) -> None:
        """Forgets a rank's steps, which prove nothing while one of its threads or children may be saving."""
        self.current.steps.pop(rank, None)

    def enter_block(self, rank: int) -> None:
        self.blocks[rank] = self.blocks.get(rank, 0) + 1
        self._inside.add(rank)

    def leave_block(self, rank: int, *, raised: bool = False, is_saving: bool = False) -> None:
        """Records the end of a block. `is_saving` means that a thread or child started in it still runs."""
        self._inside.discard(rank)
        (self._raised.add if raised else self._raised.discard)(rank)
        (self._still_saving.add if is_saving else self._still_saving.discard)(rank)
        self._note_block(self.current)

    def excuse_absent_ranks(self) -> None:
        """Stops waiting for ranks that have never entered a block, unless a shard of theirs seems missing."""
        self._excuses_absent = True
        if self._last_left is self.current:
            self._note_block(self.current)

    def _note_block(self, candidate: Candidate) -> None:
        self._last_left = candidate
        left = {self.blocks.get(rank, 0) - (rank in self._inside) for rank in self.saves.ranks}
        if self._excuses_absent and not candidate.has_shards and not self._inside:
            left.discard(0)
        self.blocks_left = min(left, default=0)
        if len(left) == 1 and self.blocks_left and not (self.is_open or self._still_saving):
            first, _ = candidate.spans.get(BLOCKS, _point(self.blocks_left))
            candidate.spans[BLOCKS] = first, _point(self.blocks_left)[1]

    def note_commit(self, candidate: Candidate) -> None:
        self.committed = candidate
        self._prune()

    def find(self, id: int) -> Candidate | None:
        return next((each for each in self.candidates() if each.id == id), None)

    def candidates(self) -> list[Candidate]:
        """Returns the candidates that have been copied and may still be committed, the oldest first."""
        found = {each.id: each for each in (self.committed, *self._earlier, self.current)}
        return [each for each in found.values() if each.part and each.id >= self.committed.id]

    def summary(self) -> dict[str, Any]:
        """Returns the fields of this node's `summary` message to the coordinator."""
        is_writer = self._has_own_files or self.current.id > 0 or bool(self.blocks)
        candidates = [
            {"id": each.id, "spans": dict(each.spans), "has_shards": each.has_shards}
            for each in self.candidates()
            if each.spans
        ]
        untouched = {"id": 0, "spans": dict(self.current.spans), "has_shards": False}
        awaits_copy = BLOCKS in self.current.spans and not self.current.is_copied
        return {
            "is_writer": is_writer,
            "has_saved_twice": self.saves.number > 1,
            "blocks_left": self.blocks_left - awaits_copy if self.blocks else None,
            "has_ranks": bool(self.saves.ranks),
            "candidates": candidates if is_writer else [untouched],
        }

    def _prune(self) -> None:
        earlier = [each for each in self._earlier if each.is_copied and each.id > self.committed.id]
        proven = [each for each in earlier if each.spans]
        # The file that a save begins with may show its real name only later, when it is renamed.
        unproven = [each for each in earlier if not each.spans and each.position >= self.saves.start]
        kept = [*proven[-_MOST_PROVEN:], *(unproven[-_MOST_UNPROVEN:] if self.can_count_saves else ())]
        self._earlier = sorted(kept, key=lambda each: each.id)


def _point(number: int) -> Span:
    return number, number + 0.5
