"""Decides whether two submits are the same job. Every setting counts unless it is excluded here."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import os
import stat
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ..errors import DTrainError
from ..spec import JobSpec
from ..spec.flags import flags_of
from .plan import Plan

_ANY_ID = "aaaaaaaa"
# The backend counts by its class and options. Notes and warnings are only shown to the user.
_IGNORED_CONFIG = ("backend", "notes", "warnings")
# Flags that only say how this submit behaves, or where its settings and checkpoint came from.
_IGNORED_CONTROL = ("profile", "spec", "as_", "wait", "detach", "dry_run", "rehearse", "new", "resume")
# Fields that may hold secrets, whose hashes must stay off the disk too. The config has their other values.
_WITH_SECRETS = ("env", "env_file", "options")
_IN_THE_BUNDLE = ("include",)
_MOST_BYTES_READ, _MOST_FILES_READ = 64 << 20, 2000


def fingerprint_of(plan: Plan, bundle_digest: str) -> str:
    """Returns a digest of the bundle, all settings, the local files that they name, and the request."""
    config, variables = plan.config, plan.config.variables
    launch = dataclasses.replace(plan.launch, job_id=_ANY_ID)
    unnamed = dataclasses.replace(plan, name=config.spec.name or _ANY_ID)  # a default name counts cell runs
    outputs = {path for path, source in launch.data.items() if source.is_output}  # the job changes outputs
    mounted_inputs = {path: origin for path, origin in config.spec.mount.items() if path not in outputs}
    inputs = config.spec.replace(mount=mounted_inputs)
    parts = {
        **_fields(config, _IGNORED_CONFIG),
        "spec": _fields(config.spec, _WITH_SECRETS),
        "control": _fields(config.control, (*_IGNORED_CONTROL, "sweep")),
        "grid": config.control.sweep and plan.captured.grid.points,
        "bundle": bundle_digest,
        "launch": launch,
        "request": unnamed.request_for(plan.store.folder(_ANY_ID).paths, launch),
        "unmasked": [variables.secrets[name] for name in variables.unmasked],  # settings, not secrets
        "round_trip": plan.round_trip,
        "files": [_digest_of(Path(path)) for path in _local_paths(inputs)],
        "build_context": config.spec.dockerfile and _build_context(config.spec.dockerfile),
    }
    return hashlib.sha256(json.dumps(parts, default=_as_json, sort_keys=True).encode()).hexdigest()


def _fields(instance: Any, left_out: Iterable[str] = ()) -> dict[str, Any]:
    """Returns a dataclass's fields, except those that its repr hides, such as secrets."""
    names = {field.name for field in dataclasses.fields(instance) if field.repr} - set(left_out)
    return {name: getattr(instance, name) for name in names}


def _as_json(value: object) -> object:
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    return _fields(value) if dataclasses.is_dataclass(value) else repr(value)


def _local_paths(spec: JobSpec) -> Iterator[str]:
    for flag in flags_of(JobSpec).values():
        value = getattr(spec, flag.field)
        if flag.path and value and flag.field not in (*_WITH_SECRETS, *_IN_THE_BUNDLE):
            paths = value.values() if isinstance(value, Mapping) else flag.items(value)
            yield from (path for path in paths if "://" not in path)


def _build_context(dockerfile: str) -> str:
    from ..images.dockerfiles import Dockerfile

    with contextlib.suppress(DTrainError, OSError):  # the build will say what is wrong
        return Dockerfile.read(Path(dockerfile), None).digest()
    return ""


def _digest_of(top: Path) -> str:
    """Digests a file or a folder.

    Up to a limit, files count by content, so that a cell may write the same data again. The rest count by
    size and time.
    """
    digest, bytes_left, files_left = hashlib.sha256(), _MOST_BYTES_READ, _MOST_FILES_READ
    for path, info in _files(str(top), frozenset()):
        version: object = info.st_size, info.st_mtime_ns, info.st_ino
        if files_left and info.st_size <= bytes_left:
            bytes_left, files_left = bytes_left - info.st_size, files_left - 1
            with contextlib.suppress(OSError), open(path, "rb") as file:
                version = hashlib.file_digest(file, "sha256").hexdigest()
        digest.update(ascii((path, version)).encode())
    return digest.hexdigest()


def _files(path: str, ancestors: frozenset[tuple[int, int]]) -> Iterator[tuple[str, os.stat_result]]:
    """Yields regular files in order, following links. An unreadable path may be a node's, and is skipped."""
    with contextlib.suppress(OSError):
        info = os.stat(path)
        if stat.S_ISREG(info.st_mode):
            yield path, info
        elif stat.S_ISDIR(info.st_mode) and (folder := (info.st_dev, info.st_ino)) not in ancestors:
            for name in sorted(os.listdir(path)):
                yield from _files(os.path.join(path, name), ancestors | {folder})
