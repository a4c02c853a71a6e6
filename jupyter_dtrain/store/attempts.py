"""Stores a job's attempts. A backend sees each one as a separate job.

The first attempt lives in the job's folder itself. A later one is built in a draft and then renamed to
`attempts/<number>/`, which makes it the job's current attempt.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from ..backends.base import RECORD, Request, Status
from ..runtime.protocol.launch import CHECKPOINTS, Launch
from ..runtime.system.files import link_or_copy, write_atomically
from ..snapshot import Attempt
from ..spec.values import format_size
from ..wording import counted
from .job_folder import JobFolder
from .record import Record

if TYPE_CHECKING:
    from ..runtime.checkpoints.records import Entries

_REQUESTS = "retries.json"
_EARLIER = "earlier.json"


class AttemptFolder:
    def __init__(self, job: JobFolder, number: int, path: Path | None = None) -> None:
        self.job, self.number = job, number
        self.path = path = path or (job.path / "attempts" / str(number) if number else job.path)
        self.paths = job.attempt_paths(number, path)
        self.sent = path / job.sent.name
        self.stopped = path / "stopped"  # exists if a follower, and not a user, cancelled the attempt
        self._outcome = path / "outcome.json"

    @property
    def next(self) -> AttemptFolder:
        return AttemptFolder(self.job, self.number + 1)

    @property
    def may_be_retried_elsewhere(self) -> bool:
        return self.job.record.adopted and self.number < self.job.record.retries

    @functools.cached_property
    def request(self) -> Request:
        with self.job.reading(self.path / RECORD) as path:
            return Record.from_json(json.loads(path.read_bytes())).request

    @functools.cached_property
    def launch(self) -> Launch:
        with self.job.reading(self.paths.launch) as path:
            return Launch.read(path)

    @functools.cached_property
    def earlier(self) -> tuple[Attempt, ...]:
        """Returns how each of the attempts before this one ended."""
        with self.job.reading(self.path / _EARLIER) as path:
            return tuple(Attempt(**each) for each in json.loads(path.read_bytes())) if self.number else ()

    def planned_request(self) -> Request:
        request: Request = json.loads((self.job.path / _REQUESTS).read_bytes())[self.number - 1]
        return request

    @contextlib.contextmanager
    def draft(self) -> Iterator[AttemptFolder]:
        """Yields an empty folder that becomes this attempt's, unless the block raises."""
        draft = AttemptFolder(self.job, self.number, self.path.with_name("draft"))
        shutil.rmtree(draft.path, ignore_errors=True)
        draft.path.parent.mkdir(mode=0o700, exist_ok=True)
        draft.path.mkdir(mode=0o700)
        try:
            yield draft
            draft.path.rename(self.path)
        finally:
            shutil.rmtree(draft.path, ignore_errors=True)

    def create(self, request: Request, launch: Launch, earlier: tuple[Attempt, ...]) -> None:
        record = dataclasses.replace(self.job.record, id=self.paths.id, request=request)
        write_atomically(self.paths.launch, launch.to_json())
        write_atomically(self.path / RECORD, record.to_json())
        write_atomically(self.path / _EARLIER, json.dumps(earlier, default=vars))

    def save_outcome(self, outcome: Status) -> None:
        if not self._outcome.exists():
            fields = dataclasses.asdict(outcome)
            del fields["awaits_submitter"], fields["sending"]  # never true of a finished attempt
            fields |= {"over": fields.pop("finished"), "gone": fields.pop("exited_nodes")}
            write_atomically(self._outcome, json.dumps(fields))

    @property
    def outcome(self) -> Status | None:
        """Returns the backend's final status if it has been saved, which spares asking the backend again."""
        try:
            saved = json.loads(self._outcome.read_bytes())
        except FileNotFoundError:
            return None
        exited = {int(node): how for node, how in saved.pop("gone").items()}
        return Status(saved.pop("over"), exited, **saved)

    @property
    def outcome_saved_at(self) -> float:
        return self._outcome.stat().st_mtime


def begun(job: JobFolder) -> list[AttemptFolder]:
    """Returns the job's attempts so far. The last is the current one."""
    numbers = [int(path.name) for path in job.path.glob("attempts/*") if path.name.isdecimal()]
    return [AttemptFolder(job, number) for number in (0, *sorted(numbers))]


def split_id(attempt_id: str) -> tuple[str, int]:
    """Returns the job id and attempt number in an attempt's id. Raises `ValueError` for any other id."""
    job_id, _, count = attempt_id.partition("-")
    return job_id, max(0, int(count or 1) - 1)


def save_planned_requests(job: JobFolder, requests: list[Request]) -> None:
    if requests:
        write_atomically(job.path / _REQUESTS, json.dumps(requests))


def link_bundle(source: Path, target: Path) -> None:
    """Copies a bundle as hard links, since its files never change. Its checkpoint is left out."""
    shutil.copytree(
        source,
        target,
        symlinks=True,
        copy_function=lambda file, link: link_or_copy(Path(file), Path(link)),
        ignore=lambda folder, _: [CHECKPOINTS] if Path(folder) == source else [],
    )


def describe_checkpoint(entries: Entries) -> str:
    size = sum(entry.size for entry in entries.values())
    return f"{counted(len(entries), 'file')}, {format_size(size)}"
