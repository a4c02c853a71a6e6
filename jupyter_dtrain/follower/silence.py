"""Notices that no agent writes events any more. While one does, it reports the loss of the others itself."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import Any

from ..backends import Backend
from ..status.attempt_state import AttemptState

# A remote node's events pass through a store that may stall, and its platform may be restarting it.
_REMOTE_LIMITS = 10
_POLLS_TO_ARRIVE = 3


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
