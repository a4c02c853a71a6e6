"""A job's life on a cloud. A backend supplies the calls to its platform, and this does all of staging."""

from __future__ import annotations

import contextlib
import json
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any, Generic, TypeVar

from ... import images, storage
from ...errors import DTrainError, Refused
from ...runtime.protocol.events import EventReader, is_symptom
from ...runtime.protocol.launch import Launch
from ...snapshot import State
from ..base import RECORD, AttemptPaths, ProgressFn, Request, Status, bare_record
from ..staging import Staging
from . import arrival
from . import images as packaging
from .backend import UNREADABLE
from .data_checks import check_data
from .secrets import stage_secrets
from .starting import script_of

JobT = TypeVar("JobT")  # as the platform describes one

_POLLS_FOR_FILES = 60  # five minutes by default
_INTERRUPTION = re.compile(  # 137 and 143: a node was killed, or told to end
    r"no such machines free|\bpreempt(ed|ion)\b|evict|maintenance|internal (server )?error"
    r"|the platform restarted node"
    r"|^(?!.*out of memory).*\b(status|code)( of|:)? (137|143)\b",
    re.IGNORECASE,
)


class BatchService(ABC, Generic[JobT]):
    """One attempt. Its request has `_staging`, `_uploads` (local data) and `_image` (see `packaging`)."""

    start: ModuleType  # what a node runs
    poll_seconds: float = 5

    def __init__(self) -> None:
        self._state = State.PENDING
        self._has_all = self._does_without_output = False
        self._lacking_since: float | None = None

    # The platform's part

    @abstractmethod
    def check_access(self, request: Request) -> None:
        """Raises `Refused`, so that a lack of credentials shows before a long upload."""

    @abstractmethod
    def create(
        self, paths: AttemptPaths, request: Request, variables: Mapping[str, str], pushed: Mapping[str, str]
    ) -> None:
        """Creates the job at most once, whatever replies are lost.

        Each node gets the `variables` too. `pushed` are images, by what the request calls them.
        """

    @abstractmethod
    def find(self, paths: AttemptPaths) -> JobT | None:
        """None only if it is sure that there is none."""

    @abstractmethod
    def state_of(self, job: JobT) -> State: ...

    @abstractmethod
    def describe(self, paths: AttemptPaths, job: JobT, agents_spoke: bool, agents_explained: bool) -> Status:
        """A failure that the agents have explained needs no `error` from the platform."""

    @abstractmethod
    def stop(self, paths: AttemptPaths) -> None: ...

    @abstractmethod
    def remove(self, paths: AttemptPaths) -> None:
        """All that the platform has of the job, if anything."""

    @abstractmethod
    def discover(self, job_id: str | None) -> list[dict[str, Any]]: ...

    def was_deleted(self, job: JobT) -> bool:
        return False

    def uri_of(self, origin: str) -> str | None:
        """Of some data's origin, if that is in a store."""
        return origin if storage.is_uri(origin) else None

    def registry_login(self, host: str) -> tuple[str, str] | None:
        return None

    def put_start(self, paths: AttemptPaths, request: Request, small_part: list[tuple[str, Path]]) -> None:
        (self.staging(paths, request).job / "start.py").write(script_of(self.start))

    def fetch_files(self, paths: AttemptPaths, request: Request) -> None:
        """Raises while some that the nodes have written may yet arrive."""
        staging, succeeded = self.staging(paths, request), self._state == State.SUCCEEDED
        asked_at = time.monotonic()  # before the download, so that a long one does not use up the wait
        if (lacking := arrival.fetch_files(paths, staging, succeeded)) and not arrival.was_reported(paths):
            self._lacking_since = self._lacking_since or time.monotonic()
            if asked_at - self._lacking_since < _POLLS_FOR_FILES * self.poll_seconds:
                raise DTrainError(f"the job has ended, but staging still lacks {arrival.describe(lacking)}")
            arrival.report_lost(paths, staging, lacking, succeeded)

    # The backend's methods

    def submit(
        self, paths: AttemptPaths, request: Request, secrets: Mapping[str, str], progress: ProgressFn
    ) -> None:
        try:
            self.check_access(request)
            check_data(Launch.read(paths.launch).data, self.uri_of)
            self.put_start(
                paths, request, self.staging(paths, request).put(paths, request["_uploads"], progress)
            )
            pushed = packaging.provide(paths, request["_image"], progress, self.registry_login)
            variables = stage_secrets(paths, self.staging(paths, request), secrets)
        except (storage.StorageError, images.ImageError) as error:
            if getattr(error, "permanent", True):
                raise Refused(str(error)) from None
            raise
        progress("creating the job")
        self.create(paths, request, variables, pushed)

    def status(self, paths: AttemptPaths, request: Request) -> Status | None:
        if (job := self.find(paths)) is None:
            return None
        self._state, explained, asked_to_stop = self.state_of(job), False, False
        with self._reading(paths, request) as staging:
            asked_to_stop = staging.stop_requested()  # from another machine, perhaps
            if self._state.finished:
                staging.fetch_events(paths.out)
                explained = self._state == State.FAILED and _agents_know_why(paths)
        status = self.describe(paths, job, bool(nodes_heard(paths)), explained)
        if status.error and self._state == State.FAILED and not self.was_deleted(job):
            status = replace(status, interrupted=_is_interruption(paths, status.error))
        return replace(status, cancelled=True) if asked_to_stop else status

    def read(self, paths: AttemptPaths, request: Request) -> None:
        if self._has_all:
            return
        with self._reading(paths, request) as staging:
            staging.fetch_events(paths.out)
            if self._state.finished:
                self.fetch_files(paths, request)
                self._has_all = True

    def cancel(self, paths: AttemptPaths, request: Request, force: bool) -> None:
        """Running agents are asked first, through the store, so that they save their files."""
        try:
            self.staging(paths, request).request_stop()
        except storage.StorageError as error:  # the machines are billed all the same
            force, self._does_without_output = True, error.permanent
        if force or self._state != State.RUNNING:
            self.stop(paths)

    def release(self, paths: AttemptPaths, request: Request) -> None:
        """Removes the job's secrets, in case its nodes have not. What we may not remove is left."""
        try:
            self.staging(paths, request).secrets.remove()
        except DTrainError as error:
            if not getattr(error, "permanent", True):
                raise

    def delete(self, paths: AttemptPaths, request: Request) -> None:
        self.remove(paths)
        self.staging(paths, request).remove()

    def adopt(self, paths: AttemptPaths, request: Request) -> None:
        self.staging(paths, request).fetch_job(paths)
        paths.private.mkdir(exist_ok=True)

    def staging(self, paths: AttemptPaths, request: Request) -> Staging:
        return Staging(request["_staging"], paths.id)

    @contextlib.contextmanager
    def _reading(self, paths: AttemptPaths, request: Request) -> Iterator[Staging]:
        """A job that has ended waits for a bucket that is denied or gone, unless it is cancelled."""
        try:
            yield self.staging(paths, request)
        except storage.StorageError as error:
            if not (error.permanent and self._state.finished):
                raise
            if not self._does_without_output:
                raise DTrainError(
                    f"the job has ended, but its output can't be fetched. {error}\n"
                    f"If the bucket is lost to you, do without it: dtrain cancel {paths.job_id}"
                ) from None


def staged_record(
    staging: str, job_id: str, backend: str, name: str, made_at: float | None
) -> dict[str, Any]:
    """For `discover`. One that can't be read gets a stand-in, since its job may be costing money."""
    place = Staging(staging, job_id).job / RECORD
    try:
        record: dict[str, Any] = json.loads(place.read())
        if record["id"] == job_id and isinstance(record["request"], dict):
            return record
        why = "It is another job's."
    except storage.StorageError as error:
        why = str(error)
    except (FileNotFoundError, KeyError, TypeError, ValueError):
        why = "It is missing or damaged."
    why = f"Its record, {place}, can't be read. {why}"
    record = bare_record(job_id, name, made_at or 0, backend, {UNREADABLE: why})
    return record | {"shape": "staging unreadable", "warnings": [why]}


def nodes_heard(paths: AttemptPaths) -> set[str]:
    """In this attempt."""
    return {
        first.parent.name.split("-")[1] for first in paths.out.glob(f"events/{paths.attempt}-*/000000.jsonl")
    }


def _agents_know_why(paths: AttemptPaths) -> bool:
    """If so, there is no need to wait for the platform's own account."""
    ours = (each for each in EventReader(paths.out).read() if each["attempt"] == paths.attempt)
    return any(each["kind"] == "failure" and not is_symptom(each) for each in ours)


def _is_interruption(paths: AttemptPaths, error: str) -> bool:
    """Once all agents are up they explain any fault of the job's, so what they don't was a machine's."""
    all_were_up = len(nodes_heard(paths)) == len(Launch.read(paths.launch).nodes)
    return all_were_up or bool(_INTERRUPTION.search(error.partition("\n")[0]))
