"""Implements every operation on a recorded job, from any process. `Job` and the verbs are built on it."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import pickle
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import DTrainError, JobFailed, Refused, WaitTimeout
from ..follower.supervisor import FollowerSupervisor
from ..locks import Lock
from ..runtime.changes.summary import FORMAT_1, SUMMARY, Summary
from ..runtime.output import artifacts
from ..runtime.protocol.launch import ABANDONED, JOB_VARIABLE, UNFETCHED
from ..runtime.protocol.manifest import MANIFEST, read_manifest
from ..runtime.system.polling import poll_interval
from ..snapshot import Blocker, Snapshot, State
from ..spec.values import suggest_name
from ..status.log_reader import LogReader
from ..store import attempts
from ..store.claims import read_claim
from ..store.job_folder import JobFolder, Unreadable
from ..store.store import JobStore
from ..wording import listed
from . import backend_calls
from .handle import Handle

if TYPE_CHECKING:
    from ..runtime.results import Results


class JobHandle(Handle):
    def __init__(self, store: JobStore, folder: JobFolder, owner: Lock | None = None) -> None:
        super().__init__("Job", folder.id, [folder], owner)
        self.store, self.folder = store, folder
        self._supervisor = FollowerSupervisor(folder)

    def snapshot(self, *, figures: bool = True) -> Snapshot:
        self._supervisor.ensure_follower()
        snapshot = self.folder.snapshot(figures=figures)
        if claim := read_claim(self.folder):
            snapshot = dataclasses.replace(snapshot, claim=claim, notes=(*snapshot.notes, *claim.notes))
        if snapshot.state.finished:
            return snapshot
        if (failure := self._supervisor.failure) and snapshot.blocker != Blocker.MISSING_SECRET:
            activity = f"lost contact: its follower fails: {failure}"
            snapshot = dataclasses.replace(snapshot, activity=activity, blocker=Blocker.LOST_CONTACT)
        return dataclasses.replace(snapshot, as_of=time.time())

    @property
    def finished(self) -> bool:
        self._supervisor.ensure_follower()
        return self.folder.finished

    def await_end(self, timeout: float | None = None, tick: Callable[[], object] | None = None) -> None:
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
            time.sleep(poll_interval(waited, 0.003, 0.25))  # each poll takes CPU time from local ranks

    def raise_unless_succeeded(self) -> None:
        snapshot = self.snapshot(figures=False)
        if snapshot.state == State.CANCELLED:
            raise JobFailed(f"Job {self.id} was cancelled.")
        if snapshot.state != State.SUCCEEDED:
            raise JobFailed(f"Job {self.id}: {snapshot.failure}")

    def output(self) -> Path:
        """Returns the folder in which the job's events arrive, and makes sure that it has a follower."""
        self._supervisor.ensure_follower()
        return self.folder.paths.out

    def log_reader(self, rank: int | None = None, *, tracebacks: bool = True) -> LogReader:
        if rank is not None:
            self.check_rank(rank)
        return LogReader(self.output(), rank, tracebacks=tracebacks)

    def check_rank(self, rank: object) -> None:
        ranks = self.folder.launch.world_size
        if rank not in range(ranks):
            raise DTrainError(f"Job {self.id} has no rank {rank!r}. Its ranks are 0 to {ranks - 1}.")

    def results(
        self, namespace: dict[str, Any], names: Sequence[str] | None = None, rank: int = 0
    ) -> Results:
        """Returns copies of a rank's variables in a job that has ended."""
        from ..runtime.results import load_results

        with self.reading_results():
            return load_results(self.folder.results, self.folder.paths.bundle, namespace, names, rank)

    @property
    def has_results(self) -> bool:
        return (self.folder.results / SUMMARY).exists() or (self.folder.results / FORMAT_1).exists()

    @property
    def runs_notebook_code(self) -> bool:
        """Returns whether the job runs a cell or a function, and not a file."""
        with self.folder.reading(self.folder.paths.bundle / MANIFEST):
            return read_manifest(self.folder.paths.bundle)["program"]["kind"] in ("cell", "call")

    def summary(self) -> Summary | None:
        """Returns what the job changed, or None if it saved no results or they have format 1."""
        with self.reading_results():
            return Summary.read(self.folder.results)

    def variables(self) -> list[str]:
        """Returns the names for which an ended job has either a value or a reason why it has none."""
        summary = self.summary()
        return list(
            {*summary.changed, *summary.unchanged, *summary.deleted, *summary.problems}
            if summary
            else self.folder.record.pull
        )

    def why_lacking(self, name: str) -> str:
        """Returns a message that says why the job's results have no such variable."""
        if not self.has_results:
            return f"Rank 0 of job {self.id} exited before it had saved its results."
        names = sorted(self.variables())
        has = suggest_name(name, names) or f" It has: {listed(names) or 'nothing'}."
        return f"Job {self.id} did not keep `{name}`.{has}"

    @contextlib.contextmanager
    def reading_results(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, KeyError, TypeError, EOFError, pickle.UnpicklingError) as error:
            raise Unreadable(
                f"The results of job {self.id}, in {self.folder.results}, are damaged: {error}"
            ) from None

    def download(self, to: Path) -> artifacts.Downloaded:
        if not self.snapshot(figures=False).state.finished:
            raise DTrainError(
                f"Job {self.id} has no artifacts until it ends. Wait for it: dtrain wait {self.id}"
            )
        return artifacts.download(self.folder.artifacts, to.expanduser(), self.id)

    def request_cancel(self) -> bool:
        if self.snapshot(figures=False).state.finished:
            return False
        try:
            self.folder.request_cancel()
            with contextlib.suppress(FileNotFoundError):
                (self.folder.paths.out / UNFETCHED).replace(self.folder.paths.out / ABANDONED)
        except OSError as error:
            raise DTrainError(
                f"Job {self.id} can't be asked to stop: {error}. Fix that and try again."
            ) from None
        return True

    def register(self, choices: Mapping[str, str]) -> str:
        if not self.finished:
            raise DTrainError(f"Job {self.id} has not ended. Wait for it first: dtrain wait {self.id}")
        self.raise_unless_succeeded()
        name = backend_calls.for_attempt(attempts.begun(self.folder)[-1], "register_model", choices)
        if name is None:
            raise Refused(
                f"Job {self.id} ran on a backend with no model registry. `download` gets its files."
            )
        return str(name)

    def delete(self, *, models: bool = False) -> list[str]:
        """Deletes an ended job here and on its backend. Returns the registered models that were deleted."""
        removed: list[str] = []
        try:
            if not self.snapshot(figures=False).state.finished:
                raise DTrainError(f"Job {self.id} has not ended. Cancel it first: dtrain cancel {self.id}")
            begun = attempts.begun(self.folder)
            if models:
                removed = backend_calls.for_attempt(begun[-1], "delete_models") or []
            for attempt in begun:
                backend_calls.for_attempt(attempt, "delete")
        except Unreadable:
            self._stop_damaged()
        self.store.remove(self.folder)
        return removed

    def _stop_damaged(self) -> None:
        """Stops a damaged job, which may still be running and can't be cancelled once it is deleted."""
        from ..runtime.system.reaper import kill_marked

        if not self.folder.finished:
            with contextlib.suppress(DTrainError, OSError):  # the damage may make a cancel impossible
                backend_calls.for_attempt(attempts.begun(self.folder)[-1], "cancel")
        kill_marked(f"{JOB_VARIABLE}={self.id}")

    def _check_followed(self) -> None:
        """Raises if no follower stays alive, since a wait would then never end."""
        snapshot = self.snapshot(figures=False)
        if not self._supervisor.failure:
            return
        if snapshot.blocker == Blocker.MISSING_SECRET:
            raise DTrainError(
                f"Job {self.id} {snapshot.activity} to go on. Set that in the environment here, "
                f"and wait again: dtrain wait {self.id}"
            )
        raise DTrainError(
            f"Job {self.id} can't be followed: {self._supervisor.failure}. It may still be running."
        )
