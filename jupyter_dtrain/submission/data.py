"""Checks --data and --mount, and asks the backend how each source reaches a node."""

from __future__ import annotations

import dataclasses
import itertools
import os
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

from ..backends import Backend
from ..errors import DTrainError, Refused
from ..runtime.protocol.launch import Source
from ..spec import JobSpec


def gather(spec: JobSpec, backend: Backend[Any], problems: list[str], notes: list[str]) -> dict[str, Source]:
    """Returns the sources by their path in the job, and adds to `problems` and `notes`."""
    found = {}
    for flag, origins in (("--data", spec.data), ("--mount", spec.mount)):
        for path, origin in origins.items():
            try:
                source = _source(path, origin, flag == "--mount", backend)
            except DTrainError as error:
                problems.append(f"{flag} {path}: {error}")
                continue
            if backend.ignores_unsupported and os.path.isabs(path) and not _is_in_place(path, source):
                notes.append(
                    f"Ignored {flag} {path}: a job here can't make an absolute path, so it finds what "
                    "this machine has there. A relative path works on every backend."
                )
                continue
            if flag == "--mount" and source.copied:
                notes.append(f"--mount {path}: {origin} can't be mounted here, so it is copied.")
            found[path] = source
    problems += [
        f"--data and --mount both name {path}. Keep one." for path in spec.data if path in spec.mount
    ]
    problems += [
        f"--data and --mount: {inner} is inside {outer}, which would be written to. Put them side by side."
        for inner, outer in itertools.permutations(found, 2)
        if Path(inner).is_relative_to(outer)
    ]
    return found


def mark_outputs(data: Mapping[str, Source], outputs: Container[str]) -> dict[str, Source]:
    """Marks the mounts whose paths the job writes to, since those need not exist yet."""
    return {
        path: dataclasses.replace(source, is_output=True) if path in outputs and not source.copied else source
        for path, source in data.items()
    }


def _source(path: str, origin: str, mount: bool, backend: Backend[Any]) -> Source:
    if path.startswith("../" * 3):
        raise Refused("that is outside the job's folder. Give a path inside it.")
    if "://" in origin:
        from ..storage import scheme_of

        scheme_of(origin)  # raises for a URI that no backend could use
    return backend.place_data(path, origin, mount)


def _is_in_place(path: str, source: Source) -> bool:
    return not source.copied and os.path.realpath(path) == os.path.realpath(source.origin)
