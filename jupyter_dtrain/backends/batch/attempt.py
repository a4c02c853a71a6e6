"""Runs one attempt on a batch platform: stages it, follows it, cancels it and removes it."""

from __future__ import annotations

import contextlib
import functools
import math
import re
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from ... import storage
from ...errors import DTrainError, Refused
from ...images import ImageError
from ...runtime.protocol.events import EventReader, is_symptom
from ...runtime.protocol.launch import STOP_FILE, TOKEN_VARIABLE, Launch
from ...snapshot import State
from .. import commands
from ..base import AttemptPaths, BackendAttempt, ProgressFn, Status
from ..staging import Staging, may_defer_checkpoint
from . import images, missing_files
from .bootstrap import FAULT_FILE, RESTARTED, SECRETS_KEY, fault_in
from .client import ApiError, AttemptContext, AttemptNotes, BatchClient, PlatformJob, Submission
from .create_once import JobCreator
from .data_checks import check_data
from .encryption import encrypt, new_key

_POLLS_FOR_FILES = 60  # five minutes by default
_POLLS_FOR_ERROR = 18  # 90 s by default; a failure's reason or log can be about a minute late
_REASON_SECONDS = 60  # so that 60 waiting jobs fit in a Google project's quota for reading logs
_INTERRUPTION = re.compile(  # in a platform's own words; 137 and 143: a node was killed, or told to end
    rf"{RESTARTED}|\bpreempt(ed|ion)\b|evict|maintenance|internal (server )?error"
    r"|^(?!.*out of memory).*\b(status|code)( of|:)? (137|143)\b",
    re.IGNORECASE,
)


class BatchAttempt(BackendAttempt):
    """Runs the steps of an attempt that all platforms share, and calls a `BatchClient` for the rest."""

    def __init__(
        self,
        client: BatchClient,
        context: AttemptContext,
        uri_of: Callable[[str], str | None] = lambda _: None,
    ) -> None:
        self._client, self._context, self._paths, self._uri_of = client, context, context.paths, uri_of
        self._creator = JobCreator(client, context)
        self._state = State.PENDING
        self._has_all_output = self._gave_up_output = False
        self._reason = ""
        # These three times are from the monotonic clock.
        self._reason_asked_at = time.monotonic()
        self._failed_since: float | None = None
        self._incomplete_since: float | None = None

    @property
    def staging(self) -> Staging:
        return Staging(self._client.staging_root(self._context), self._paths.id)

    def submit(self, secrets: Mapping[str, str], progress: ProgressFn) -> None:
        client, request = self._client, self._context.request
        try:
            client.check_access(self._context)
            check_data(self._launch.data, self._uri_of)
            small_files = self.staging.put(self._paths, request["_uploads"], progress)
            (self.staging.job / "start.py").write(script := client.bootstrap.as_script())
            pinned = images.provide(self._paths, request.get("_image"), progress, client.registry_login)
            variables = stage_secrets(self._paths, self.staging, secrets)
            progress("creating the job")
            client.prepare(self._context, submission := Submission(variables, pinned, script, small_files))
        except (storage.StorageError, ImageError) as error:
            if error.permanent:
                raise Refused(str(error)) from None
            raise
        self._creator.create(submission)

    def status(self) -> Status | None:
        asked_at = time.monotonic()  # taken first, so that fetching events does not shorten a wait
        if (job := self._creator.find()) is None:
            return None
        self._state, explained, asked_to_stop = job.state, False, False
        with self._reading() as staging:
            asked_to_stop = (staging.out / STOP_FILE).exists()  # another machine may have asked
            if job.state.finished:
                staging.fetch_events(self._paths.out)
                explained = job.state == State.FAILED and self._agents_explained()
        status = self._describe(job, explained, asked_at)
        if status.error and job.state == State.FAILED and not (job.deleted or status.interrupted):
            status = replace(status, interrupted=self._is_interruption(status.error))
        return replace(
            status, cancelled=status.cancelled or asked_to_stop, link=job.link, details=job.details
        )

    def read(self) -> None:
        if self._has_all_output:
            return
        with self._reading() as staging:
            staging.fetch_events(self._paths.out)
            if self._state.finished:
                self._fetch_files(staging)
                self._client.download_outputs(self._context)
                self._has_all_output = True

    def cancel(self, force: bool) -> None:
        """Asks running agents to stop and save their files. Ends the nodes if forced or unable to ask."""
        try:
            commands.request_stop(self.staging.out)
        except storage.StorageError as error:  # end the nodes anyway, since they are billed
            force, self._gave_up_output = True, error.permanent
        if force or self._state != State.RUNNING:
            self._end_nodes()

    def ask_for_stacks(self, name: str) -> None:
        commands.request_stacks(self.staging.out, self._paths, name)

    def release(self) -> None:
        """Removes the secrets, in case the nodes have not, and everything of a job that never ran.

        Anything that the user is not allowed to remove is left to `delete`.
        """
        with self._unless_denied():
            self.staging.secrets.remove()
        if not (self._creator.name or self._client.keeps_unused_uploads):
            with self._unless_denied(insist=self._creator.in_doubt):  # an unconfirmed job may be running
                if not any(job.state.finished for job in self._creator.unconfirmed()):
                    self.delete()

    def delete(self) -> None:
        self._client.delete(self._context, self._creator.names())
        self.staging.remove()

    def adopt(self) -> None:
        self.staging.fetch_job(self._paths)
        self._context.notes.remember(**self._context.request["_notes"])

    def _describe(self, job: PlatformJob, explained: bool, asked_at: float) -> Status:
        """Turns the platform's report into a status. If `explained`, an agent has reported the cause."""
        platform, finished = self._client.platform, job.state.finished
        if fault := self._bootstrap_fault():
            return Status(finished, error=fault)
        if job.state == State.FAILED and not explained:
            if job.deleted:
                return Status(finished, error=f"the job was deleted on {platform}")
            self._failed_since = self._failed_since or time.monotonic()
            may_wait = asked_at - self._failed_since < _POLLS_FOR_ERROR * self._context.poll_seconds
            if error := self._client.explain_failure(self._context, job, may_wait):
                return Status(finished, error=error, interrupted=job.no_capacity)
            return Status(activity=f"asking {platform} why it failed")
        seconds_run = (job.ended_at or time.time()) - (job.started_at or math.inf)
        if job.stopping and job.time_limit and seconds_run >= job.time_limit:
            error = f"{platform} stopped the job at its timeout\nGive it longer with --timeout."
            return Status(finished, error=error)
        return Status(finished, activity=self._activity(job), cancelled=job.stopping)

    def _activity(self, job: PlatformJob) -> str:
        if not job.activity or (self._nodes_heard() and not job.needs_attention):
            return ""
        if time.monotonic() - self._reason_asked_at >= _REASON_SECONDS:
            with contextlib.suppress(DTrainError):
                self._reason = self._client.waiting_reason(job)[:200]
            self._reason_asked_at = time.monotonic()
        return f"{job.activity}: {self._reason}" if self._reason else job.activity

    def _bootstrap_fault(self) -> str | None:
        """Returns why a node started no agent, and ends the other nodes, which would wait and be billed."""
        if self._client.has_startup_log:
            return None
        notes, has_started = self._context.notes, self._state in (State.RUNNING, State.FAILED)
        if not notes.get("fault") and has_started and not self._all_nodes_heard():
            with contextlib.suppress(FileNotFoundError, storage.StorageError):
                text = (self.staging.job / FAULT_FILE).read().decode(errors="replace")
                notes.remember(fault=fault_in([text]))
        fault: str | None = notes.get("fault")
        if fault and self._state == State.RUNNING:
            self._end_nodes()
        return fault

    def _end_nodes(self) -> None:
        for name in [self._creator.name] if self._creator.name else self._creator.names():
            self._client.cancel(name)

    def _fetch_files(self, staging: Staging) -> None:
        """Fetches a finished job's files. Raises while some that the nodes have written may still arrive."""
        succeeded = self._state == State.SUCCEEDED
        asked_at = time.monotonic()  # before the download, so that a long one does not use up the wait
        # A job that travels as an image needs its checkpoint on this machine, to build it into the image.
        is_image = (self._context.request.get("_image") or {}).get("bases")
        defer = not is_image and may_defer_checkpoint(self._paths)
        missing = missing_files.fetch_files(self._paths, staging, succeeded, defer)
        if missing and not missing_files.was_reported(self._paths):
            self._incomplete_since = self._incomplete_since or time.monotonic()
            if asked_at - self._incomplete_since < _POLLS_FOR_FILES * self._context.poll_seconds:
                names = missing_files.describe(missing)
                raise DTrainError(f"the job has ended, but staging still lacks {names}")
            missing_files.report_lost(self._paths, staging, missing, succeeded)

    @functools.cached_property
    def _launch(self) -> Launch:
        return Launch.read(self._paths.launch)

    def _nodes_heard(self) -> set[str]:
        first_segments = self._paths.out.glob(f"events/{self._paths.attempt}-*/000000.jsonl")
        return {segment.parent.name.split("-")[1] for segment in first_segments}

    def _all_nodes_heard(self) -> bool:
        return len(self._nodes_heard()) == len(self._launch.nodes)

    def _agents_explained(self) -> bool:
        """Tells whether an agent has reported the cause, so that the platform need not be asked."""
        ours = (
            each for each in EventReader(self._paths.out).read() if each["attempt"] == self._paths.attempt
        )
        return any(each["kind"] == "failure" and not is_symptom(each) for each in ours)

    def _is_interruption(self, error: str) -> bool:
        """Tells whether a machine was at fault. Once all agents are up, they report the job's own faults."""
        return self._all_nodes_heard() or bool(_INTERRUPTION.search(error.partition("\n")[0]))

    @contextlib.contextmanager
    def _reading(self) -> Iterator[Staging]:
        """Yields staging. A finished job waits for a denied or missing bucket, unless it is cancelled."""
        try:
            yield self.staging
        except storage.StorageError as error:
            if not (error.permanent and self._state.finished):
                raise
            if not self._gave_up_output:
                raise DTrainError(
                    f"the job has ended, but its output can't be fetched. {error}\n"
                    f"If the bucket is lost to you, do without it: dtrain cancel {self._paths.job_id}"
                ) from None

    @staticmethod
    @contextlib.contextmanager
    def _unless_denied(insist: bool = False) -> Iterator[None]:
        """Suppresses errors that trying again can't fix. With `insist`, an `ApiError` is always raised."""
        try:
            yield
        except DTrainError as error:
            if not getattr(error, "permanent", True) or (insist and isinstance(error, ApiError)):
                raise


def stage_secrets(paths: AttemptPaths, staging: Staging, secrets: Mapping[str, str]) -> dict[str, str]:
    """Stages the secrets with a new token, and returns the variables with which a node reads them.

    A second call keeps the token and the key, since a submit whose reply was lost may have created the job.
    The secrets are encrypted, and only the platform's record of the job holds the key.
    """
    notes = AttemptNotes(paths.private / "secrets.json")
    if is_new := not notes.get("key"):
        notes.remember(key=new_key())
    if is_new or not staging.secrets.exists():
        staging.secrets.write(encrypt({**secrets, TOKEN_VARIABLE: new_key()}, notes.get("key")))
    return {SECRETS_KEY: notes.get("key")}
