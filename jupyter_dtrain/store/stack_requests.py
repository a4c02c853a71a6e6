"""Passes requests for stacks to a job's follower. Each is a file, removed once the answer is written."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterable
from pathlib import Path

from ..runtime.system.files import write_atomically
from ..snapshot import Stacks
from ..typed_json import read_as
from .job_folder import JobFolder

_REQUESTS, _ANSWER = "stacks-wanted", "stacks.json"


def create(folder: JobFolder) -> Path:
    request = folder.path / _REQUESTS / os.urandom(8).hex()
    request.parent.mkdir(mode=0o700, exist_ok=True)
    request.touch()
    return request


def last_answer(folder: JobFolder) -> Stacks | None:
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        return read_as(Stacks, json.loads((folder.path / _ANSWER).read_bytes()))
    return None


def waiting(folder: JobFolder) -> list[Path]:
    return list((folder.path / _REQUESTS).glob("*"))


def answer(folder: JobFolder, requests: Iterable[Path], stacks: Stacks) -> None:
    write_atomically(folder.path / _ANSWER, json.dumps(dataclasses.asdict(stacks)))
    for request in requests:
        request.unlink(missing_ok=True)
