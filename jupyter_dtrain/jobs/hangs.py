"""Notices a job that makes no progress, and folds its ranks' stacks."""

from __future__ import annotations

from collections.abc import Callable

from ..runtime.events import Event
from ..runtime.launch import Launch
from ..snapshot import Stacks
from .folder import JobFolder


class HangWatch:
    def __init__(self, launch: Launch) -> None: ...

    def add(self, event: Event) -> None:
        """Every event of the job, those of earlier attempts too."""

    def ask_if_due(self, folder: JobFolder, ask: Callable[[str], None]) -> None:
        """Called on each turn of a follower that is in contact and has caught up, while the job runs."""

    def stacks(self, *, over: bool) -> Stacks | None:
        return None
