"""Starts followers: the first at the submit, and another whenever a reader finds a job without one."""

from __future__ import annotations

import contextlib
import json
import math
import os
import subprocess
import sys
import time
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..boot import command_for
from ..locks import Lock
from ..store import credentials, heartbeat
from ..store.job_folder import JobFolder, Unreadable
from ..store.record import Record
from ..store.sweep_folder import SweepFolder
from . import sweep_queue

_MOST_STARTING = 4  # in one store; listing a hundred orphaned jobs must not start a hundred SDKs at once
_CHECK_SECONDS = 0.5
_TRIES, _TRIES_WITHIN = 6, 30  # so many starts in so many seconds show that no follower can last


def start_follower(
    folder: JobFolder, lock: Lock, secrets: Mapping[str, str], slot: Lock | None = None
) -> None:
    """`lock` is the job's follower lock, already held, so that there is no moment without a holder."""
    slots = [slot] if slot else []
    arguments = [folder.path, *(each.descriptor for each in slots)]
    start_detached(
        folder.record, f"{__package__}.main", arguments, [lock, *slots], folder.follower_log, secrets
    )


def start_detached(
    record: Record,
    module: str,
    arguments: Sequence[object],
    locks: Sequence[Lock],
    log: Path,
    secrets: Mapping[str, str],
) -> None:
    """In the job's interpreter and folder. It inherits the locks, and gets the secrets by pipe."""
    from ..capture.env_vars.kernel_process import variables_for_another_process

    python = record.python if os.path.exists(record.python) else sys.executable
    secrets = {**credentials.available(record.backend_class, record.options), **secrets}
    with open(log, "wb") as output:
        subprocess.run(
            command_for(module, *arguments, python=python, detached=True),
            input=json.dumps(secrets).encode(),
            stdout=output,
            stderr=output,
            pass_fds=[lock.descriptor for lock in locks],
            cwd=record.origin.folder if os.path.isdir(record.origin.folder) else "/",
            env=variables_for_another_process(),
            start_new_session=True,
        )


def start_scheduler(sweep: SweepFolder, trial: JobFolder, lock: Lock, secrets: Mapping[str, str]) -> None:
    """`lock` is the scheduler's, already held. Any `trial` will do, for its interpreter and folder."""
    start_detached(
        trial.record, f"{__package__}.sweep_scheduler", [sweep.path], [lock], sweep.scheduler_log, secrets
    )


def ensure_scheduler(sweep: SweepFolder, secrets: Mapping[str, str]) -> list[str] | None:
    """None if there is no need. Otherwise the secrets that are lacking, without which none is started."""
    with contextlib.closing(sweep.scheduler_lock()) as lock:
        readable = filter(SweepFolder.of, filter(sweep_queue.is_queued, sweep.trials()))
        if not lock.acquire() or not (trial := next(readable, None)):
            return None
        names = (*trial.record.secret_names, *trial.record.credential_names)
        if not (lacking := [name for name in names if name not in secrets]):
            start_scheduler(sweep, trial, lock, secrets)
        return lacking


class FollowerSupervisor:
    def __init__(self, folder: JobFolder, secrets: Mapping[str, str] | None = None) -> None:
        """Without `secrets`, followers get those that the environment has, or else the job's .env file."""
        self._folder, self._given = folder, secrets
        self._checked_at = -math.inf
        self._starts: deque[float] = deque(maxlen=_TRIES)
        self._last_words = ""

    def ensure_follower(self) -> None:
        if time.monotonic() - self._checked_at < _CHECK_SECONDS or self._folder.finished:
            return
        self._checked_at = time.monotonic()
        try:
            if self._is_left_to_scheduler():
                return
            with contextlib.closing(self._folder.follower_lock()) as lock:
                if not lock.acquire():
                    heartbeat.end_if_frozen(self._folder)
                elif not self._folder.finished and not heartbeat.beats_elsewhere(self._folder):
                    self._start(lock)
        except OSError as error:
            self._starts.append(time.monotonic())
            self._last_words = str(error)

    @property
    def trouble(self) -> str:
        """Why no follower lasts, if none does."""
        if len(self._starts) < _TRIES or time.monotonic() - self._starts[0] > _TRIES_WITHIN:
            return ""
        return self._last_words or "it ends without a word, as it does on a full disk"

    def _is_left_to_scheduler(self) -> bool:
        """Only its sweep's scheduler gives a trial its first follower, so that is what a reader revives."""
        try:
            if not self._folder.record.trial:
                return False
        except Unreadable:
            return False

        if not (sweep := SweepFolder.of(self._folder)):
            return False
        if (queued := sweep_queue.is_queued(self._folder)) and sweep_queue.end_if_cancelled(self._folder):
            return True
        last_words = _last_line(sweep.scheduler_log)
        lacking = ensure_scheduler(sweep, self._secrets())
        if queued and lacking is not None:
            self._starts.append(time.monotonic())
            self._last_words = last_words
            if lacking:
                sweep_queue.mark(self._folder, f"needs {', '.join(lacking)}")
        return queued

    def _secrets(self) -> dict[str, str]:
        record = self._folder.record
        offered = dict(os.environ)
        if set(record.secret_names) - offered.keys() - set(self._given or ()):
            from ..capture.files.dotenv_files import entries_at

            offered = entries_at(Path(record.origin.folder)) | offered
        here = {name: offered[name] for name in record.secret_names if name in offered}
        return {**credentials.available(record.backend_class, record.options), **here, **(self._given or {})}

    def _start(self, lock: Lock) -> None:
        self._last_words = _last_line(self._folder.follower_log) or self._last_words
        for number in range(_MOST_STARTING):
            with contextlib.closing(Lock(self._folder.path.parent / f".starting-{number}.lock")) as slot:
                if slot.acquire():
                    start_follower(self._folder, lock, self._secrets(), slot)
                    self._starts.append(time.monotonic())
                    return


def _last_line(log: Path) -> str:
    try:
        return log.read_text(errors="replace").strip().rpartition("\n")[2]
    except OSError:
        return ""
