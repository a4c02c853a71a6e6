"""Decides whether two submits are the same job. Everything counts unless it is named here."""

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
# Of an `Order`. The backend is its class and options, and the rest only talks to the user.
_NOT_OF_THE_JOB = ("backend", "notes", "warnings")
# Of a `Control`: how this submit behaves, and where settings and a checkpoint came from.
_NOT_OF_THE_SUBMIT = ("profile", "spec", "as_", "wait", "detach", "dry_run", "rehearse", "new", "resume")
# These may hold secrets, of which even a hash must stay off the disk. The order has them without.
_WITH_SECRETS = ("env", "env_file", "options")
_IN_THE_BUNDLE = ("include",)
_MOST_BYTES_READ, _MOST_FILES_READ = 64 << 20, 2000


def fingerprint(plan: Plan, bundle_digest: str) -> str:
    """Returns a digest of the bundle, all settings, the local files that they name, and the request."""
    config = plan.config
    launch = dataclasses.replace(plan.launch, job_id=_ANY_ID)
    unnamed = dataclasses.replace(plan, name=config.spec.name or _ANY_ID)  # a default name counts cell runs
    outputs = {path for path, source in launch.data.items() if source.is_output}  # the job changes those
    mounted_inputs = {path: origin for path, origin in config.spec.mount.items() if path not in outputs}
    inputs = config.spec.replace(mount=mounted_inputs)
    parts = {
        **_fields(config, _NOT_OF_THE_JOB),
        "spec": _fields(config.spec, _WITH_SECRETS),
        "control": _fields(config.control, (*_NOT_OF_THE_SUBMIT, "sweep")),
        "grid": config.control.sweep and plan.captured.grid.points,
        "bundle": bundle_digest,
        "launch": launch,
        "request": unnamed.request_for(plan.store.folder(_ANY_ID).paths, launch),
        "unmasked": [
            config.variables.secrets[name] for name in config.variables.unmasked
        ],  # settings, not secrets
        "round_trip": plan.round_trip,
        "files": [_digest_of(Path(path)) for path in _local_paths(inputs)],
        "build_context": config.spec.dockerfile and _build_context(config.spec.dockerfile),
    }
    return hashlib.sha256(json.dumps(parts, default=_as_json, sort_keys=True).encode()).hexdigest()


def _fields(instance: Any, left_out: Iterable[str] = ()) -> dict[str, Any]:
    """Returns a dataclass's fields, but for those that it hides, as it does secrets."""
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
    """Digests a file or a folder. The first files go by content, so a cell may write the same data again."""
    digest, bytes_left, files_left = hashlib.sha256(), _MOST_BYTES_READ, _MOST_FILES_READ
    for path, facts in _files(str(top), frozenset()):
        version: object = facts.st_size, facts.st_mtime_ns, facts.st_ino
        if files_left and facts.st_size <= bytes_left:
            bytes_left, files_left = bytes_left - facts.st_size, files_left - 1
            with contextlib.suppress(OSError), open(path, "rb") as file:
                version = hashlib.file_digest(file, "sha256").hexdigest()
        digest.update(ascii((path, version)).encode())
    return digest.hexdigest()


def _files(path: str, above: frozenset[tuple[int, int]]) -> Iterator[tuple[str, os.stat_result]]:
    """Yields the plain files in order, through links. What can't be read here may be a node's path."""
    with contextlib.suppress(OSError):
        facts = os.stat(path)
        if stat.S_ISREG(facts.st_mode):
            yield path, facts
        elif stat.S_ISDIR(facts.st_mode) and (folder := (facts.st_dev, facts.st_ino)) not in above:
            for name in sorted(os.listdir(path)):
                yield from _files(os.path.join(path, name), above | {folder})
