"""What a backend must still know of a job after its follower has been killed."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any


class AttemptNotes:
    def __init__(self, file: Path) -> None:
        self._file = file
        self._facts: dict[str, Any] = json.loads(file.read_bytes()) if file.exists() else {}

    def get(self, name: str, default: Any = None) -> Any:
        return self._facts.get(name, default)

    def remember(self, **facts: Any) -> None:
        self._facts |= facts
        self._file.parent.mkdir(exist_ok=True)
        draft = self._file.with_suffix(".draft")
        draft.write_text(json.dumps(self._facts))
        draft.replace(self._file)
