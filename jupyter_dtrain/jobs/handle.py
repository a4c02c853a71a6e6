"""All that can be done with a recorded job, from any process. `Job` and the verbs are thin layers over it."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import DTrainError, JobFailed, WaitTimeout
from ..locks import Lock
from ..runtime import artifacts
from ..runtime.launch import JOB_VARIABLE
from ..runtime.vigil import pause_after
from ..snapshot import Snapshot, State
from . import attempts, errands
from .folder import JobFolder, Unreadable
from .logs import LogReader
from .revival import Reviver
from .store import Store

if TYPE_CHECKING:
    from ..runtime.results import Results


class Handle:
    def __init__(self, store: Store, folder: JobFolder, owner: Lock | None = None) -> None:
        self.store, self.folder, self.id = store, folder, folder.id
        self._owner = owner
        self._reviver = Reviver(folder)

    def snapshot(self, *, figures: bool = True) -> Snapshot:
        self._reviver.ensure_follower()
        snapshot = self.folder.snapshot(figures=figures)
        if snapshot.state.finished:
            return snapshot
        activity = snapshot.activity
        if self._reviver.trouble and not activity.startswith("needs "):
            activity = f"lost contact: its follower fails: {self._reviver.trouble}"
        return dataclasses.replace(snapshot, as_of=time.time(), activity=activity)

    @property
    def finished(self) -> bool:
        self._reviver.ensure_follower()
        return self.folder.finished

    def await_end(self, timeout: float | None = None, tick: Callable[[], object] | None = None) -> None:
        """Return once the job has ended, in whatever way. `tick` is called a few times a second till then."""
        start, ticked = time.monotonic(), -math.inf
        while not self.finished:
            waited = time.monotonic() - start
            if timeout is not None and waited >= timeout:
                raise WaitTimeout(
                    f"Job {self.id} is still {self.snapshot().state} after {timeout:g} s. It goes on."
                )
            if waited - ticked >= min(0.5, max(0.25, waited / 10)):
                ticked = waited
                self._check_followed()
                if tick:
                    tick()
            time.sleep(pause_after(waited, 0.003, 0.25))  # ranks on this machine pay for each look

    def raise_unless_succeeded(self) -> None:
        snapshot = self.snapshot(figures=False)
        if snapshot.state == State.CANCELLED:
            raise JobFailed(f"Job {self.id} was cancelled.")
        if snapshot.state != State.SUCCEEDED:
            raise JobFailed(f"Job {self.id}: {snapshot.failure}")

    @property
    def owned(self) -> bool:
        """Whether the job ends with this process's wait."""
        return self._owner is not None and self._owner.descriptor >= 0

    def disown(self) -> None:
        """End a headless wait. If the job is still alive, its follower cancels it."""
        if self._owner:
            self._owner.close()

    def output(self) -> Path:
        """The folder that its events are arriving in."""
        self._reviver.ensure_follower()
        return self.folder.site.out

    def log_reader(self, rank: int | None = None, *, tracebacks: bool = True) -> LogReader:
        ranks = self.folder.launch.world_size
        if rank is not None and rank not in range(ranks):
            raise DTrainError(f"Job {self.id} has no rank {rank!r}. Its ranks are 0 to {ranks - 1}.")
        return LogReader(self.output(), rank, tracebacks=tracebacks)

    def results(self, namespace: dict[str, Any]) -> Results:
        """Of a job that has ended."""
        from ..runtime.results import load_results

        self.raise_unless_succeeded()
        try:
            return load_results(self.folder.results, self.folder.site.bundle, namespace)
        except (OSError, ValueError, KeyError) as error:
            raise Unreadable(
                f"The results of job {self.id}, in {self.folder.results}, are damaged: {error}"
            ) from None

    def download(self, to: Path) -> dict[str, Path]:
        if not self.snapshot(figures=False).state.finished:
            raise DTrainError(
                f"Job {self.id} has no artifacts until it ends. Wait for it: dtrain wait {self.id}"
            )
        return artifacts.download(self.folder.artifacts, to.expanduser(), self.id)

    def request_cancel(self) -> bool:
        """False if the job has ended already."""
        if self.snapshot(figures=False).state.finished:
            return False
        try:
            self.folder.request_cancel()
        except OSError as error:
            raise DTrainError(
                f"Job {self.id} can't be asked to stop: {error}. Mend that and try again."
            ) from None
        return True

    def cancel(self) -> None:
        self.request_cancel()
        self.await_end()

    def register(self, choices: Mapping[str, str]) -> str:
        if not self.finished:
            raise DTrainError(f"Job {self.id} has not ended. Wait for it first: dtrain wait {self.id}")
        self.raise_unless_succeeded()
        return str(errands.for_attempt(attempts.begun(self.folder)[-1], "register", choices))

    def delete(self, *, models: bool = False) -> list[str]:
        """Returns the registered models that went with it."""
        removed: list[str] = []
        try:
            if not self.snapshot(figures=False).state.finished:
                raise DTrainError(f"Job {self.id} has not ended. Cancel it first: dtrain cancel {self.id}")
            begun = attempts.begun(self.folder)
            removed = errands.for_attempt(begun[-1], "unregister") if models else []
            for attempt in begun:
                errands.for_attempt(attempt, "delete")
        except Unreadable:
            self._end_unseen()
        self.store.remove(self.folder)
        return removed

    def _end_unseen(self) -> None:
        """A damaged job may still be running, and once it is deleted nobody could cancel it."""
        from ..runtime.reaper import sweep

        if not self.folder.finished:
            with contextlib.suppress(DTrainError, OSError):  # as far as its record and its backend allow
                errands.for_attempt(attempts.begun(self.folder)[-1], "cancel")
        sweep(f"{JOB_VARIABLE}={self.id}")

    def _check_followed(self) -> None:
        activity = self.snapshot(figures=False).activity
        if not self._reviver.trouble:
            return
        if activity.startswith("needs "):
            raise DTrainError(
                f"Job {self.id} {activity} to go on. Set that in the environment here, "
                f"and wait again: dtrain wait {self.id}"
            )
        raise DTrainError(
            f"Job {self.id} can't be followed: {self._reviver.trouble}. It may still be running."
        )
