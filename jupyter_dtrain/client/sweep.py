"""Defines `Sweep`, which represents a sweep in the Python API, and the table of its results."""

from __future__ import annotations

import html
import math
from collections.abc import Iterator, Sequence
from typing import Any, overload

from ..errors import DTrainError, public_api
from ..runtime.protocol.events import EventReader
from ..runtime.protocol.manifest import value_from
from ..snapshot import Snapshot, State
from ..spec.values import suggest
from ..status.metrics import Curves
from ..store.store import JobStore
from ..wording import listed, table
from .job import Job, ShowCard, Submitted
from .job_handle import JobHandle
from .sweep_handle import SweepHandle


class Sweep(Submitted[SweepHandle], Sequence[Job]):
    """Holds the jobs of one `--sweep`, in the grid's order. Any process can `dtrain.get_job` it."""

    @public_api
    def table(self) -> list[dict[str, Any]]:
        """Returns a row for each trial: `id`, `state`, the swept values, and each metric's last value."""
        return _table_of(self._handle.folder.store, self._handle.snapshot().trials)

    @public_api
    def best(self, metric: str, mode: str = "min") -> Job:
        """Waits for all trials. Returns the successful one whose last `metric` is lowest, or highest."""
        if mode not in ("min", "max"):
            raise DTrainError(f'mode={mode!r}: expected "min" or "max".')
        with self._handle.interruptible():
            self._handle.await_end()
        store, trials = self._handle.folder.store, self._handle.snapshot().trials
        last = {each.id: _last_metrics(store, each) for each in trials if each.state == State.SUCCEEDED}
        if not last:
            self._handle.raise_unless_succeeded()
        names = list(dict.fromkeys(name for each in last.values() for name in each))
        if metric not in names:
            known = f" They have: {listed(names)}." if names else " Report one with dtrain.log(loss=…)."
            raise DTrainError(
                f"No trial of sweep {self.id} that succeeded has the metric {metric!r}."
                + (suggest(str(metric), names) or known)
            )
        scored = [job for job in self if not math.isnan(last.get(job.id, {}).get(metric, math.nan))]
        if not scored:
            raise DTrainError(f"{metric} ended as NaN in every trial of sweep {self.id}, so none is best.")
        return (min if mode == "min" else max)(scored, key=lambda job: last[job.id][metric])

    @overload
    def __getitem__(self, index: int) -> Job: ...
    @overload
    def __getitem__(self, index: slice) -> list[Job]: ...
    def __getitem__(self, index: int | slice) -> Job | list[Job]:
        return list(self)[index]

    def __iter__(self) -> Iterator[Job]:
        return (Job(trial, self._show_card) for trial in self._handle.trials)

    def __len__(self) -> int:
        return len(self._handle.trials)

    def __repr__(self) -> str:
        try:
            return f"<Sweep {self.id} {self.name!r} of {len(self)}: {self._handle.snapshot().state}>"
        except DTrainError:
            return f"<Sweep {self.id}: deleted or damaged>"


def job_or_sweep(handle: JobHandle | SweepHandle, show_card: ShowCard) -> Job | Sweep:
    return Sweep(handle, show_card) if isinstance(handle, SweepHandle) else Job(handle, show_card)


class Table(list[dict[str, Any]]):
    """Holds rows as dictionaries, which `pandas.DataFrame` accepts, and displays them as a table."""

    def __repr__(self) -> str:
        return table(self._cells())

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))

    def _repr_html_(self) -> str:
        def row(tag: str, cells: list[str]) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

        head, *body = self._cells()
        rows = "".join(row("td", cells) for cells in body)
        return f'<table class="tex2jax_ignore"><thead>{row("th", head)}</thead><tbody>{rows}</tbody></table>'

    def _cells(self) -> list[list[str]]:
        columns = list(dict.fromkeys(key for row in self for key in row))
        return [list(map(str, columns)), *([_shown(row.get(key, "")) for key in columns] for row in self)]


def _table_of(store: JobStore, trials: tuple[Snapshot, ...]) -> Table:
    """Returns a row for each trial. A repeated column name gets an underscore; a missing metric is None."""
    metrics = [_last_metrics(store, trial) for trial in trials]
    names = list(dict.fromkeys(name for each in metrics for name in each))
    rows = Table()
    for trial, last in zip(trials, metrics, strict=True):
        swept = [(name, value_from(value)) for name, value in trial.trial.values] if trial.trial else []
        row: dict[str, Any] = {"id": trial.id, "state": str(trial.state)}
        for name, value in (*swept, *((name, last.get(name)) for name in names)):
            while name in row:
                name += "_"
            row[name] = value
        rows.append(row)
    return rows


def _last_metrics(store: JobStore, trial: Snapshot) -> dict[str, float]:
    """Returns the last value of every metric, from the events, since a snapshot has only a selection."""
    every = Curves(most=None, buckets=2)
    for event in EventReader(store.folder(trial.id).paths.out).read():
        every.add(event)
    return {curve.name: curve.points[-1][1] for curve in every.curves() if curve.points}


def _shown(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)
