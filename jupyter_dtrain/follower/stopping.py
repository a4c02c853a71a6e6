"""Decides when to ask an attempt to stop, and when to force it: on a cancel, failure, timeout or silence."""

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
from ..store.attempts import AttemptFolder

_TIMEOUT_MARGIN = 60  # seconds past the timeout; the agents enforce it themselves, unless they hang
# A remote node's events pass through a store that may stall, and its platform may be restarting it.
_REMOTE_FACTOR = 10
_POLLS_TO_ARRIVE = 3


class Stopper:
    def __init__(self, attempt: AttemptFolder, backend: Backend[Any], state: AttemptState) -> None:
        self._attempt, self._backend, self._state = attempt, backend, state
        self._asked = False
        self._stopping_since = math.inf
        self._silence = SilenceWatch(state, backend)
        self._all_lost = self.forced = False
        with contextlib.suppress(OSError):  # restores the silent nodes that an earlier follower found
            for summary in attempt.stopped.read_text(encoding="utf-8").splitlines():
                state.fail(summary, killed=True)

    def check_silence(self) -> None:
        """Counts the nodes as lost if none writes events any more. Call it once all events are added."""
        if not self._attempt.may_be_retried_elsewhere and self._silence.has_expired():
            summaries = self._state.lose_silent_nodes(self._silence.limit)
            self._all_lost = True
            with contextlib.suppress(OSError), self._attempt.stopped.open("a", encoding="utf-8") as file:
                file.writelines(f"{summary}\n" for summary in summaries)

    def stop_if_due(self, *, caught_up: bool, sending: bool = False) -> None:
        """Stops the attempt if due. Until the follower has `caught_up`, busy nodes look like absent ones."""
        attempt, backend, state = self._attempt, self._backend, self._state
        cancelled = attempt.job.check_cancelled()
        failed = self._check_overdue() or (state.has_failed_node and not state.is_probing)
        # If we stopped another machine's failed attempt, that machine would see a cancel, and not retry.
        if not cancelled and (not failed or attempt.may_be_retried_elsewhere):
            self._stopping_since = math.inf  # the platform may have restarted a lone node
            return
        self._stopping_since = min(math.inf if sending else self._stopping_since, time.monotonic())
        grace = 3 * attempt.launch.limits.stop_grace + backend.seconds_to_save
        grace += SECONDS_TO_SAVE * state.waited_for_results
        # A remote job is billed until the platform ends it, also once its agents have nothing left to do.
        idle = cancelled and backend.remote and caught_up and not state.has_working_node
        try:
            if not self._asked and (cancelled or not backend.stops_by_itself):
                self._cancel(force=False)
                self._asked = True
        finally:
            if idle or self._all_lost or time.monotonic() - self._stopping_since > grace:
                self.force()

    def force(self) -> None:
        self._cancel(force=True)
        self.forced = True

    def _cancel(self, *, force: bool) -> None:
        with contextlib.suppress(OSError):
            self._attempt.stopped.touch()
        self._backend.cancel(self._attempt.paths, self._attempt.request, force=force)

    def _check_overdue(self) -> bool:
        """Records a failure and returns True if the agents have run well past the job's timeout."""
        state, timeout = self._state, self._attempt.launch.timeout or math.inf
        margin = _TIMEOUT_MARGIN + self._backend.seconds_to_save
        margin += SECONDS_TO_SAVE * state.waited_for_results
        if overdue := (state.seconds_since_start or 0) > timeout + margin:
            state.fail(past_timeout(timeout))
        return overdue


class SilenceWatch:
    """Detects that no agent writes events any more. A live agent reports its lost peers itself."""

    def __init__(
        self, state: AttemptState, backend: Backend[Any], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._state, self._backend, self._clock = state, backend, clock
        self._checked_at, self._watched = clock(), 0.0  # `_watched` counts only seconds spent in contact
        self._heard: dict[int, tuple[int, float]] = {}  # by node: its event count, and when that last changed

    @property
    def limit(self) -> float:
        """Returns the seconds of silence after which the working nodes count as lost."""
        heartbeat = self._state.launch.limits.heartbeat
        if not self._backend.remote:
            return heartbeat
        factor = 1 if self._state.peers_lost_the_rest else _REMOTE_FACTOR
        return factor * heartbeat + _POLLS_TO_ARRIVE * self._backend.poll_seconds

    def has_expired(self) -> bool:
        """Returns whether the silence has passed the limit. Call it only once all events are added."""
        state, before, self._checked_at = self._state, self._checked_at, self._clock()
        # A longer gap between checks means that the follower was cut off, or suspended along with the agents.
        longest_gap = max(2 * self._backend.poll_seconds, self.limit / 4)
        self._watched += min(self._checked_at - before, longest_gap)
        for node, count in state.events_by_node.items():
            if node not in self._heard or self._heard[node][0] != count:
                self._heard[node] = count, self._watched
        last_heard = max(
            (self._heard[node][1] for node in state.working_nodes if node in self._heard), default=math.inf
        )
        return state.expects_heartbeats and self._watched - last_heard > self.limit
