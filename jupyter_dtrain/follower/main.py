"""Runs the follower's loop: it launches one job, follows each attempt, and writes the job's state."""

from __future__ import annotations

import json
import math
import os
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from ..errors import DTrainError
from ..runtime.checkpoints.restoring import DEFERRED
from ..runtime.protocol.events import EventReader
from ..snapshot import Blocker
from ..status.snapshot_builder import SnapshotBuilder
from ..store import attempts, heartbeat
from ..store.attempts import AttemptFolder
from ..store.job_folder import JobFolder
from . import next_attempt
from .attempt_runner import AttemptRunner, MissingSecret
from .retry import RetryPolicy
from .state_writer import SAVE_SECONDS, StateWriter

_BATCH_SECONDS = 0.2  # the longest spent reading events at a time, so that much output never delays a cancel
_SECONDS_PER_RANK = 0.001  # each rank and node adds work to a poll, so a large job is polled less often


class Follower:
    def __init__(self, folder: JobFolder, secrets: Mapping[str, str]) -> None:
        self._folder, self._secrets = folder, secrets
        self._events = EventReader(folder.paths.out)
        self._builder = SnapshotBuilder(folder.record, folder.launch)
        self._retries = RetryPolicy(folder, self._builder)
        self._writer = StateWriter(folder, self._builder, self._retries)
        self._shortest_pause = _SECONDS_PER_RANK * (folder.launch.world_size + len(folder.launch.nodes))

    def run(self, on_caught_up: Callable[[], None]) -> None:
        attempt = attempts.begun(self._folder)[-1]
        try:
            while self._follow(attempt, on_caught_up):
                attempt = attempt.next
        except MissingSecret as missing:
            self._read_all_events()
            self._writer.save(f"needs {missing}", Blocker.MISSING_SECRET)

    def _follow(self, attempt: AttemptFolder, on_caught_up: Callable[[], None]) -> bool:
        """Follows one attempt to its end, and returns whether another comes after it."""
        folder, builder, writer = self._folder, self._builder, self._writer
        builder.begin(attempt.launch, attempt.earlier)
        if attempt.number:
            next_attempt.mark_start_in_log(attempt)
            if not attempt.sent.exists():  # else a save during the launch shows a job that never ran
                self._read_all_events()
        runner = AttemptRunner(attempt, self._secrets, builder, writer)
        while folder.exists:
            cancelled_at = folder.cancel_requested_at
            status = runner.poll()
            if caught_up := self._read_events():
                on_caught_up()
                if status:
                    runner.apply(status)
                if status and status.finished and runner.release(status):
                    if not next_attempt.advance(runner, self._retries, status):
                        if self._fetch_checkpoint(runner):
                            writer.finish()
                            return False
                    elif attempt.next.path.exists():
                        return True
            pause = max(runner.pause(), self._shortest_pause) if caught_up else 0
            writer.save_if_due(runner.activity, runner.blocker, next_in=pause)
            self._sleep(pause, cancelled_at)
        runner.stopper.force()  # someone removed the folder by hand
        return False

    def _fetch_checkpoint(self, runner: AttemptRunner) -> bool:
        """Downloads a checkpoint that was left in --staging for a retry. Returns False if that fails."""
        if (self._folder.paths.out / DEFERRED).exists():
            from ..backends.downloader import fetch_deferred

            if not runner.blocker:  # keeps an error on the card
                self._writer.save_if_due("fetching its files", next_in=math.inf)
            try:
                fetch_deferred(runner.attempt.paths)
            except (DTrainError, OSError) as error:
                runner.lose_contact(error)
                return False
            self._read_all_events()  # the download may have added a warning
        return True

    def _read_events(self) -> bool:
        return self._events.read_batch(self._builder.add, max(_BATCH_SECONDS, self._shortest_pause))

    def _read_all_events(self) -> None:
        while not self._read_events():
            pass

    def _sleep(self, seconds: float, cancelled_at: float | None) -> None:
        """Sleeps, but returns early if a cancel is requested meanwhile."""
        until = time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0 and self._folder.cancel_requested_at == cancelled_at:
            time.sleep(min(left, SAVE_SECONDS))


def main(path: str, slot: str = "") -> None:
    """Follows the job at `path`. The process inherits its lock and start-up slot; secrets come on stdin."""
    secrets = json.loads(sys.stdin.read() or "{}")
    folder, slots = JobFolder(Path(path)), [int(slot)] if slot else []

    def free_slot() -> None:
        if slots:
            os.close(slots.pop())

    heartbeat.start(folder)
    if not folder.finished:
        if folder.record.trial:
            from .supervisor import keep_scheduler_alive

            keep_scheduler_alive(folder, secrets)
        Follower(folder, secrets).run(on_caught_up=free_slot)
