"""Defines `Job`, which represents a job in the Python API."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, Literal, Self, TypeVar

from .. import context
from ..errors import DTrainError, public_api
from ..runtime.output import artifacts
from ..snapshot import State
from ..spec.values import duration
from ..status.log_reader import read_metrics
from .job_handle import JobHandle
from .result_request import ResultRequest
from .sweep_handle import SweepHandle

ShowCard = Callable[[JobHandle | SweepHandle], object]  # passed in, since this layer can't import the views
HandleT = TypeVar("HandleT", JobHandle, SweepHandle)


class Submitted(Generic[HandleT]):
    def __init__(self, handle: HandleT, show_card: ShowCard) -> None:
        self._handle: HandleT = handle
        self._show_card = show_card

    @property
    def id(self) -> str:
        return self._handle.id

    @property
    def name(self) -> str:
        return self._handle.folder.record.name

    @public_api
    def wait(self, timeout: float | str | None = None) -> Self:
        """Waits for the job or all trials. Raises `JobFailed` unless all succeeded, or `TimeoutError`."""
        try:
            seconds = None if timeout is None else duration(timeout)
        except ValueError as error:
            raise DTrainError(f"timeout={timeout!r}: {error}") from None
        with self._handle.interruptible():
            self._handle.await_end(seconds)
        self._handle.raise_unless_succeeded()
        return self

    @public_api
    def cancel(self) -> None:
        """Stops the job or all trials, and returns once they have ended."""
        with self._handle.interruptible():
            self._handle.cancel()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Submitted) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def _ipython_display_(self) -> None:
        self._show_card(self._handle)


class Job(Submitted[JobHandle]):
    """Represents a submitted job. Its state is in the store, so any process can `dtrain.get_job` it."""

    @property
    def state(self) -> State:
        """Returns the job's state, equal to "pending", "running", "succeeded", "failed" or "cancelled"."""
        return self._handle.snapshot(figures=False).state

    @property
    def error(self) -> str | None:
        """Returns why the job failed, with its traceback, or None if it has not failed."""
        failure = self._handle.snapshot(figures=False).failure
        return str(failure) if failure else None

    @public_api
    def logs(self, rank: int | None = None) -> str:
        """Returns the log so far, with each line tagged by rank; or one rank's log, as it was printed."""
        return "".join(self._handle.log_reader(rank).read())

    @public_api
    def metrics(self) -> list[dict[str, Any]]:
        """Returns each report of metrics so far, with its `rank`, `step`, `time` and `attempt`."""
        self._handle.snapshot(figures=False)
        return read_metrics(self._handle.folder.paths.out)

    @public_api
    def result(self, name: str | None = None, *, rank: int | Literal["all"] = 0) -> Any:
        """Waits, then returns a copy of one of a rank's variables. Nothing in the kernel is changed.

        With no name, returns a function's value, else the variables in `pull`, else all that the job changed.
        Ranks other than 0 keep only a function's value and those in `pull`. "all" gives a list by rank.
        """
        request = ResultRequest(self._handle, name, rank)
        self.wait()
        return request.load(context.namespace())

    @public_api
    def artifacts(self) -> list[str]:
        """Returns the relative paths of the files that the job wrote, or none until it has ended."""
        ended = self._handle.snapshot(figures=False).state.finished
        return artifacts.names(self._handle.folder.artifacts) if ended else []

    @public_api
    def download(self, to: str | os.PathLike[str]) -> Path:
        """Copies the artifacts into the folder `to`, and returns it. A differing file is moved aside."""
        folder = Path(to).expanduser()
        for sentence in artifacts.describe(self._handle.download(folder), folder):
            warnings.warn(sentence, stacklevel=3)
        return folder

    @public_api
    def delete(self) -> None:
        """Removes a job that has ended, with its logs, results and artifacts."""
        self._handle.delete()

    def __repr__(self) -> str:
        try:
            return f"<Job {self.id} {self.name!r}: {self.state}>"
        except DTrainError:
            return f"<Job {self.id}: deleted or damaged>"
