"""Copies a node's candidates, sends its evidence to the coordinator, and commits the chosen candidate.

The committer has no thread or clock of its own: `agent/checkpointing.py` drives it.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ..system.peer_connection import Message
from .evidence import BLOCKS, Candidate, Evidence
from .exit_check import ExitCheck
from .file_events import FileEvents
from .node_store import Changed, NodeCheckpointStore
from .records import BEGUN, INHERITED, LAST, PRESENT, CheckpointPart, is_for_library
from .saves import Saves
from .scan import MOST_FILES, open_for_writing, state_of


class Committer:
    def __init__(
        self,
        store: NodeCheckpointStore,
        saves: Saves,
        exit_check: ExitCheck,
        send: Callable[..., object],
        deliver: Callable[[], None],
        warn: Callable[[str], None],
    ) -> None:
        """`send` messages the coordinator. `deliver` returns once the store would outlive this node."""
        self._store, self._exit_check = store, exit_check
        self._send, self._deliver, self._warn = send, deliver, warn
        self.lock = threading.Condition()  # guards the evidence, `writing` and `_logs`; re-entrant
        self.evidence = Evidence(saves, store.first, has_own_files=not saves.is_first)
        self.file_events = FileEvents(store.folder)
        self._logs: set[str] = set()  # files that are open for appending, and so are never complete
        self.writing: list[str] = []  # open files other than logs, at the last scan for writers
        self.summaries = 0  # the number of summaries sent
        self.errors = 0
        self._summary: dict[str, Any] = {}
        self._generation = ""  # the file name of the newest generation that is safe on all nodes
        self._pending: Candidate | None = None  # the candidate being committed, until the verdict
        # The names in the node's `present` or `begun` note, once written.
        self._begun: list[str] | None = None
        self._warned: set[str] = set()

    def scan(self, *, find_writers: bool = False) -> Candidate:
        """Adds the folder's present state to the evidence. `find_writers` adds a slow scan for open files."""
        with self.lock:
            if find_writers:
                writers = open_for_writing(self._store.folder)
                self._logs = {name for name, appends in writers.items() if appends}
                self.writing = sorted(writers.keys() - self._logs)
            state = state_of(self._store.folder)
            events = self.file_events.read()  # read after the listing, so each listed write has its event
            events = [event for event in events if not is_for_library(event.name)]  # always in a block
            self._logs -= {event.name for event in events if event.kind == "close"}
            without_logs = {name: stamp for name, stamp in state.items() if name not in self._logs}
            self.evidence.can_count_saves &= self.file_events.is_complete
            self.evidence.observe(events, without_logs, self._logs)
            return self.evidence.current

    def note_inherited(self, names: list[str]) -> None:
        """Records in the store which files of the starting checkpoint are this node's."""
        if names:
            self._put_note(INHERITED, names)

    def handle(self, request: Mapping[str, Any], now: Callable[[], float]) -> None:
        """Handles a request from `frameworks/safe_points.py`, and scans the folder while the rank waits."""
        kind, rank, evidence = request["kind"], request.get("rank", 0), self.evidence
        with self.lock:
            if "ranks" in request:  # the code has spawned its own ranks
                evidence.saves.ranks, evidence.saves.world_size = request["ranks"], request["world_size"]
            self.scan(find_writers=kind == "leave")
            if kind == "enter":
                evidence.enter_block(rank)
            elif kind == "leave":
                evidence.leave_block(rank, raised=request["raised"], is_saving=request["is_saving"])
            elif kind == "step" and request["is_saving"]:
                evidence.note_background_save(rank)
            elif kind == "step" and now() < request["deadline"]:  # after the deadline, the rank runs on
                evidence.note_step(rank, request["counter"], request["value"], request["is_reported"])

    def note_failure(self, rank: int | None, called_exit: bool) -> None:
        with self.lock:
            self.scan()
            self._exit_check.note_failure(rank, called_exit)
            if self._exit_check.has_raised and len(self.evidence.saves.ranks) > 1:  # a shard may be cut short
                self.evidence.can_count_saves = False

    def take(self, candidate: Candidate) -> None:
        """Copies the folder, if it is still in the candidate's state and no file can be half-written."""

        def check(*, is_copied: bool = True) -> None:
            with self.lock:
                if self.scan(find_writers=not is_copied and bool(candidate.state)) is not candidate:
                    raise Changed
                if BLOCKS not in candidate.spans and self.writing:
                    raise Changed
                if not candidate.spans and (self.evidence.is_open or not self._exit_check.no_rank_has_died()):
                    raise Changed
                candidate.is_copied = is_copied

        if candidate.part or not self._fits(candidate):
            return
        with self._errors_as_warnings(), contextlib.suppress(Changed):
            check(is_copied=False)
            try:
                part = self._store.take(candidate.state, check)
                with self.lock:
                    self.evidence.note_copy(candidate, part)
            finally:
                self._clear_copies()

    def send_summary(self, *, even_if_same: bool = False) -> None:
        """Sends the evidence to the coordinator, if it has changed."""
        with self.lock:
            summary, written = self.evidence.summary(), self._store.written(self.evidence.current.state)
        if written and not self._begun:
            self.note_begun(written)
        if even_if_same or summary != self._summary:
            self._summary, self.summaries = summary, self.summaries + 1
            self._send("summary", number=self.summaries, **summary)

    def note_begun(self, written: list[str]) -> None:
        """Records this node in the store, so that if it vanishes, the other nodes' files don't seem whole."""
        if self._begun is None or (written and not self._begun):
            self._begun = written
            self._put_note(BEGUN if written else PRESENT, written)

    def commit(self, message: Message) -> None:
        with self.lock:
            candidate = self._pending = self.evidence.find(message["candidate"])
        whole = False
        with self._errors_as_warnings():
            if candidate and candidate.part:
                part = candidate.part._replace(nodes=message["nodes"], without=tuple(message["without"]))
                self._store.put(f"{message['generation']}.json", part)
                self._deliver()
                whole = True
        self._send("committed", whole=whole)

    def apply_verdict(self, verdict: Message) -> None:
        if verdict["safe"] and self._pending:
            with self.lock:
                self.evidence.note_commit(self._pending)
            self._generation = f"{verdict['generation']}.json"
        self._pending = None
        with self._errors_as_warnings():
            self._store.clear_all_but(self._generation)
            self._clear_copies()
            self._deliver()

    def finish(self, other_nodes: list[int], *, is_dismissed: bool = False) -> list[str]:
        """Stores the node's last part, once all processes have ended and no commit is in progress.

        `other_nodes` may have failed before they learnt of any checkpoint, and so have left no part. Returns
        the names of the files that the store holds exactly as they are in the folder.
        """
        store, evidence = self._store, self.evidence
        with self.lock:
            candidate = self.scan(find_writers=bool(evidence.current.state))
            self.file_events.close()
        written = store.written(candidate.state)
        ending = self._exit_check.ending(evidence, is_dismissed) if self._fits(candidate) else "doubtful"
        part, stored = store.note(written, ending), evidence.committed.state
        held = [name for name in written if stored.get(name) == candidate.state[name]]
        if store.in_use or candidate.id or (candidate.state and ending == "finished"):
            try:
                self._put_last_part(part, candidate, other_nodes)
                held = written if part.whole else held
            except (OSError, Changed) as error:
                ending = "doubtful" if part.whole else ending
                self._warn_of(error)
                with contextlib.suppress(OSError):  # without a last part, the node would look killed
                    store.put(LAST, store.note(written, ending))
                    self._deliver()
        store.remove_copies()
        self._send("left", retired=ending == "finished")
        return held

    def warn_once(self, problem: str) -> None:
        if problem not in self._warned:
            self._warned.add(problem)
            self._warn(
                f"Node {self._store.node} {problem}. A retry or --resume would find an older one, if any."
            )

    def _put_last_part(self, part: CheckpointPart, candidate: Candidate, other_nodes: list[int]) -> None:
        if part.whole:
            saves, ending = self.evidence.saves, part.ending
            part = self._store.take(candidate.state, is_final=not self._store.folder.is_symlink())
            # An unsharded save on SIGTERM needs no other node's part, since those nodes may be gone.
            needs_all = bool(candidate.id) and (ending == "finished" or saves.has_shards())
            part = part._replace(ending=ending, saves=saves.number)
            if needs_all:
                part = part._replace(nodes=sorted({self._store.node, *other_nodes}))
        self._store.put(LAST, part)
        self._deliver()

    def _clear_copies(self) -> None:
        with self.lock:
            candidates = [*self.evidence.candidates(), *filter(None, [self._pending])]
        self._store.keep_copies_of(each.part for each in candidates if each.part)

    def _put_note(self, name: str, written: list[str]) -> None:
        with self._errors_as_warnings():
            self._store.put(name, self._store.note(written))
            self._deliver()

    def _fits(self, candidate: Candidate) -> bool:
        if len(candidate.state) > MOST_FILES:
            self.warn_once(f"commits no checkpoint of more than {MOST_FILES:,} files")
        return len(candidate.state) <= MOST_FILES

    @contextlib.contextmanager
    def _errors_as_warnings(self) -> Iterator[None]:
        """Turns an error into a warning, so that training goes on without its checkpoints."""
        try:
            yield
        except OSError as error:
            self._warn_of(error)

    def _warn_of(self, error: Exception) -> None:
        self.errors += 1
        reason = getattr(error, "strerror", None) or str(error) or "its folder kept changing"
        self.warn_once(f"could not keep a checkpoint: {reason}")
