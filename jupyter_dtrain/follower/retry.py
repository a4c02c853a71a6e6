"""Decides whether a failed attempt is retried, and when. `next_attempt.py` carries that out.

`AttemptState.interrupted` tells this module whether the failure's cause lay outside the job's code.
"""

from __future__ import annotations

import math
import time

from ..status.snapshot_builder import SnapshotBuilder
from ..store.attempts import AttemptFolder
from ..store.job_folder import JobFolder

# In seconds.
_SHORTEST_ATTEMPT = 1  # no attempt is started with less of the timeout left
_BACK_OFF_BELOW = 60  # a retry is delayed only if the failed attempt was shorter than this
_LONGEST_BACKOFF = 30
_WAIT_FOR_SUBMITTER = 300


class RetryPolicy:
    def __init__(self, job: JobFolder, builder: SnapshotBuilder) -> None:
        self._job, self._builder = job, builder
        self._gave_up = ""  # why no further attempt is made
        self._submitter_deadlines: dict[int, float] = {}  # by attempt, on the monotonic clock

    @property
    def is_due(self) -> bool:
        """Returns whether the failure allows a retry. Only an interruption does: an error in code recurs."""
        return self._builder.attempt_state.interrupted and not self.why_no_retry

    @property
    def why_no_retry(self) -> str:
        """Returns advice on why even an interruption would not be retried, or "" if it would be."""
        retries, resume = self._job.record.retries, f"To go on from its checkpoints: --resume {self._job.id}"
        if not retries:
            return "With --retries N, a job starts again by itself after a failure of this kind."
        if len(self._builder.earlier) >= retries:
            return (
                f"That was the last of the {retries + 1} attempts that --retries {retries} allows. {resume}"
            )
        if self._builder.attempt_state.seconds_left < _SHORTEST_ATTEMPT:
            return f"Its --timeout left no time for another attempt. {resume}"
        return self._gave_up and f"{self._gave_up} {resume}"

    def should_retry(self) -> bool:
        """Returns whether the attempt that has just ended gets a successor."""
        if not self.is_due:
            return False
        if not self._job.record.adopted:
            return not self._job.check_cancelled()
        # The submitting machine can't see a cancel made after the failure, so its retry is cancelled instead.
        cause = self._builder.attempt_state.cause()
        return cause is not None and cause["time"] < (self._job.cancel_requested_at or math.inf)

    def is_backing_off(self, ended: AttemptFolder) -> bool:
        """Returns whether it is too early for the next attempt. The pause doubles with each attempt."""
        was_short = self._builder.attempt_state.seconds_run < _BACK_OFF_BELOW
        pause = min(2**ended.number / 2, _LONGEST_BACKOFF)
        return was_short and 0 <= time.time() - ended.outcome_saved_at < pause

    def waits_for_submitter(self, ended: AttemptFolder) -> bool:
        """Returns whether the machine that submitted an adopted job still has time to retry it."""
        waited = max(0, time.time() - self._builder.attempt_state.last_change_at)
        deadline = time.monotonic() + _WAIT_FOR_SUBMITTER - waited
        return time.monotonic() < self._submitter_deadlines.setdefault(ended.number, deadline)

    def give_up(self, reason: str) -> None:
        """Rules out any further attempt. The job's failure will give the reason."""
        self._gave_up = reason
