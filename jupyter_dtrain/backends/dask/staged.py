"""The copy of a job's depot in --staging, which outlives the scheduler."""

from __future__ import annotations

import contextlib

from ... import storage
from ...errors import Refused
from ..base import Request


class Staged:
    """Without --staging it has nothing, and does nothing."""

    def __init__(self, request: Request) -> None:
        self._place = storage.Location(request["staging"]) if request["staging"] else None

    def check(self) -> None:
        """Before the launch, since the scheduler's copy is made in the background."""
        try:
            if self._place:
                (self._place / "claimed").write(b"\n")
        except storage.StorageError as error:
            raise Refused(f"--staging can't be written. {error}") from None

    def fetch(self, name: str) -> bytes | None:
        try:
            return (self._place / name).read() if self._place else None
        except FileNotFoundError:
            return None

    def remove(self) -> None:
        if self._place:
            with contextlib.suppress(storage.NoBucket):
                self._place.remove()
