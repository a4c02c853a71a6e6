"""Keeps a node's `Evidence` up to date with its folder."""

from __future__ import annotations

import threading
from pathlib import Path

from .evidence import Candidate, Evidence
from .file_events import FileEvent, FileEvents
from .scan import State, open_for_writing, state_of


class Observer:
    """Only `collect` may be called without the lock that guards the evidence."""

    def __init__(self, folder: Path, evidence: Evidence) -> None:
        self._folder, self._evidence = folder, evidence
        self.events = FileEvents(folder)
        self._unseen: list[FileEvent] = []
        self._reading = threading.Lock()
        self._logs: set[str] = set()  # open for appending, and so never whole
        self.writing: list[str] = []  # the other open files, at the last close look

    def collect(self) -> bool:
        """Reads the system's queue of events, which is short. Returns whether there are any to look at."""
        with self._reading:
            self._unseen += self.events.read()
            return bool(self._unseen)

    def scan(self, *, find_writers: bool = False) -> Candidate:
        """Returns the folder's present state. Only a close look finds open files, which is slow."""
        if find_writers:
            writers = open_for_writing(self._folder)
            self._logs = {name for name, appends in writers.items() if appends}
            self.writing = sorted(writers.keys() - self._logs)
        state = state_of(self._folder)
        self.collect()  # after the listing, so that no state is taken for one before a write that it shows
        with self._reading:
            events, self._unseen = self._unseen, []
        self._logs -= {event.name for event in events if event.kind == "close"}
        self._evidence.can_count_saves &= self.events.is_complete
        self._evidence.observe(events, self._without_logs(state), self._logs)
        return self._evidence.current

    def close(self) -> None:
        with self._reading:
            self.events.close()

    def _without_logs(self, state: State) -> State:
        return {name: stamp for name, stamp in state.items() if name not in self._logs}
