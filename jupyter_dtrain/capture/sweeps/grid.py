"""Defines a sweep's grid as the bundle carries it: each trial's values, and how they reach the program."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

from ...errors import Refused
from ...runtime.protocol.manifest import SWEPT
from ...spec.grid import Axis, problems_with_size

GLOBAL, KEYWORD, PARAMETER = "global", "keyword", "parameter"  # other `ways` are flags, such as --lr
Point = Mapping[str, Any]


@dataclass(frozen=True)
class Grid:
    """Holds each trial's values. Without a sweep, it has no points."""

    points: Sequence[Point] = ()  # the last name varies fastest
    ways: Mapping[str, str] = field(default_factory=dict)
    paths: frozenset[str] = frozenset()  # names whose text becomes a `Path`
    rewritten: Callable[[Point], Mapping[str, str]] = lambda point: {}  # gives a trial's changed files

    @classmethod
    def of(cls, axes: Sequence[Axis], ways: Mapping[str, str], examples: Mapping[str, Any]) -> Grid:
        """Builds the grid. `examples` are the values that the names have outside the sweep."""
        values, problems = {}, []
        for axis in axes:
            try:
                values[axis.name] = axis.values(examples.get(axis.name))
            except ValueError as error:
                problems.append(f"--sweep {axis.name}: {error}")
        Refused.raise_for([*problems, *problems_with_size(list(map(len, values.values())))])
        points = [dict(zip(values, point, strict=True)) for point in itertools.product(*values.values())]
        paths = frozenset(name for name in values if isinstance(examples.get(name), PurePath))
        return cls(points if values else (), ways, paths)

    def values_as_text(self, number: int) -> tuple[tuple[str, str], ...]:
        return tuple((name, repr(value)) for name, value in self.points[number].items())

    def write_trial(self, bundle: Path, number: int) -> None:
        """Writes one trial's values into a bundle. Files are replaced, since other trials link to them."""
        swept = [
            {"name": name, "value": value, "as": self.ways[name], "is_path": name in self.paths}
            for name, value in self.values_as_text(number)
        ]
        files = {SWEPT: json.dumps(swept, indent=2) + "\n", **self.rewritten(self.points[number])}
        for name, text in files.items():
            (bundle / name).unlink(missing_ok=True)
            (bundle / name).write_text(text, encoding="utf-8")
