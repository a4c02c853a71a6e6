"""Runs `upload` and `download URI` in a helper process, so that the kernel loads no storage driver."""

from __future__ import annotations

from pathlib import Path
from typing import Literal

from .. import storage
from ..storage import Location, Progress, StorageError, Transferred
from .helper_process import HelperProcess, serve


def run(
    verb: Literal["upload", "download"], location: Location, path: Path | None, progress: Progress
) -> Transferred:
    """Copies `path` to or from an object store. A download overwrites nothing; `path` is optional for it."""
    with HelperProcess(__name__) as helper:
        done: Transferred = helper.call(
            verb,
            location.uri,
            path,
            on_crash=f"The {verb} broke off: {{}}. Run it again to go on.",
            progress=progress,
            error_type=StorageError,
            classes=[Transferred],
        )
    return done


def _transfer(verb: str, uri: str, path: Path | None, progress: Progress) -> Transferred:
    location = Location(uri)
    if verb == "upload":
        return storage.upload(str(path), location, progress)
    name = location.bucket if location.name in (".", "..") else location.name
    target = path if path and not location.is_object() else Path(path or "", name)
    return storage.download(location, target, progress, overwrite=False)


def main() -> None:
    serve(_transfer)
