"""Builds the table of a sweep's results, with a row for each trial."""

from __future__ import annotations

import html
from typing import Any

from ..runtime.protocol.events import EventReader
from ..runtime.protocol.manifest import value_from
from ..snapshot import Snapshot
from ..status.metrics import Curves
from ..store.store import JobStore
from ..wording import table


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


def table_of(store: JobStore, trials: tuple[Snapshot, ...]) -> Table:
    """Returns the table. A repeated column name gets an underscore, and a missing metric is None."""
    metrics = [last_metrics(store, trial) for trial in trials]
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


def last_metrics(store: JobStore, trial: Snapshot) -> dict[str, float]:
    """Returns the last value of every metric, from the events, since a snapshot has only a selection."""
    every = Curves(most=None, buckets=2)
    for event in EventReader(store.folder(trial.id).paths.out).read():
        every.add(event)
    return {curve.name: curve.points[-1][1] for curve in every.curves() if curve.points}


def _shown(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)
