"""Defines `changes.json`, which lists what a job changed and lies beside the values in its results."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..system.files import write_atomically

SUMMARY = "changes.json"
FORMAT = 2
FORMAT_1 = "problems.json"  # results of format 1 have this file instead

_RANKS = "ranks"


def folder_of(results: Path, rank: int) -> Path:
    """Returns the folder that has a rank's summary and values."""
    return results / _RANKS / str(rank) if rank else results


class ChangeGroup(NamedTuple):
    """Lists changed objects that are held by the same variables, and so are updated together."""

    holders: Sequence[str]  # a name in angle brackets is a module, or stands for no variable at all
    stream: str
    tokens: list[Any]
    overwritten: list[Any]  # the arrays and tensors in `tokens` whose elements have changed
    replaced: list[Any]  # objects that can't be updated, so that their holders get new ones
    lost: str = ""  # why the updates did not come back


class Summary(NamedTuple):
    """Lists what a job assigned, changed and deleted."""

    assigned: Mapping[str, str] = {}  # each assigned variable's stream
    groups: Mapping[str, ChangeGroup] = {}
    sharing: Sequence[Sequence[str]] = ()
    reads: Mapping[str, Sequence[str]] = {}  # the globals that each stream's new functions read
    problems: Mapping[str, str] = {}  # why each variable did not come back whole
    deleted: Sequence[str] = ()
    unchanged: Sequence[str] = ()
    submodules: Sequence[str] = ()  # the modules that the cell imported with `import a.b`
    import_path: Sequence[str] = ()  # folders added to `sys.path`, relative to the working folder
    generators: Sequence[Any] = ()
    hook_id: int = -1  # the highest hook id that torch has given out
    bound: Sequence[int] = ()  # the tokens of the definitions bound under their own names
    has_other_ranks: bool = False  # whether the release that ran the job keeps the values of other ranks

    @property
    def changed(self) -> list[str]:
        """Returns the variables that were assigned, or hold something that was changed."""
        names = dict.fromkeys((*self.variables_of(self.groups), *self.assigned))
        return [name for name in names if name not in self.deleted and not name.startswith("<")]

    def variables_of(self, groups: Iterable[str]) -> list[str]:
        holders = (name for key in groups for name in self.groups[key].holders)
        return [name for name in dict.fromkeys(holders) if not name.startswith("<")]

    def with_sharers(self, names: Collection[str]) -> list[str]:
        """Returns these variables, and the changed ones that share an object with any of them."""
        touched = (shared for shared in self.sharing if any(each in names for each in shared))
        sharers = {name for shared in touched for name in shared}
        return list(dict.fromkeys((*names, *(name for name in self.changed if name in sharers))))

    def groups_of(self, names: Iterable[str]) -> list[str]:
        wanted = set(names)
        return [key for key, group in self.groups.items() if not wanted.isdisjoint(group.holders)]

    def write(self, folder: Path) -> None:
        """Writes the file atomically. Call it last, since its presence means the results are whole."""
        write_atomically(folder / SUMMARY, json.dumps({"format": FORMAT, **self._asdict()}), mode=0o666)

    @classmethod
    def read(cls, folder: Path) -> Summary | None:
        if not (folder / SUMMARY).exists():
            return None
        saved = json.loads((folder / SUMMARY).read_bytes())
        if saved.pop("format") > FORMAT:
            raise ValueError("a newer jupyter-dtrain wrote them")
        groups = {key: ChangeGroup(*group) for key, group in saved["groups"].items()}
        return cls(**{**saved, "groups": groups})
