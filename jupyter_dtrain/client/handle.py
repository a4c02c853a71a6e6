"""Defines what the handles of a job and of a sweep share: ownership, cancelling and interrupted waits."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

from .. import context
from ..errors import Interrupted
from ..locks import Lock
from ..store.job_folder import JobFolder


class Handle(ABC):
    def __init__(self, noun: str, id: str, jobs: list[JobFolder], owner: Lock | None) -> None:
        self.id, self.title, self._jobs, self._owner = id, f"{noun} {id}", jobs, owner

    @abstractmethod
    def await_end(self, timeout: float | None = None, tick: Callable[[], object] | None = None) -> None:
        """Waits until all the handle's jobs have ended, and calls `tick` a few times a second."""

    @abstractmethod
    def request_cancel(self) -> bool:
        """Asks all the handle's jobs to stop. Returns False if they have already ended."""

    def cancel(self) -> None:
        self.request_cancel()
        self.await_end()

    @property
    def owned(self) -> bool:
        """Returns whether the job or sweep is cancelled when this process stops waiting for it."""
        return self._owner is not None and self._owner.descriptor >= 0

    def disown(self) -> None:
        """Ends a headless wait. Followers then cancel the jobs that are still running."""
        if self._owner:
            self._owner.close()

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """Turns an interrupt in the block into a message that says whether the jobs keep running."""
        try:
            with context.interrupts_raised_at_once():
                yield
        except KeyboardInterrupt:
            jobs = [job for job in self._jobs if job.exists]
            not_cancelled = [job for job in jobs if not job.cancel_requested_at]
            if self.owned or (not_cancelled != jobs and all(job.finished for job in not_cancelled)):
                raise Interrupted(f"{self.title} was cancelled.") from None
            command = "%dtrain" if context.shell() else "dtrain"
            raise Interrupted(f"{self.title} goes on. To stop it: {command} cancel {self.id}") from None
