"""Starts followers and sweep schedulers: at the submit, and again whenever a reader finds one missing."""

from __future__ import annotations

import atexit
import contextlib
import json
import math
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Mapping
from pathlib import Path

from ..boot import command_for, start_detached
from ..locks import Lock
from ..runtime.system.files import log_tail
from ..snapshot import Blocker
from ..store import credentials, heartbeat
from ..store.job_folder import JobFolder, Unreadable
from ..store.record import Record
from ..store.sweep_folder import SweepFolder, end_if_cancelled, is_queued, set_queued_activity
from ..wording import last_line

_MOST_STARTING = 4  # followers in one store; listing 100 orphaned jobs must not load 100 SDKs at once
_CHECK_SECONDS = 0.5
_MOST_STARTS, _STARTS_WITHIN = 6, 30  # this many starts in this many seconds show that followers keep exiting


def start_follower(job: JobFolder, lock: Lock, secrets: Mapping[str, str], slot: Lock | None = None) -> None:
    """Starts a follower that inherits `lock`. The caller holds the lock, so that it is never free."""
    slots = [slot] if slot else []
    arguments = [job.path, *(each.descriptor for each in slots)]
    _start("main", arguments, job.record, [lock, *slots], job.follower_log, secrets)


def start_scheduler(sweep: SweepFolder, trial: JobFolder, lock: Lock, secrets: Mapping[str, str]) -> None:
    """Starts a scheduler that inherits `lock`. Any `trial` will do: it names the interpreter and folder."""
    _start("sweep_scheduler", [sweep.path], trial.record, [lock], sweep.scheduler_log, secrets)


def _start(
    module: str,
    arguments: list[object],
    record: Record,
    locks: list[Lock],
    log: Path,
    secrets: Mapping[str, str],
) -> None:
    from ..capture.kernel.environment import variables_for_another_process

    python = record.python if os.path.exists(record.python) else sys.executable
    secrets = {**credentials.available(record.backend_class, record.options), **secrets}
    log.write_bytes(b"")
    start_detached(
        command_for(f"{__package__}.{module}", *arguments, python=python, detached=True),
        log,
        input=json.dumps(secrets).encode(),
        pass_fds=[lock.descriptor for lock in locks],
        cwd=record.origin.folder if os.path.isdir(record.origin.folder) else "/",
        env=variables_for_another_process(),
    ).wait()


def ensure_scheduler(sweep: SweepFolder, secrets: Mapping[str, str]) -> list[str] | None:
    """Starts a scheduler if the sweep needs one, unless secrets are missing.

    Returns None if none is needed, and otherwise the names of the missing secrets.
    """
    with contextlib.closing(sweep.scheduler_lock()) as lock:
        readable = filter(SweepFolder.of, filter(is_queued, sweep.trials()))
        if not lock.acquire() or not (trial := next(readable, None)):
            return None
        names = (*trial.record.secret_names, *trial.record.credential_names)
        if not (missing := [name for name in names if name not in secrets]):
            start_scheduler(sweep, trial, lock, secrets)
        return missing


def keep_scheduler_alive(trial: JobFolder, secrets: Mapping[str, str]) -> None:
    """Has a trial's follower restart the scheduler, since it may be the last process with the secrets."""
    sweep = SweepFolder.of(trial)
    if sweep is None:
        return

    def check() -> None:
        with contextlib.suppress(OSError, Unreadable):
            ensure_scheduler(sweep, secrets)

    def keep_checking() -> None:
        while True:
            time.sleep(_CHECK_SECONDS)
            check()

    threading.Thread(target=keep_checking, daemon=True).start()
    atexit.register(check)


class FollowerSupervisor:
    def __init__(self, folder: JobFolder, secrets: Mapping[str, str] | None = None) -> None:
        """Takes the followers' secrets, which otherwise come from the environment or the .env file."""
        self._folder, self._given = folder, secrets
        self._checked_at = -math.inf
        self._starts: deque[float] = deque(maxlen=_MOST_STARTS)
        self._last_error = ""

    def ensure_follower(self) -> None:
        if time.monotonic() - self._checked_at < _CHECK_SECONDS or self._folder.finished:
            return
        self._checked_at = time.monotonic()
        try:
            if self._supervise_scheduler():
                return
            with contextlib.closing(self._folder.follower_lock()) as lock:
                if not lock.acquire():
                    heartbeat.end_if_frozen(self._folder)
                elif not self._folder.finished and not heartbeat.beats_elsewhere(self._folder):
                    self._start_follower(lock)
        except OSError as error:
            self._starts.append(time.monotonic())
            self._last_error = str(error)

    @property
    def failure(self) -> str:
        """Returns why followers keep exiting, or "" if they don't."""
        if len(self._starts) < _MOST_STARTS or time.monotonic() - self._starts[0] > _STARTS_WITHIN:
            return ""
        return self._last_error or "it exits with no message, as it does on a full disk"

    def _supervise_scheduler(self) -> bool:
        """Restarts a trial's scheduler if needed. Returns True for a queued trial: it needs no follower."""
        if not (sweep := SweepFolder.of(self._folder)):
            return False
        if (queued := is_queued(self._folder)) and end_if_cancelled(self._folder):
            return True
        last_error = last_line(log_tail(sweep.scheduler_log))
        missing = ensure_scheduler(sweep, self._secrets())
        if queued and missing is not None:
            self._starts.append(time.monotonic())
            self._last_error = last_error
            if missing:
                set_queued_activity(self._folder, f"needs {', '.join(missing)}", Blocker.MISSING_SECRET)
        return queued

    def _secrets(self) -> dict[str, str]:
        record = self._folder.record
        available = dict(os.environ)
        if set(record.secret_names) - available.keys() - set(self._given or ()):
            from ..capture.files.dotenv_files import entries_at

            available = entries_at(Path(record.origin.folder)) | available
        here = {name: available[name] for name in record.secret_names if name in available}
        return {**credentials.available(record.backend_class, record.options), **here, **(self._given or {})}

    def _start_follower(self, lock: Lock) -> None:
        self._last_error = last_line(log_tail(self._folder.follower_log)) or self._last_error
        for number in range(_MOST_STARTING):
            with contextlib.closing(Lock(self._folder.path.parent / f".starting-{number}.lock")) as slot:
                if slot.acquire():
                    start_follower(self._folder, lock, self._secrets(), slot)
                    self._starts.append(time.monotonic())
                    return
