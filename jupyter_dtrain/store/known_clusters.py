"""Remembers the endpoints at which clusters have been seen, so that the sidebar needs no flags."""

from __future__ import annotations

import contextlib
import hashlib
import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..runtime.system.files import write_atomically
from .store import JobStore


@dataclass(frozen=True)
class KnownEndpoint:
    backend: str
    backend_class: str
    options: dict[str, Any]  # without credentials
    python: str = sys.executable  # an interpreter that has the backend's SDK

    @property
    def key(self) -> str:
        described = json.dumps([self.backend_class, self.options], sort_keys=True)
        return hashlib.sha256(described.encode()).hexdigest()[:12]

    def remember(self, store: JobStore) -> None:
        with contextlib.suppress(OSError):  # a failed write must not fail the cluster command
            for folder in (store.home, _folder(store)):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_atomically(_folder(store) / f"{self.key}.json", json.dumps(vars(self), indent=2))

    def forget(self, store: JobStore) -> None:
        with contextlib.suppress(OSError):
            (_folder(store) / f"{self.key}.json").unlink()


def known_endpoints(store: JobStore) -> list[KnownEndpoint]:
    found = []
    for path in sorted(_folder(store).glob("*.json")):
        with contextlib.suppress(OSError, ValueError, TypeError):
            found.append(KnownEndpoint(**json.loads(path.read_bytes())))
    return found


def _folder(store: JobStore) -> Path:
    return store.home / "places"
