"""Turns an interrupt during a wait into a message that says whether the job is still running."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from .. import context
from ..errors import Interrupted
from .job_handle import JobHandle
from .sweep_handle import SweepHandle, title


@contextlib.contextmanager
def interruptible(handle: JobHandle | SweepHandle) -> Iterator[None]:
    try:
        with context.interrupts_raised_at_once():
            yield
    except KeyboardInterrupt:
        jobs = handle.trials if isinstance(handle, SweepHandle) else [handle]
        not_cancelled = [job for job in jobs if not job.folder.cancel_requested_at]
        if handle.owned or (not_cancelled != jobs and all(job.folder.finished for job in not_cancelled)):
            raise Interrupted(f"{title(handle)} was cancelled.") from None
        command = "%dtrain" if context.shell() else "dtrain"
        raise Interrupted(f"{title(handle)} goes on. To stop it: {command} cancel {handle.id}") from None
