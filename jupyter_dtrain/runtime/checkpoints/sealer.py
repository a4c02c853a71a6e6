"""The agent's thread that watches `checkpoint_dir()`, and seals it when the coordinator says so."""

from __future__ import annotations

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterator

from ..link import Link, Message
from ..processes import in_background
from .endings import Endings
from .looking import MOST_FILES, State, state_of
from .records import BEGUN, INHERITED, LAST, Part
from .rest import Rest
from .shelf import Changed, Shelf

_QUICKEST, _SLOWEST = 0.02, 0.25  # seconds between two looks
_SHARE = 0.05  # of a core, at most, for looking
_SETTLE = 0.5  # seconds, for a rank to report the exception that has closed its file
_AFTER_AN_ERROR = 30  # seconds
_PATIENCE = 600  # seconds of unsealed changes, before the user is told


class Sealer:
    def __init__(
        self,
        shelf: Shelf,
        endings: Endings,
        link: Link,
        rest: float,
        deliver: Callable[[], None],
        warn: Callable[[str], None],
    ) -> None:
        """`deliver` returns once the shelf's contents would outlive this node."""
        self._shelf, self._endings, self._link = shelf, endings, link
        self._deliver, self._warn = deliver, warn
        self._rest, self._settle = Rest(shelf.folder, rest), min(rest, _SETTLE)
        self._looking = threading.Lock()
        self._orders: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._over = threading.Event()
        self._first = self._rest.state
        self._sealed: State = self._first if shelf.inherited or not self._first else {}
        self._generation = ""  # the newest that is safe
        self._offered: State | None = None
        self._taken: State | None = None  # in a round that still awaits its verdict
        self._mark, self._begun = 0, False
        self._not_before = self._round_began = self._up_to_date_at = time.monotonic()
        self._warned: set[str] = set()

    def start(self) -> None:
        self._thread = in_background(self._run)

    def hear(self, order: Message) -> None:
        self._orders.put(order)

    def is_between_saves(self, *, patient: bool) -> bool:
        """Unless `patient`, it is enough that no file is open."""
        with self._looking:
            self._rest.look(closely=True)
            rest = self._rest
            return rest.reached or rest.state == self._sealed or (rest.closed and not patient)

    def note_sigterm(self) -> None:
        """Just before it is sent. What the ranks write from now on is judged by how they end."""
        self._over.set()
        with self._looking:
            self._rest.look(closely=True)
            rest = self._rest
            self._endings.note_sigterm(rest.state, writing=not rest.closed, rested=rest.reached)

    def finish(self) -> list[str]:
        """Once no process of the job is left. Returns the names that the store now holds for this node."""
        stopped = self._over.is_set()
        self._over.set()
        self._orders.put(None)
        if self._thread:
            self._thread.join()
        shelf, state = self._shelf, state_of(self._shelf.folder)
        ending = self._endings.ending(state, sealed=state == self._sealed)
        part = shelf.note(self._written(state), ending if self._fits(state) else "doubtful")
        with self._reporting(), contextlib.suppress(Changed):
            if state or shelf.in_use or shelf.inherited:
                if part.whole:
                    part = shelf.take(state, for_good=not shelf.folder.is_symlink())._replace(ending=ending)
                shelf.put(LAST, part)
                self._deliver()
            if part.ending == "finished" and not stopped:  # so later generations can do without this node
                self._link.send("retired")
            return list(part.changed)
        with contextlib.suppress(OSError):  # or its files would be taken for those of a killed node
            shelf.put(LAST, shelf.note(self._written(state), "doubtful" if part.whole else part.ending))
            self._deliver()
        return []

    def _run(self) -> None:
        if own := [name for name, entry in self._shelf.inherited.items() if entry.node == self._shelf.node]:
            self._leave_note(INHERITED, own)
        while not self._over.is_set():
            started = time.thread_time()
            with self._looking:
                self._rest.look()
                state, at_rest = self._rest.state, self._rest.reached
            cost = time.thread_time() - started
            self._keep_account(state)
            if self._taken is None:
                unchanged = state == self._sealed and not self._rest.writing
                self._offer(
                    state if (at_rest or unchanged) and time.monotonic() >= self._not_before else None
                )
            pause = max(_QUICKEST, min(self._rest.quiet_for / 10, _SLOWEST), cost / _SHARE)
            with contextlib.suppress(queue.Empty):
                if order := self._orders.get(timeout=pause):
                    (self._seal if order["kind"] == "seal" else self._conclude)(order)

    def _keep_account(self, state: State) -> None:
        if not self._begun and (written := self._written(state)):
            self._begun = True
            self._leave_note(BEGUN, written)
        if state == self._sealed:
            self._up_to_date_at = time.monotonic()
        elif time.monotonic() - self._up_to_date_at > _PATIENCE:
            why = "".join(f"{name} stays open" for name in self._rest.writing[:1]) or "it never rests"
            self._warn_once(f"has sealed no checkpoint for {_PATIENCE // 60} min: {why}")

    def _offer(self, state: State | None) -> None:
        if state != self._offered and (state is None or self._fits(state)):
            self._offered, self._mark = state, self._mark + 1
            if state is None:
                self._link.send("restless")
            else:
                self._link.send("resting", mark=self._mark, news=state != self._sealed)

    def _seal(self, order: Message) -> None:
        state, whole, self._round_began = self._offered, False, time.monotonic()
        self._offered, self._taken = None, state or {}
        with self._reporting(), contextlib.suppress(Changed):
            if order["mark"] == self._mark and state is not None:
                self._shelf.put(
                    f"{order['generation']}.json", self._take(state)._replace(nodes=order["nodes"])
                )
                self._deliver()
                whole = True
        self._link.send("sealed", whole=whole)

    def _take(self, state: State) -> Part:
        with self._looking:
            self._rest.look(closely=True)
            if self._over.is_set() or self._rest.state != state or self._rest.writing:
                raise Changed
            settled_at = time.monotonic() + self._settle - self._rest.quiet_for
        part = self._shelf.take(state)
        while time.monotonic() < settled_at and self._rest.state == state and not self._over.wait(_QUICKEST):
            with self._looking:
                self._rest.look()
        if not self._endings.sees_no_harm():
            raise Changed
        return part

    def _conclude(self, verdict: Message) -> None:
        now = time.monotonic()
        if verdict["safe"] and self._taken is not None:
            self._sealed, self._generation = self._taken, f"{verdict['generation']}.json"
            self._up_to_date_at = now
        self._taken = None
        # A job that saves without end is copied for half of the time at most.
        self._not_before = max(self._not_before, now + (now - self._round_began))
        with self._reporting():
            self._shelf.clear_all_but(self._generation)
            self._deliver()

    def _leave_note(self, name: str, written: list[str]) -> None:
        """So that, should this node vanish, the others' files are not taken for all there is."""
        with self._reporting():
            self._shelf.put(name, self._shelf.note(written))
            self._deliver()

    def _written(self, state: State) -> list[str]:
        return [name for name, stamp in state.items() if self._first.get(name) != stamp]

    def _fits(self, state: State) -> bool:
        if len(state) > MOST_FILES:
            self._warn_once(f"seals no checkpoint of more than {MOST_FILES:,} files")
        return len(state) <= MOST_FILES

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        """Training goes on without its checkpoints."""
        try:
            yield
        except OSError as error:
            self._not_before = time.monotonic() + _AFTER_AN_ERROR
            self._warn_once(f"could not seal a checkpoint: {error.strerror or error}")

    def _warn_once(self, problem: str) -> None:
        if problem not in self._warned:
            self._warned.add(problem)
            self._warn(
                f"Node {self._shelf.node} {problem}. A retry or --resume would find an older one, if any."
            )
