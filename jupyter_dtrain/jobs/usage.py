"""Folds the nodes' readings into what a job has used."""

from __future__ import annotations

from ..runtime.events import Event
from ..runtime.launch import Launch
from ..snapshot import Usage


class Meter:
    def __init__(self, launch: Launch) -> None: ...

    def add(self, event: Event) -> None:
        """Every event of the job, those of earlier attempts too."""

    def usage(self, *, over: bool) -> Usage:
        return Usage()
