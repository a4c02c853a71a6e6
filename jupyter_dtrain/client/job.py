"""`Job`, the public face of a job."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .. import context
from ..errors import DTrainError, front_door
from ..runtime.output import artifacts
from ..snapshot import State
from ..spec.values import duration
from ..status.log_reader import read_metrics
from .interrupts import interruptible
from .job_handle import JobHandle
from .sweep_handle import SweepHandle

_RETURN = "return"
ShowCard = Callable[[JobHandle | SweepHandle], object]  # the views supply it, since they are a higher layer


class Job:
    """A submitted job. It holds no state of its own, so any process may have one: see `dtrain.get_job`."""

    def __init__(self, handle: JobHandle, show_card: ShowCard) -> None:
        self._handle, self._show_card = handle, show_card

    @property
    def id(self) -> str:
        return self._handle.id

    @property
    def name(self) -> str:
        return self._handle.folder.record.name

    @property
    def state(self) -> State:
        """Equal to "pending", "running", "succeeded", "failed" or "cancelled"."""
        return self._handle.snapshot(figures=False).state

    @property
    def error(self) -> str | None:
        """Why the job failed, with the traceback; otherwise None."""
        failure = self._handle.snapshot(figures=False).failure
        return str(failure) if failure else None

    @front_door
    def wait(self, timeout: float | str | None = None) -> Job:
        """Wait for the end. Raises `JobFailed` unless it succeeded, or `TimeoutError` after `timeout`."""
        wait_for(self._handle, timeout)
        return self

    @front_door
    def logs(self, rank: int | None = None) -> str:
        """The whole log so far, each line tagged with its rank; or one rank's, as it was printed."""
        return "".join(self._handle.log_reader(rank).read())

    @front_door
    def metrics(self) -> list[dict[str, Any]]:
        """Each report of metrics so far, logged or printed, with its `rank`, `step`, `time` and `attempt`."""
        self._handle.snapshot(figures=False)
        return read_metrics(self._handle.folder.paths.out)

    @front_door
    def result(self, name: str | None = None) -> Any:
        """Wait, then load a separate copy of one of rank 0's variables. Nothing in the kernel is changed.

        With no name: a function's value, else those that `pull` named, else all that the job changed.
        """
        record = self._handle.folder.record
        self.wait()
        name = name or (_RETURN if record.returns else None)
        wanted = record.pull if name is None else (name,)
        values, problems = self._handle.results(context.namespace(), wanted or None)
        if lost := [each for each in wanted if each not in values]:
            whys = (problems.get(each) or self._handle.why_lacking(each) for each in lost)
            raise DTrainError("\n".join(dict.fromkeys(whys)))
        return values if name is None else values[name]

    @front_door
    def artifacts(self) -> list[str]:
        """The relative paths of the files that the job wrote. Empty until it has ended."""
        ended = self._handle.snapshot(figures=False).state.finished
        return artifacts.names(self._handle.folder.artifacts) if ended else []

    @front_door
    def download(self, to: str | os.PathLike[str]) -> Path:
        """Copy the artifacts into the folder `to`, and return it. A different file there is moved aside."""
        folder = Path(to).expanduser()
        for sentence in artifacts.describe(self._handle.download(folder), folder):
            warnings.warn(sentence, stacklevel=3)
        return folder

    @front_door
    def cancel(self) -> None:
        """Stop the job, and return once it has stopped. Does nothing to one that has ended."""
        with interruptible(self._handle):
            self._handle.cancel()

    @front_door
    def delete(self) -> None:
        """Remove a job that has ended, with its logs, results and artifacts."""
        self._handle.delete()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Job) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        try:
            return f"<Job {self.id} {self.name!r}: {self.state}>"
        except DTrainError:
            return f"<Job {self.id}: deleted or damaged>"

    def _ipython_display_(self) -> None:
        self._show_card(self._handle)


def wait_for(handle: JobHandle | SweepHandle, timeout: float | str | None) -> None:
    try:
        seconds = None if timeout is None else duration(timeout)
    except ValueError as error:
        raise DTrainError(f"timeout={timeout!r}: {error}") from None
    with interruptible(handle):
        handle.await_end(seconds)
    handle.raise_unless_succeeded()
