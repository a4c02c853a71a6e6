"""Stops a cell from silently using an object or file that a job changed but that was not updated here."""

from __future__ import annotations

import ast
import contextlib
import sys
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ...capture.code.ast_helpers import names_in
from ...capture.code.flow import Flow
from ...capture.effects.written_paths import may_overlap
from ...capture.files.modules import loaded_local_modules
from ...errors import DTrainError
from ...runtime.changes.unavailable import Unavailable
from ...runtime.graph.walking import walk
from .reach import CellReach


class _Stale(NamedTuple):
    objects: dict[int, Any]
    why: str


class StaleGuards:
    def __init__(self, namespace: Mapping[str, Any]) -> None:
        self._namespace = namespace
        self._stale: list[_Stale] = []
        self._holders: dict[str, int] = {}  # the variables that reach stale objects, with their values' ids
        self._files: dict[tuple[str, str], str] = {}  # why each file was not replaced, by folder and name

    def __bool__(self) -> bool:
        return bool(self._stale or self._files)

    def add_stale(self, stale: Iterable[tuple[list[Any], str]]) -> None:
        if new := [_Stale({id(each): each for each in objects}, why) for objects, why in stale]:
            self._stale += new
            self._forget_unreachable()

    def add_files(self, home: str, left: Mapping[str, str]) -> None:
        self._files |= {(home, name): why for name, why in left.items()}

    def lift(self, objects: Iterable[int]) -> None:
        """Removes the guards on objects that are about to be updated after all."""
        ids = set(objects)
        self._stale = [each for each in self._stale if ids.isdisjoint(each.objects)]

    def tidy(self) -> None:
        if any(id(self._namespace.get(name)) != key for name, key in self._holders.items()):
            self._forget_unreachable()

    def applies_to(self, reach: CellReach) -> bool:
        """Returns whether `check` would warn or raise for this cell. A cell of only `del` is exempt."""
        if all(
            isinstance(each, ast.Delete) and all(type(it) is ast.Name for it in each.targets)
            for each in reach.code.body
        ):
            return False
        return bool(self._files_named(reach)) or any(reach.holders_of(each.objects) for each in self._stale)

    def check(self, reach: CellReach) -> None:
        """Warns once of each stale file that the cell names, and raises if it reaches a stale object."""
        for key in self._files_named(reach):
            print(self._files.pop(key), file=sys.stderr)
        for each in self._stale:
            if holders := reach.holders_of(each.objects):
                raise DTrainError(
                    f"`{holders[0]}` is out of date. {each.why}\nTo go on, assign `{holders[0]}` anew."
                )

    def _files_named(self, reach: CellReach) -> list[tuple[str, str]]:
        return [
            (home, name)
            for home, name in self._files
            if any(may_overlap(name, path, home) for path in reach.paths)
        ]

    def _forget_unreachable(self) -> None:
        ids = {key for each in self._stale for key in each.objects}
        own = {module.__name__ for module in loaded_local_modules()}
        held = {name: walk([value], own).keys() & ids for name, value in list(self._namespace.items())}
        self._holders = {name: id(self._namespace[name]) for name, keys in held.items() if keys}
        reachable = set().union(*held.values())
        self._stale = [each for each in self._stale if not reachable.isdisjoint(each.objects)]


def unavailable_read(tree: ast.Module, namespace: Mapping[str, Any]) -> str | None:
    """Returns a variable that did not come back, if the cell is certain to read one."""
    suspects = {name for name in names_in([tree]) if type(namespace.get(name)) is Unavailable}
    with contextlib.suppress(SyntaxError, RecursionError):  # the compiler reports the error
        reads = Flow(tree).first_reads() if suspects else ()
        return next((read.name for read in reads if read.certain and read.name in suspects), None)
    return None
