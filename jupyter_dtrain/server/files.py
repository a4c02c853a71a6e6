"""Serves a job's files. Symlinks that lead outside are not followed, since the job may have made them."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path
from typing import Any, BinaryIO

from ..client.job_handle import JobHandle
from ..client.lookup import NotFound
from ..runtime.output import artifacts
from ..runtime.protocol.manifest import MANIFEST
from ..store.job_folder import JobFolder, Unreadable

_MOST_FILES = 200
_LONGEST_FILE = 200_000


def output_of(handle: JobHandle) -> Path:
    """Returns the job's output folder. Raises if it or `events` is a link; event readers check the files."""
    out = handle.output()
    if out.is_symlink() or (out / "events").is_symlink():
        raise Unreadable(f"Job {handle.id} is damaged: its log has been replaced by a link.")
    return out


def open_artifact(folder: JobFolder, name: str) -> BinaryIO:
    if path := _file_within(folder.artifacts, name):
        return path.open("rb")
    raise NotFound(f"Job {folder.id} has no artifact {name}.")


def list_artifacts(folder: JobFolder, offset: int, limit: int) -> dict[str, Any]:
    names = [] if folder.artifacts.is_symlink() else artifacts.names(folder.artifacts)
    names = [
        name
        for name in names
        if not (folder.artifacts / name).is_symlink() or _file_within(folder.artifacts, name)
    ]
    page = [
        {"path": name, "size": (folder.artifacts / name).stat().st_size}
        for name in names[offset : offset + limit]
    ]
    return {"artifacts": page, "total": len(names)}


def list_code(folder: JobFolder) -> dict[str, Any]:
    """Returns the job's source files, its program first. A job from another tool has none."""
    bundle, files = folder.paths.bundle, []
    if not (path := _file_within(bundle, MANIFEST)):
        return {"files": []}
    manifest = json.loads(path.read_bytes())
    program, labels = manifest["program"], manifest["labels"]
    first = f"files/{program.get('file')}" if program["kind"] == "script" else program.get("file")
    modules = sorted(str(each.relative_to(bundle)) for each in bundle.glob("files/**/*.py"))
    for name in sorted([*labels, *modules], key=lambda name: name != first)[:_MOST_FILES]:
        if path := _file_within(bundle, name):
            with path.open(encoding="utf-8-sig", errors="replace") as file:
                text, truncated = file.read(_LONGEST_FILE), bool(file.read(1))
            label = labels.get(name) or name.removeprefix("files/")
            files.append({"path": name, "label": label, "text": text, "truncated": truncated})
    return {"files": files}


def _file_within(tree: Path, name: str) -> Path | None:
    """Returns the real path of a file, or None if it is missing or a link leads out of `tree`."""
    with contextlib.suppress(OSError, ValueError):  # as for a name with a NUL
        path = Path(os.path.realpath(tree / name))
        if path.is_relative_to(tree.parent.resolve() / tree.name) and path.is_file():
            return path
    return None
