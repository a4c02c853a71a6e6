"""When the follower asks a job to stop, and when it stops asking."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable
from typing import Any

from ..backends import Backend
from ..runtime.protocol.events import past_timeout
from ..runtime.protocol.rank_channel import SECONDS_TO_SAVE
from ..status.attempt_state import AttemptState
from ..status.snapshot_builder import SnapshotBuilder
from ..store.attempts import AttemptFolder

_TIMEOUT_MARGIN = 60  # the agents keep the deadline; this is for agents that hang


# A remote node's events pass through a store that may stall, and its platform may be restarting it.
_REMOTE_LIMITS = 10
_POLLS_TO_ARRIVE = 3


class Stopper:
    def __init__(self, attempt: AttemptFolder, backend: Backend[Any], progress: SnapshotBuilder) -> None:
        self._attempt, self._backend, self._progress = attempt, backend, progress
        self._asked = False
        self._stopping_since = math.inf
        self._silence = SilenceWatch(progress.course, backend)
        self._all_lost = self.forced = False
        with contextlib.suppress(OSError):  # an earlier follower's findings
            for summary in attempt.stopped.read_text(encoding="utf-8").splitlines():
                progress.course.fail(summary, killed=True)

    def note_silence(self) -> None:
        """Gives the nodes up if none is heard any more. Call it once all their events are folded in."""
        if self._decides and self._silence.has_expired():
            summaries = self._progress.course.lose_silent_nodes(self._silence.limit)
            self._all_lost = True
            with contextlib.suppress(OSError), self._attempt.stopped.open("a", encoding="utf-8") as file:
                file.writelines(f"{summary}\n" for summary in summaries)

    @property
    def _decides(self) -> bool:
        """Whether it may stop a failed attempt. The machine that submitted it would see a cancel."""
        record = self._attempt.job.record
        return not record.adopted or self._attempt.number >= record.retries

    def stop_if_due(self, *, informed: bool) -> None:
        """`informed` once the events so far are folded in. Till then, busy nodes look like absent ones."""
        attempt, backend, course = self._attempt, self._backend, self._progress.course
        cancelled = attempt.job.check_cancelled()
        failed = (self._overdue() or (course.doomed and not course.undecided)) and self._decides
        if not (cancelled or failed):
            self._stopping_since = math.inf  # the platform may have restarted a lone node
            return
        self._stopping_since = min(self._stopping_since, time.monotonic())
        patience = 3 * attempt.launch.limits.stop_grace + backend.seconds_to_save
        patience += SECONDS_TO_SAVE * course.had_to_wait_for_results
        # A remote job is billed until the platform ends it, also once its agents have nothing left to do.
        idle = cancelled and backend.remote and informed and not course.at_work
        try:
            if not self._asked and (cancelled or not backend.stops_by_itself):
                self._cancel(force=False)
                self._asked = True
        finally:
            if idle or self._all_lost or time.monotonic() - self._stopping_since > patience:
                self.force()

    def force(self) -> None:
        self._cancel(force=True)
        self.forced = True

    def _cancel(self, *, force: bool) -> None:
        with contextlib.suppress(OSError):
            self._attempt.stopped.touch()
        self._backend.cancel(self._attempt.paths, self._attempt.request, force=force)

    def _overdue(self) -> bool:
        course, timeout = self._progress.course, self._attempt.launch.timeout or math.inf
        margin = _TIMEOUT_MARGIN + self._backend.seconds_to_save
        margin += SECONDS_TO_SAVE * course.had_to_wait_for_results
        if overdue := (course.seconds_since_start or 0) > timeout + margin:
            course.fail(past_timeout(timeout))
        return overdue


class SilenceWatch:
    def __init__(
        self, course: AttemptState, backend: Backend[Any], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._course, self._backend, self._clock = course, backend, clock
        self._checked_at, self._watched = clock(), 0.0  # the latter counts only seconds spent in contact
        self._heard: dict[int, tuple[int, float]] = {}  # by node: its count of events, and since when

    @property
    def limit(self) -> float:
        """Returns the seconds of silence after which the nodes that are still at work count as lost."""
        heartbeat = self._course.launch.limits.heartbeat
        if not self._backend.remote:
            return heartbeat
        limits = 1 if self._course.peers_lost_the_rest else _REMOTE_LIMITS
        return limits * heartbeat + _POLLS_TO_ARRIVE * self._backend.poll_seconds

    def has_expired(self) -> bool:
        """Counts the time since the last call. Call it only when all events have been fetched and folded."""
        course, before, self._checked_at = self._course, self._checked_at, self._clock()
        # A longer gap is the follower's own: it was out of contact, or suspended along with the agents.
        longest_gap = max(2 * self._backend.poll_seconds, self.limit / 4)
        self._watched += min(self._checked_at - before, longest_gap)
        for node, count in course.events_by_node.items():
            if node not in self._heard or self._heard[node][0] != count:
                self._heard[node] = count, self._watched
        last_heard = max(
            (self._heard[node][1] for node in course.working if node in self._heard), default=math.inf
        )
        return course.expects_heartbeats and self._watched - last_heard > self.limit
