"""Keeps a node's `Evidence` up to date with its checkpoint folder."""

from __future__ import annotations

from pathlib import Path

from .evidence import Candidate, Evidence
from .file_events import FileEvents
from .scan import open_for_writing, state_of


class Observer:
    """Scans the folder and reads its events. Call `scan` only with the evidence's lock held."""

    def __init__(self, folder: Path, evidence: Evidence) -> None:
        self._folder, self._evidence = folder, evidence
        self.events = FileEvents(folder)
        self._logs: set[str] = set()  # files that are open for appending, and so are never complete
        self.writing: list[str] = []  # the other open files, at the last scan that looked for writers

    def scan(self, *, find_writers: bool = False) -> Candidate:
        """Returns the folder's present state. `find_writers` also looks for open files, which is slow."""
        if find_writers:
            writers = open_for_writing(self._folder)
            self._logs = {name for name, appends in writers.items() if appends}
            self.writing = sorted(writers.keys() - self._logs)
        state = state_of(self._folder)
        events = self.events.read()  # after the listing, so that every write that it shows has its event
        self._logs -= {event.name for event in events if event.kind == "close"}
        without_logs = {name: stamp for name, stamp in state.items() if name not in self._logs}
        self._evidence.can_count_saves &= self.events.is_complete
        self._evidence.observe(events, without_logs, self._logs)
        return self._evidence.current
