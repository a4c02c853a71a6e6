"""Defines `BatchClient`, the calls that a backend makes to its platform, and the data that they exchange."""

from __future__ import annotations

import contextlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, ClassVar

from ...errors import DTrainError, Refused
from ...runtime.system.files import write_atomically
from ...snapshot import State
from ..base import AttemptPaths, Request
from .bootstrap import Bootstrap

Resource = dict[str, Any]  # the JSON of something in a platform's REST API

NEEDS_PYTHON = "The image needs Python 3.9 or newer as python3. If it has another name, give --python PATH."
LOG_LINES = 12  # the number of log lines that an error quotes


class ApiError(DTrainError):
    """Raised when a call to a platform fails. `status` is the HTTP status, or None if no reply came."""

    def __init__(self, message: str, status: int | None = None, code: str = "") -> None:
        super().__init__(message)
        self.status, self.code = status, code

    @property
    def declined(self) -> bool:
        """Tells whether the call certainly had no effect. 408 and 499 mean that it was cut off."""
        return self.status is not None and self.status < 499 and self.status != 408

    @property
    def permanent(self) -> bool:
        """Tells whether making the call again can't help."""
        return self.declined and self.status != 429


class AttemptNotes:
    """Keeps facts about an attempt in a JSON file, so that they outlive a follower that is killed."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._facts: dict[str, Any] = json.loads(file.read_bytes()) if file.exists() else {}

    def get(self, name: str, default: Any = None) -> Any:
        return self._facts.get(name, default)

    def remember(self, **facts: Any) -> None:
        self._facts |= facts
        self._file.parent.mkdir(exist_ok=True)
        write_atomically(self._file, json.dumps(self._facts))


@dataclass(frozen=True)
class AttemptContext:
    """Holds what a client is told about the attempt that a call concerns."""

    paths: AttemptPaths
    request: Request
    notes: AttemptNotes  # the keys "creates", "fault" and `BatchClient.name_note` are reserved
    poll_seconds: float = 5

    @property
    def id(self) -> str:
        return self.paths.id


@dataclass(frozen=True)
class Submission:
    """Holds what a job needs beyond its planned request, and is known only once it is staged."""

    variables: Mapping[str, str]  # environment variables for each node, with the key to the job's secrets
    images: Mapping[str, str] = field(default_factory=dict)  # each pinned image, by its name in the request
    start_script: bytes = b""  # the staged `start.py`, for a platform that needs it outside staging too
    small_files: Sequence[tuple[str, Path]] = ()  # the bundle's small files, for use outside staging


@dataclass(frozen=True)
class PlatformJob:
    """Describes a job as its platform reports it."""

    name: str  # the platform's own id
    state: State
    activity: str = ""  # what the job waits for, such as "queued"; shown until an agent writes an event
    needs_attention: bool = False  # show `activity` even after an agent has written events
    stopping: bool = False  # the platform is cancelling the job, or has cancelled it
    deleted: bool = False
    no_capacity: bool = False  # the job failed for lack of free machines, so --retries applies
    link: str = ""
    details: Mapping[str, str] = field(default_factory=dict)
    created_at: float | None = None
    started_at: float | None = None
    ended_at: float | None = None
    time_limit: float | None = None  # seconds, where the platform reports a timeout as a cancel
    raw: Any = None  # the platform's reply, for the client's own use

    # `list_jobs` must fill in the fields below. A job without `attempt_id` or `staging` is not listed.
    attempt_id: str = ""
    staging: str = ""  # untrusted, so the client accepts only a URI in its platform's own stores
    display_name: str = ""
    notes: Mapping[str, Any] = field(default_factory=dict)  # what `prepare` noted at the job's submit


class BatchClient(ABC):
    """Makes the calls to one platform. It runs in the follower or a short-lived process, never in the kernel.

    A `Refused` from `check_access`, `prepare` or `create` fails the job. After any other error the call is
    made again.
    """

    platform: ClassVar[str]  # the platform's name in messages
    bootstrap: ClassVar[Bootstrap]  # how a node learns its index and the leader's address
    ignores_repeats: ClassVar[bool] = False  # a second `create` of one attempt can't make a second job
    has_startup_log: ClassVar[bool] = False  # the platform ends and logs a job whose node can't start
    keeps_unused_uploads: ClassVar[bool] = False  # a job that never ran leaves its uploads for reuse
    name_note: ClassVar[str] = "name"  # the key of the job's name in an attempt's notes

    @abstractmethod
    def create(self, attempt: AttemptContext, submission: Submission) -> str:
        """Creates the job so that `find` can find it by `attempt.id`. Returns the platform's name for it."""

    @abstractmethod
    def find(self, attempt: AttemptContext) -> Sequence[PlatformJob]:
        """Returns the jobs that were created for the attempt. A new job may be missing for 24 polls."""

    @abstractmethod
    def cancel(self, name: str) -> None:
        """Ends the job's nodes. It is no error if they have ended already."""

    @abstractmethod
    def delete(self, attempt: AttemptContext, names: Sequence[str]) -> None:
        """Removes the named jobs, and whatever `prepare` made. It is no error if they are gone already."""

    def list_jobs(self, attempt_id: str | None) -> Sequence[PlatformJob]:
        """Returns the job with `attempt_id` if it exists, or else the recent jobs of all machines."""
        return ()

    # The remaining methods have defaults that suit a simple platform.

    def get(self, attempt: AttemptContext, name: str) -> PlatformJob:
        """Returns the job of that name. Raises an `ApiError` with the status 404 if there is none."""
        for job in self.find(attempt):
            if job.name == name:
                return job
        raise ApiError(f"{self.platform} does not show the job {name}", 404)

    def check_access(self, attempt: AttemptContext) -> None:  # noqa: B027
        """Raises `Refused` for what would fail later, such as missing credentials, before a long upload."""

    def prepare(self, attempt: AttemptContext, submission: Submission) -> None:  # noqa: B027
        """Takes the steps before `create` that start no machine. It must be safe to repeat."""

    def explain_failure(self, attempt: AttemptContext, job: PlatformJob, may_wait: bool) -> str:
        """Returns why a job failed, then lines of advice. If `may_wait`, "" means to ask again later."""
        return f"{self.platform} says that the job failed"

    def waiting_reason(self, job: PlatformJob) -> str:
        """Returns the platform's latest message on why the job waits. Called once a minute at most."""
        return ""

    def download_outputs(self, attempt: AttemptContext) -> None:  # noqa: B027
        """Fetches what a finished job wrote to the platform's own output folders."""

    def staging_root(self, attempt: AttemptContext) -> str:
        return str(attempt.request["_staging"])

    def registry_login(self, host: str) -> tuple[str, str] | None:
        """Returns a user and a password for an image registry of the platform's own."""
        return None

    def connection_keys(self) -> Request:
        """Returns the request keys that `connect` needs for this client. They override a discovered job's."""
        return {}


@contextlib.contextmanager
def refusing(explain: Callable[[ApiError], str | None]) -> Iterator[None]:
    """Turns an `ApiError` into `Refused`. `explain` gives the message, or None if trying again may help."""
    try:
        yield
    except ApiError as error:
        if message := explain(error):
            raise Refused(message) from None
        raise


@contextlib.contextmanager
def ignoring(*statuses: int) -> Iterator[None]:
    """Suppresses an `ApiError` that has one of these HTTP statuses."""
    try:
        yield
    except ApiError as error:
        if error.status not in statuses:
            raise


def timestamp(resource: Resource, key: str) -> float | None:
    """Returns an ISO 8601 field as seconds since the epoch, or None. A time with no zone is in UTC."""
    try:
        moment = datetime.fromisoformat(resource[key])
    except (KeyError, TypeError, ValueError):
        return None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def quote_log(lines: Sequence[str]) -> str:
    """Returns the end of a node's log under a heading, for `explain_failure`. An empty log gives ""."""
    return "\n".join(["The end of its log:", *lines[-LOG_LINES:]]) if lines else ""
