"""Waits for a cluster to start, and says why it has not."""

from __future__ import annotations

import time
from collections.abc import Callable

from ...errors import Refused
from ..base import ClusterState, ProgressFn
from ..ray.dashboard import Dashboard
from . import diagnosis
from .api import Api, Object, Unreachable
from .dashboard_access import OutOfReach, reach
from .diagnosis import NotReadyReason
from .options import CodeFlareOptions

Look = Callable[[], Object | NotReadyReason]  # the cluster, or why there is none yet

_DASHBOARD_SECONDS = 120  # a new route answers 503 for a while


def await_ready(api: Api, options: CodeFlareOptions, look: Look, progress: ProgressFn) -> Object:
    since, seen = time.monotonic(), NotReadyReason("nothing was heard of it")
    while True:
        try:
            found = look()
            if not isinstance(found, NotReadyReason) and diagnosis.state_of(found) == ClusterState.READY:
                return found
            seen = found if isinstance(found, NotReadyReason) else diagnosis.hindrance(api, found)
            progress(seen.text)
        except Unreachable as error:
            progress(f"lost contact: {str(error).splitlines()[0]}")
        if seen.hopeless:
            raise Refused(f"The cluster can't start: {seen.text}")
        if seen.queued:
            since = time.monotonic()
        elif time.monotonic() - since > options.start_timeout:
            raise Refused(
                f"The cluster did not start within {options.start_timeout:g} s: {seen.text}\n"
                "Mend that, or wait longer with --start-timeout."
            )
        time.sleep(options.poll)


def await_dashboard(
    api: Api, options: CodeFlareOptions, cluster: Object, progress: ProgressFn, *, is_retry: bool = False
) -> Dashboard:
    """A retry waits longer, since the head's pod may be what was lost."""
    seconds = options.start_timeout if is_retry else min(options.start_timeout, _DASHBOARD_SECONDS)
    limit = time.monotonic() + seconds
    while True:
        try:
            return reach(api, options, cluster)
        except OutOfReach as error:
            if error.permanent or time.monotonic() > limit:
                raise
        progress("waiting for its dashboard")
        time.sleep(options.poll)
