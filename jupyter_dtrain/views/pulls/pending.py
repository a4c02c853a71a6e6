"""One job that the kernel expects changes from, and whether a cell must wait for it."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

from ...capture.code import HERE
from ...capture.effects import Effects
from ...capture.written_paths import overlap
from ...errors import DTrainError
from ...jobs.claims import this_kernel, write_claim
from ...jobs.handle import Handle
from ...runtime.changes.memory import Addresses, memory_of
from ...runtime.graph.reach import CONTAINERS
from ...snapshot import Claim
from ...wording import listed
from .originals import Originals
from .reach import Reach


class Pending:
    def __init__(
        self,
        handle: Handle,
        namespace: dict[str, Any],
        effects: Effects,
        originals: Originals | None,
        generators: Iterable[str] = (),
    ) -> None:
        """Without `originals`, it takes only what the kernel lacks. `generators` are the seeded ones."""
        self.handle, self.originals, self._namespace = handle, originals, namespace
        self.asked = handle.folder.record.pull  # none stands for all
        self.names = {*effects.names, *self.asked}
        self.objects, self.paths = dict(effects.objects), effects.paths
        self.generators = () if self.asked else tuple(generators)
        self._imports, self._temporaries = effects.imports, effects.temporaries
        self._ids = {name: id(value) for name, value in namespace.items()}
        self._old_values = [namespace.get(name) for name in self.names]  # so that their ids stay taken
        self._not_the_jobs: set[str] = set() if originals else set(namespace)
        self.yielded_names: set[str] = set()  # to a later job
        self.yielded_objects: set[int] = set()
        self.names_read: set[str] = set()  # by cells that did not wait
        self.paths_named: set[str] = set()
        self.cell: str | None = None  # the submitting cell's id, or else its text
        self.refresh_card: Callable[[], object] = lambda: None
        self.error: DTrainError | None = None  # for the first cell that needs the job
        self._claim = Claim(this_kernel(), names=self.asked)

    def claim(self, note: str = "", **news: Any) -> None:
        """Tells the job's card."""
        notes = (*self._claim.notes, *filter(None, [note]))
        self._claim = dataclasses.replace(self._claim, notes=notes, **news)
        write_claim(self.handle.folder, self._claim)

    def is_rebound(self, name: str) -> bool:
        """Whether the user has assigned or deleted the variable since the submit."""
        now = id(self._namespace[name]) if name in self._namespace else None
        return name in self._not_the_jobs or now != self._ids.get(name)

    def note_assigned(self, names: Iterable[str]) -> None:
        self._not_the_jobs.update(names)

    def note_bound(self, names: Iterable[str]) -> None:
        """An earlier job's values are not the user's, so this job's still replace them."""
        for name in names:
            self._ids.pop(name, None)
            if name in self._namespace:
                self._ids[name] = id(self._namespace[name])
                self._old_values.append(self._namespace[name])

    def note_use(self, reach: Reach) -> None:
        """Remembers what a cell has used without waiting, in case the job changes more than foreseen."""
        self.names_read.update(
            name for name in reach.names if not self.is_rebound(name) and name not in self._imports
        )
        self.paths_named.update(reach.paths if self.handle.folder.record.round_trip else ())

    def is_worth_telling(self, name: str) -> bool:
        """Whether the user would miss the job's value of a variable that they have rebound."""
        return bool(self.originals) and (
            name in self.asked or name not in {*self._temporaries, *self._imports}
        )

    def narrow_to(self, names: Iterable[str]) -> None:
        """Leaves only these variables to be waited for, once the rest has come back."""
        self.names, self.objects, self.paths, self.generators = set(names), {}, frozenset(), ()
        self.note_bound(self.names)

    def needed_for(self, reach: Reach) -> list[str]:
        """Returns what the cell would get from the job, in words. If that is nothing, it need not wait."""
        expected = self.names if self.originals or self.asked else reach.undefined
        names = {name for name in reach.names & expected - self.yielded_names if not self.is_rebound(name)}
        names = {name for name in names if not self._import_here(name)}
        names.update(reach.holders_of(self.objects.keys(), self._addresses))
        home = self.handle.folder.record.origin.folder
        files = [
            path
            for path in sorted(self.paths if self.handle.folder.record.round_trip else ())
            if any(named == HERE or overlap(path, named, home) for named in reach.paths)
        ]
        needs = [*(f"`{name}`" for name in sorted(names)), *files]
        return needs or ["the random generators"] * reach.draws_from(self.generators)

    def yield_to(self, later: Pending) -> None:
        """Gives up what a later job would change too, and says so on both cards."""
        names = (self.names - self.yielded_names) & later.names - self._imports.keys()
        objects = self.objects.keys() & later.objects.keys()
        self.yielded_names |= names
        self.yielded_objects |= objects
        self.objects = {key: value for key, value in self.objects.items() if key not in objects}
        if objects and self.originals:
            names |= {name for name, value in self.originals.variables.items() if id(value) in objects}
        if (names or objects) and not self.error:
            shown = listed(sorted(names), "`{}`") or "some of the same objects"
            self._note_rival(later, f"both change {shown}")

    def give_way_to(self, later: Pending) -> None:
        """For a later run of the same cell, of which nothing of this one's is to come back."""
        if not self.error:
            self._note_rival(later, "are runs of one cell", superseded=True)

    def _note_rival(self, later: Pending, relation: str, **news: Any) -> None:
        winner = later.handle.id
        note = f"Jobs {self.handle.id} and {winner} {relation}. The later, {winner}, counts."
        self.claim(note, **news)
        later.claim(note)

    @cached_property
    def _addresses(self) -> Addresses[object]:
        memories = (memory_of(each) for each in self.objects.values() if type(each) not in CONTAINERS)
        return Addresses((each, True) for each in memories if each)

    def _import_here(self, name: str) -> bool:
        """Does what the job's cell will, if all that it does to the name is import it."""
        if name not in self._imports or (self.asked and name not in self.asked):
            return name in self._imports
        with contextlib.suppress(Exception):  # only the nodes have it
            exec("\n".join(self._imports[name]), self._namespace)
            self.yielded_names.add(name)
            return True
        return False
