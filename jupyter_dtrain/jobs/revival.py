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
from collections.abc import Mapping

from ..boot import command_for
from ..locks import Lock
from . import credentials, heartbeat
from .folder import JobFolder

_MOST_STARTING = 4  # in one store; listing a hundred orphaned jobs must not start a hundred SDKs at once
_CHECK_SECONDS = 0.5
_TRIES, _TRIES_WITHIN = 6, 30  # so many starts in so many seconds show that no follower can last


def start_follower(
    folder: JobFolder, lock: Lock, secrets: Mapping[str, str], slot: Lock | None = None
) -> None:
    """`lock` is the job's follower lock, already held, so that there is no moment without a holder."""
    python = folder.record.python if os.path.exists(folder.record.python) else sys.executable
    slots = [slot.descriptor] if slot else []
    secrets = {**credentials.at_hand(folder.record.backend_class, folder.record.options), **secrets}
    with open(folder.follower_log, "wb") as log:
        subprocess.run(
            command_for(f"{__package__}.follower", folder.path, *slots, python=python, detached=True),
            input=json.dumps(secrets).encode(),
            stdout=log,
            stderr=log,
            pass_fds=[lock.descriptor, *slots],
            cwd=folder.record.origin.folder if os.path.isdir(folder.record.origin.folder) else "/",
            start_new_session=True,
        )


class Reviver:
    def __init__(self, folder: JobFolder) -> None:
        self._folder = folder
        self._checked_at = -math.inf
        self._starts: deque[float] = deque(maxlen=_TRIES)
        self._last_words = ""

    def ensure_follower(self) -> None:
        if time.monotonic() - self._checked_at < _CHECK_SECONDS or self._folder.finished:
            return
        self._checked_at = time.monotonic()
        try:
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

    def _start(self, lock: Lock) -> None:
        with contextlib.suppress(OSError, IndexError):
            self._last_words = self._folder.follower_log.read_text(errors="replace").strip().splitlines()[-1]
        secrets = {name: os.environ[name] for name in self._folder.record.secret_names if name in os.environ}
        for number in range(_MOST_STARTING):
            with contextlib.closing(Lock(self._folder.path.parent / f".starting-{number}.lock")) as slot:
                if slot.acquire():
                    start_follower(self._folder, lock, secrets, slot)
                    self._starts.append(time.monotonic())
                    return
