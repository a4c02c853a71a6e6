"""Provides file locks. The system releases one when its last holder dies, so a lock also shows liveness."""

from __future__ import annotations

import contextlib
import fcntl
import os
from pathlib import Path
from typing import Self


class Lock:
    """Locks one file. A child that inherits `descriptor` holds the lock too, even after `close` here."""

    def __init__(self, path: Path, *, shared: bool = False) -> None:
        self.path = path
        self.descriptor = -1
        self._kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX

    def acquire(self, *, wait: bool = False) -> bool:
        return self._lock(os.O_CREAT, wait)

    def close(self) -> None:
        if self.descriptor >= 0:
            os.close(self.descriptor)
            self.descriptor = -1

    def held(self) -> bool:
        """Returns whether any process holds the lock exclusively."""
        with (
            contextlib.suppress(FileNotFoundError),
            contextlib.closing(Lock(self.path, shared=True)) as probe,
        ):
            return not probe._lock(0, wait=False)
        return False

    def __enter__(self) -> Self:
        self.acquire(wait=True)
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _lock(self, create: int, wait: bool) -> bool:
        descriptor = os.open(self.path, os.O_RDWR | create, 0o600)
        try:
            fcntl.flock(descriptor, self._kind | (0 if wait else fcntl.LOCK_NB))
        except BaseException as error:
            os.close(descriptor)
            if isinstance(error, BlockingIOError):
                return False
            raise
        self.descriptor = descriptor
        return True
