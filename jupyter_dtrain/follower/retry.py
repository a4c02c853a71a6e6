"""How the follower moves on from an attempt that has ended to the next. It may be killed at any point.

The outcome is saved first, so that the backend is never read again. All that follows can be repeated, up to
the one rename that makes the next attempt the present one. Nothing is sent before that.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import shutil
import time

from ..backends import Status
from ..backends.base import SupportsDiscovery
from ..runtime.output import artifacts
from ..runtime.protocol.events import divider_path, write_divider
from ..runtime.protocol.launch import CHECKPOINTS, STACK_REQUESTS, STOP_FILE
from ..snapshot import Attempt
from ..status.snapshot_builder import SnapshotBuilder
from ..store.attempts import AWAITING_OWNER, AttemptFolder, describe_checkpoint, link_bundle
from .attempt_runner import AttemptRunner

_SHORT_LIFE = 60  # seconds; after such an attempt the next one waits
_LONGEST_BACKOFF = 30
_PATIENCE_WITH_OWNER = 300  # seconds for the machine that submitted a job to send its next attempt


def move_on(liaison: AttemptRunner, progress: SnapshotBuilder, outcome: Status) -> bool:
    """False if the job ends here. Else it is called on each turn, until the next attempt is there."""
    attempt, job = liaison.attempt, liaison.attempt.job
    if job.record.adopted:
        cause, cancelled_at = progress.course.cause(), job.cancel_requested_at or math.inf
        # A cancel from here that came too late for this attempt is passed on to the next.
        is_due = progress.retry_is_due and cause is not None and cause["time"] < cancelled_at
        goes_on = is_due and _await_next(liaison, progress, outcome)
        if outcome.cancelled and not goes_on and not attempt.stopped.exists():  # put off until now
            job.try_request_cancel()
        return goes_on
    if not progress.retry_is_due or job.check_cancelled():
        return False
    try:
        attempt.save_outcome(outcome)
        backoff = min(2**attempt.number / 2, _LONGEST_BACKOFF) * (progress.course.seconds_run < _SHORT_LIFE)
        if not 0 <= time.time() - attempt.outcome_saved_at < backoff:
            _prepare_next(attempt, progress)
    except OSError as error:
        progress.give_up(f"The next attempt could not be prepared: {error}.")
        return False
    return True


def mark_start(attempt: AttemptFolder) -> None:
    """Puts a line between a later attempt's log and those before it."""
    out = attempt.paths.out
    if not divider_path(out, attempt.number).exists():
        last, count = attempt.earlier[-1], f"{attempt.number + 1} of {attempt.job.record.retries + 1}"
        resumed = f" · resumes from {last.resumed_from}" if last.resumed_from else ""
        with contextlib.suppress(OSError):
            write_divider(out, attempt.number, f"── attempt {count}: {last.cause}{resumed} ──\n")


def _prepare_next(attempt: AttemptFolder, progress: SnapshotBuilder) -> None:
    from ..runtime.checkpoints.restoring import restore

    job, following = attempt.job, attempt.next
    with following.draft() as draft:
        link_bundle(job.paths.bundle, draft.paths.bundle)
        restore(job.paths.out, draft.paths.bundle / CHECKPOINTS, attempt.paths.bundle / CHECKPOINTS, job.id)
        timeout = job.launch.timeout and progress.seconds_left
        launch = dataclasses.replace(job.launch, attempt=following.number, timeout=timeout)
        draft.create(following.planned_request(), launch, (*attempt.earlier, _ending(progress, draft)))
        _clear_the_way(attempt)
    if attempt.number:
        shutil.rmtree(attempt.paths.bundle, ignore_errors=True)


def _await_next(liaison: AttemptRunner, progress: SnapshotBuilder, outcome: Status) -> bool:
    """Only the machine that submitted a job launches its attempts. Any other looks for them."""
    attempt, following = liaison.attempt, liaison.attempt.next
    backend = liaison.backend
    assert isinstance(backend, SupportsDiscovery)  # that is how the job was adopted
    try:
        attempt.save_outcome(outcome)
        for found in backend.discover(following.paths.id):
            if found["record"]["id"] == following.paths.id:
                with following.draft() as draft:
                    backend.adopt(draft.paths, request := found["record"]["request"])
                    draft.create(request, draft.launch, (*attempt.earlier, _ending(progress, draft)))
                    draft.sent.touch()
                    _clear_the_way(attempt)
                return True
    except Exception as error:
        liaison.lose_contact(error)
        return True
    liaison.activity = f"{AWAITING_OWNER} to start attempt {following.number + 1}"
    if liaison.owner_due_at is None:
        waited = max(0, time.time() - progress.course.last_news_at)
        liaison.owner_due_at = time.monotonic() + _PATIENCE_WITH_OWNER - waited
    if time.monotonic() < liaison.owner_due_at:
        return True
    if not outcome.cancelled:
        progress.give_up("Only the machine that submitted the job starts another attempt, and it has not.")
    return False


def _ending(progress: SnapshotBuilder, following: AttemptFolder) -> Attempt:
    """By the nodes' clocks, and so the same whenever and wherever it is noticed."""
    from ..runtime.checkpoints.records import read_index

    cause, ended_at = progress.course.cause(), progress.course.last_event_at or time.time()
    assert cause
    if not (index := read_index(following.paths.bundle / CHECKPOINTS)):
        return Attempt(ended_at, cause["summary"])
    age = max(0, ended_at - index.time)
    when = f"{age:.0f} s" if age < 120 else f"{age / 60:.0f} min"
    return Attempt(ended_at, cause["summary"], f"{describe_checkpoint(index.changed)}, saved {when} before")


def _clear_the_way(attempt: AttemptFolder) -> None:
    """Of all that an attempt has left in the shared `out`, only its events and checkpoints stay there."""
    from ..runtime.checkpoints.restoring import hand_back_uncommitted

    job, out = attempt.job, attempt.paths.out
    (out / STOP_FILE).unlink(missing_ok=True)
    by_node = attempt.path / "left"  # away from the checkpoints, which a merge would lay out too
    if (out / "artifacts").exists():
        (out / "artifacts").rename(by_node)
    hand_back_uncommitted(out, by_node)
    for stale in (out / STACK_REQUESTS, job.results):
        shutil.rmtree(stale, ignore_errors=True)
    artifacts.merge(by_node, job.artifacts / f"attempt-{attempt.number + 1}")
