"""Where a job is. It is noted before each step that leaves something there, in case of a crash."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from typing import Any

from ..base import AttemptPaths
from .api import Object

_FILE = "kubernetes.json"


@dataclass(frozen=True)
class JobLocation:
    server: str
    namespace: str
    cluster: str = ""  # once the job may have been handed to it
    uid: str = ""  # since a name can be used again
    adopted: bool = False  # so it is for another machine to send the job, and to release its cluster
    released: bool = False

    @classmethod
    def of(cls, paths: AttemptPaths) -> JobLocation | None:
        """None as long as nothing was made or sent."""
        path = paths.private / _FILE
        return cls(**json.loads(path.read_bytes())) if path.exists() else None

    def at(self, cluster: Object) -> JobLocation:
        return replace(self, cluster=cluster["metadata"]["name"], uid=cluster["metadata"]["uid"])

    def note(self, paths: AttemptPaths, **changes: Any) -> None:
        paths.private.mkdir(parents=True, exist_ok=True)
        draft = paths.private / f"{_FILE}.draft"
        draft.write_text(json.dumps(vars(self) | changes))
        draft.replace(paths.private / _FILE)
