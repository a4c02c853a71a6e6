"""File locks. The system releases one when its last holder dies, so they also tell who is alive."""

from __future__ import annotations

import fcntl
import os
from pathlib import Path
from typing import Self


class Lock:
    """A child that inherits `descriptor` holds the lock too, and goes on holding it after `release`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.descriptor = -1

    def acquire(self, *, wait: bool = False) -> bool:
        return self._lock(os.O_CREAT, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))

    def release(self) -> None:
        if self.descriptor >= 0:
            os.close(self.descriptor)
            self.descriptor = -1

    def held(self) -> bool:
        """Whether anyone holds it."""
        probe = Lock(self.path)
        try:
            return not probe._lock(0, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except FileNotFoundError:
            return False
        finally:
            probe.release()

    def __enter__(self) -> Self:
        self.acquire(wait=True)
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def _lock(self, create: int, operation: int) -> bool:
        descriptor = os.open(self.path, os.O_RDWR | create, 0o600)
        try:
            fcntl.flock(descriptor, operation)
        except BaseException as error:
            os.close(descriptor)
            if isinstance(error, BlockingIOError):
                return False
            raise
        self.descriptor = descriptor
        return True
