"""Defines a job's record, which is written at the submit, never changes, and is all that a follower needs."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from typing import Any

from ..context import Origin
from ..runtime.protocol.launch import with_tuples
from ..snapshot import Snapshot, State, Trial
from ..typed_json import read_as

FORMAT = 1


@dataclass(frozen=True)
class Record:
    id: str
    name: str
    submitted_at: float
    origin: Origin
    python: str  # the follower's interpreter
    backend: str
    backend_class: str  # "module:class"
    options: dict[str, Any]
    request: dict[str, Any]
    framework: str
    shape: str
    fingerprint: str = ""  # equal for an unchanged cell with unchanged values and flags
    owned: bool = False  # a headless wait owns the job, which is cancelled when that wait ends
    returns: bool = False  # the job runs a function, whose return value is the job's result
    secret_names: tuple[str, ...] = ()  # the variables that the follower must be given for the nodes
    credential_names: tuple[str, ...] = ()  # the variables that the follower must be given for the backend
    pull: tuple[str, ...] = ()
    round_trip: bool = False  # files and variables return to the notebook; `pull` limits the variables
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    receipt: tuple[str, ...] = ()
    retries: int = 0
    adopted: bool = False  # another machine submitted the job, and only that machine launches attempts
    trial: Trial | None = None
    format: int = FORMAT

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Record:
        if saved["format"] > FORMAT:
            raise ValueError("a newer format")
        trial = saved.get("trial") and read_as(Trial, saved["trial"])
        return cls(**{**with_tuples(saved), "origin": Origin(**saved["origin"]), "trial": trial})

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2) + "\n"

    def first_snapshot(self) -> Snapshot:
        return Snapshot(
            id=self.id,
            name=self.name,
            state=State.PENDING,
            backend=self.backend,
            framework=self.framework,
            shape=self.shape,
            submitted_at=self.submitted_at,
            as_of=self.submitted_at,
            notes=self.notes,
            warnings=self.warnings,
            pull=self.pull,
            receipt=self.receipt,
            retries=self.retries,
            trial=self.trial,
        )
