"""The follower: a detached process that sends one job to its backend, and mirrors it into the store."""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from ..runtime.protocol.events import Event, EventReader
from ..status.snapshot_builder import SnapshotBuilder
from ..store import attempts, heartbeat
from ..store.attempts import AttemptFolder
from ..store.job_folder import JobFolder
from . import retry
from .attempt_runner import AttemptRunner
from .sending import MissingSecret
from .state_writer import SAVE_SECONDS, StateWriter

_BATCH_SECONDS = 0.2  # of folding events, so that a flood of output never delays a cancel
_TURN_PER_RANK = 0.001  # seconds; a turn costs something for each rank and node, so a large job takes fewer


class Follower:
    def __init__(self, folder: JobFolder, secrets: Mapping[str, str]) -> None:
        self._folder, self._secrets = folder, secrets
        self._events = EventReader(folder.paths.out)
        self._backlog: Iterator[Event] = iter(())
        self._progress = SnapshotBuilder(folder.record, folder.launch)
        self._saver = StateWriter(folder, self._progress)
        self._shortest_turn = _TURN_PER_RANK * (folder.launch.world_size + len(folder.launch.nodes))

    def run(self, on_caught_up: Callable[[], None]) -> None:
        attempt = attempts.begun(self._folder)[-1]
        try:
            while self._follow(attempt, on_caught_up):
                attempt = attempt.next
        except MissingSecret as lacking:
            self._fold_all()
            self._saver.save(f"needs {lacking}")

    def _follow(self, attempt: AttemptFolder, on_caught_up: Callable[[], None]) -> bool:
        """Whether another attempt comes after it."""
        folder, progress, saver = self._folder, self._progress, self._saver
        progress.begin(attempt.launch, attempt.earlier)
        if attempt.number:
            retry.mark_start(attempt)
            if not attempt.sent.exists():  # or a save while it is sent would show a job that has never run
                self._fold_all()
        liaison = AttemptRunner(attempt, self._secrets, progress, saver)
        while folder.exists:
            cancelled_at = folder.cancel_requested_at
            status = liaison.contact()
            if caught_up := self._fold():
                on_caught_up()
                if status:
                    liaison.take_in(status)
                if status and status.finished and liaison.release(status):
                    if not retry.move_on(liaison, progress, status):
                        saver.finish()
                        return False
                    if attempt.next.path.exists():
                        return True
            pause = max(liaison.pause(), self._shortest_turn) if caught_up else 0
            saver.keep_up(liaison.activity, next_in=pause)
            self._rest(pause, cancelled_at)
        liaison.stopper.force()  # someone removed the folder by hand
        return False

    def _fold(self) -> bool:
        """Whether all that had arrived before this call is now folded in."""
        limit = time.monotonic() + max(_BATCH_SECONDS, self._shortest_turn)
        for events in (self._backlog, self._events.read()):
            self._backlog = events
            for event in events:
                self._progress.add(event)
                if time.monotonic() > limit:
                    return False
        return True

    def _fold_all(self) -> None:
        while not self._fold():
            pass

    def _rest(self, seconds: float, cancelled_at: float | None) -> None:
        """A newer request to cancel cuts it short."""
        until = time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0 and self._folder.cancel_requested_at == cancelled_at:
            time.sleep(min(left, SAVE_SECONDS))


def main(path: str, slot: str = "") -> None:
    """The follower's lock, and perhaps a start-up slot, are inherited. Secrets come on standard input."""
    secrets = json.loads(sys.stdin.read() or "{}")
    folder, slots = JobFolder(Path(path)), [int(slot)] if slot else []

    def free_slot() -> None:
        if slots:
            os.close(slots.pop())

    heartbeat.start(folder)
    if not folder.finished:
        if folder.record.trial:
            from .sweep_scheduler import stand_by

            stand_by(folder, secrets)
        Follower(folder, secrets).run(on_caught_up=free_slot)
