"""A job's attempts on disk. To its backend each is a job of its own.

The first lives in the job's folder itself. Each later one has `attempts/<number>/`, which is made whole and
then moved into place: from that moment it is the job's present attempt.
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

from ..backends.base import RECORD, AttemptPaths, Request, Status
from ..runtime.protocol.launch import CHECKPOINTS, Launch
from ..runtime.system.files import link_or_copy, write_atomically
from ..snapshot import Attempt
from ..spec.values import format_size
from ..wording import counted
from .job_folder import JobFolder
from .record import Record

if TYPE_CHECKING:
    from ..runtime.checkpoints.records import Entries

AWAITING_OWNER = "waiting for the machine that submitted it"  # starts an activity
_REQUESTS = "retries.json"
_EARLIER = "earlier.json"


class AttemptFolder:
    def __init__(self, job: JobFolder, number: int, path: Path | None = None) -> None:
        self.job, self.number = job, number
        self.path = path = path or (job.path / "attempts" / str(number) if number else job.path)
        self.paths = AttemptPaths(
            f"{job.id}-{number + 1}" if number else job.id,
            path / job.paths.bundle.name,
            path / job.paths.launch.name,
            job.paths.out,
            path / job.paths.private.name,
            job.paths.cache,
            number,
        )
        self.sent = path / job.sent.name
        self.stopped = path / "stopped"  # by its follower, so the backend's "cancelled" is no news
        self._outcome = path / "outcome.json"

    @property
    def next(self) -> AttemptFolder:
        return AttemptFolder(self.job, self.number + 1)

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
        """How each of the attempts before this one ended."""
        with self.job.reading(self.path / _EARLIER) as path:
            return tuple(Attempt(**each) for each in json.loads(path.read_bytes())) if self.number else ()

    def planned_request(self) -> Request:
        request: Request = json.loads((self.job.path / _REQUESTS).read_bytes())[self.number - 1]
        return request

    @contextlib.contextmanager
    def draft(self) -> Iterator[AttemptFolder]:
        """An empty folder that becomes this one, unless the block is left by an error."""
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
            del fields["awaits_submitter"]  # only an unfinished attempt does
            fields |= {"over": fields.pop("finished"), "gone": fields.pop("exited_nodes")}
            write_atomically(self._outcome, json.dumps(fields))

    @property
    def outcome(self) -> Status | None:
        """The backend's last word, once it is no longer asked."""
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
    """The last is the present one."""
    numbers = [int(path.name) for path in job.path.glob("attempts/*") if path.name.isdecimal()]
    return [AttemptFolder(job, number) for number in (0, *sorted(numbers))]


def split_id(site_id: str) -> tuple[str, int]:
    """The job and the attempt that a backend knows by this id. Raises `ValueError` if it is no such id."""
    job_id, _, count = site_id.partition("-")
    return job_id, max(0, int(count or 1) - 1)


def save_planned_requests(job: JobFolder, requests: list[Request]) -> None:
    if requests:
        write_atomically(job.path / _REQUESTS, json.dumps(requests))


def link_bundle(source: Path, target: Path) -> None:
    """A bundle's files never change, so attempts share them. Each has its own checkpoint."""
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
