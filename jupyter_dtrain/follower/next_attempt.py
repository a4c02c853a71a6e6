"""Sets up a job's next attempt, once `retry.py` has decided on one. The follower may be killed at any point.

The ended attempt's outcome is saved first, so that its backend is never asked again. Each later step can be
repeated, up to the rename that makes the next attempt the current one. Nothing is launched before that.
"""

from __future__ import annotations

import contextlib
import dataclasses
import shutil
import time

from ..backends import Status
from ..backends.base import SupportsDiscovery
from ..runtime.output import artifacts
from ..runtime.protocol.events import divider_path, write_divider
from ..runtime.protocol.launch import CHECKPOINTS, STACK_REQUESTS, STOP_FILE
from ..snapshot import Attempt, Blocker
from ..status.attempt_state import AttemptState
from ..store.attempts import AttemptFolder, describe_checkpoint, link_bundle
from .attempt_runner import AttemptRunner
from .retry import RetryPolicy


def advance(runner: AttemptRunner, policy: RetryPolicy, outcome: Status) -> bool:
    """Prepares the next attempt, or returns False if none follows. Call this until that attempt exists."""
    attempt, job = runner.attempt, runner.attempt.job
    if job.record.adopted:
        goes_on = policy.should_retry() and _adopt(runner, policy, outcome)
        if outcome.cancelled and not goes_on and not attempt.stopped.exists():
            job.try_request_cancel()  # no retry has come, so the backend's "cancelled" was a real cancel
        return goes_on
    if not policy.should_retry():
        return False
    try:
        attempt.save_outcome(outcome)
        if not policy.is_backing_off(attempt):
            _prepare(attempt, runner.state)
    except OSError as error:
        policy.give_up(f"The next attempt could not be prepared: {error}.")
        return False
    return True


def mark_start_in_log(attempt: AttemptFolder) -> None:
    """Adds a line to the log that separates this attempt from the one before it."""
    out = attempt.paths.out
    if not divider_path(out, attempt.number).exists():
        last, count = attempt.earlier[-1], f"{attempt.number + 1} of {attempt.job.record.retries + 1}"
        resumed = f" · resumes from {last.resumed_from}" if last.resumed_from else ""
        with contextlib.suppress(OSError):
            write_divider(out, attempt.number, f"── attempt {count}: {last.cause}{resumed} ──\n")


def _prepare(attempt: AttemptFolder, state: AttemptState) -> None:
    from ..runtime.checkpoints.restoring import restore

    job, following = attempt.job, attempt.next
    with following.draft() as draft:
        link_bundle(job.paths.bundle, draft.paths.bundle)
        restore(job.paths.out, draft.paths.bundle / CHECKPOINTS, attempt.paths.bundle / CHECKPOINTS, job.id)
        timeout = job.launch.timeout and state.seconds_left
        launch = dataclasses.replace(job.launch, attempt=following.number, timeout=timeout)
        draft.create(following.planned_request(), launch, (*attempt.earlier, _summary(state, draft)))
        _clear_output(attempt)
    if attempt.number:
        shutil.rmtree(attempt.paths.bundle, ignore_errors=True)


def _adopt(runner: AttemptRunner, policy: RetryPolicy, outcome: Status) -> bool:
    """Looks for the next attempt of an adopted job, which only the submitting machine launches."""
    attempt, following = runner.attempt, runner.attempt.next
    backend = runner.backend
    assert isinstance(backend, SupportsDiscovery)  # that is how the job was adopted
    try:
        attempt.save_outcome(outcome)
        for found in backend.discover(following.paths.id):
            if found["record"]["id"] == following.paths.id:
                with following.draft() as draft:
                    backend.adopt(draft.paths, request := found["record"]["request"])
                    draft.create(request, draft.launch, (*attempt.earlier, _summary(runner.state, draft)))
                    draft.sent.touch()
                    _clear_output(attempt)
                return True
    except Exception as error:
        runner.lose_contact(error)
        return True
    activity = f"waiting for the machine that submitted it to start attempt {following.number + 1}"
    runner.activity, runner.blocker = activity, Blocker.AWAITING_SUBMITTER
    if policy.waits_for_submitter(attempt):
        return True
    if not outcome.cancelled:
        policy.give_up("Only the machine that submitted the job starts another attempt, and it has not.")
    return False


def _summary(state: AttemptState, following: AttemptFolder) -> Attempt:
    """Describes how the last attempt ended, by the nodes' clocks, so that all followers agree."""
    from ..runtime.checkpoints.records import read_index

    cause, ended_at = state.cause(), state.last_event_at or time.time()
    assert cause
    if not (index := read_index(following.paths.bundle / CHECKPOINTS)):
        return Attempt(ended_at, cause["summary"])
    age = max(0, ended_at - index.time)
    when = f"{age:.0f} s" if age < 120 else f"{age / 60:.0f} min"
    return Attempt(ended_at, cause["summary"], f"{describe_checkpoint(index.changed)}, saved {when} before")


def _clear_output(attempt: AttemptFolder) -> None:
    """Clears the shared `out` of all that an attempt left there, except its events and checkpoints."""
    from ..runtime.checkpoints.restoring import hand_back_uncommitted

    job, out = attempt.job, attempt.paths.out
    (out / STOP_FILE).unlink(missing_ok=True)
    by_node = attempt.path / "left"  # moved out of `out`, or the merge would copy the checkpoints too
    if (out / "artifacts").exists():
        (out / "artifacts").rename(by_node)
    hand_back_uncommitted(out, by_node)
    for stale in (out / STACK_REQUESTS, job.results):
        shutil.rmtree(stale, ignore_errors=True)
    artifacts.merge(by_node, job.artifacts / f"attempt-{attempt.number + 1}")
