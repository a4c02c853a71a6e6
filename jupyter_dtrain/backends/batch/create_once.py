"""Creates an attempt's job at most once and finds it again, whatever replies are lost or followers die."""

from __future__ import annotations

import time
from collections.abc import Sequence

from ...errors import DTrainError, Refused
from ...snapshot import State
from .client import ApiError, AttemptContext, BatchClient, PlatformJob, Submission

_POLLS_TO_APPEAR = 24  # two minutes by default; a new job may not be listed at once


class JobCreator:
    """Creates an attempt's job, and records its name and the time of each `create` that may have worked."""

    def __init__(self, client: BatchClient, attempt: AttemptContext) -> None:
        self._client, self._attempt, self._notes = client, attempt, attempt.notes

    @property
    def name(self) -> str | None:
        name: str | None = self._notes.get(self._client.name_note)
        return name

    @property
    def in_doubt(self) -> bool:
        """Tells whether the platform may have a job of this attempt whose name is not known."""
        if not self.name:
            return bool(self._creates)
        return len(self._creates) > 1 and not self._client.ignores_repeats

    def create(self, submission: Submission) -> None:
        earlier = self._creates
        self._notes.remember(creates=[*earlier, time.time()])
        try:
            name = self._client.create(self._attempt, submission)
        except Exception as error:
            declined = isinstance(error, Refused) or (isinstance(error, ApiError) and error.declined)
            # Restart the wait for the job to appear, since the failed call may have taken all that time.
            self._notes.remember(creates=earlier if declined else [*earlier, time.time()])
            raise
        self._notes.remember(creates=[*earlier, time.time()], **{self._client.name_note: name})

    def find(self) -> PlatformJob | None:
        """Returns the job, or None if it is safe to create it. Raises while the job may yet appear."""
        is_new = time.time() - max(self._creates, default=0) < _POLLS_TO_APPEAR * self._attempt.poll_seconds
        self._keep_one(self.unconfirmed())
        if not (name := self.name):
            if is_new and not self._client.ignores_repeats:
                raise DTrainError(
                    f"{self._client.platform}'s reply was lost. Looking for the job before it is sent again"
                )
            return None
        try:
            return self._client.get(self._attempt, name)
        except ApiError as error:
            # A proxy or a lost policy gives a 404 too, and must not fail a running job. So `find` must agree.
            if error.status != 404 or is_new:
                raise
            if any(job.name == name and not job.deleted for job in self._client.find(self._attempt)):
                raise
            return PlatformJob(name, State.FAILED, deleted=True)

    def unconfirmed(self) -> Sequence[PlatformJob]:
        """Asks the platform for the attempt's jobs, if a lost reply may have left any."""
        return self._client.find(self._attempt) if self.in_doubt else ()

    def names(self) -> list[str]:
        """Returns the names of all the attempt's jobs, with any duplicate that a lost reply has left."""
        return sorted({*filter(None, [self.name]), *(job.name for job in self.unconfirmed())})

    @property
    def _creates(self) -> list[float]:
        # Notes from earlier releases only flag a create: Azure's as "sent", and OCI's as "in_doubt".
        flagged = self._notes.get("sent") or self._notes.get("in_doubt")
        return list(self._notes.get("creates", [self._notes.get("made_at", 0)] if flagged else []))

    def _keep_one(self, found: Sequence[PlatformJob]) -> None:
        """Cancels all jobs but one, since a create that seemed lost may turn up after all."""
        if found and not self.name:
            first = min(found, key=lambda job: job.created_at or 0)
            self._notes.remember(**{self._client.name_note: first.name})
        for job in found:
            if job.name != self.name and not job.state.finished:
                self._client.cancel(job.name)
