"""Tracks one job whose changes the kernel expects, and decides whether a cell must wait for it."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

from ...capture.code.mentions import HERE
from ...capture.effects.prediction import Effects
from ...capture.effects.written_paths import looks_like_path, may_overlap
from ...capture.kernel.settings import GENERATORS
from ...client.job_handle import JobHandle
from ...errors import DTrainError
from ...runtime.changes.in_place.tensors import Addresses, memory_of
from ...runtime.graph.walking import CONTAINERS
from ...snapshot import Claim
from ...store.claims import this_kernel, write_claim
from ...wording import listed
from .originals import Originals
from .randomness import draws_from, seeded_by
from .reach import CellReach


class PendingJob:
    def __init__(
        self,
        handle: JobHandle,
        namespace: dict[str, Any],
        effects: Effects,
        originals: Originals | None,
        generators: Iterable[str] = (),
    ) -> None:
        """Tracks a job that seeds `generators`. With no `originals`, only missing variables are bound."""
        self.handle, self.originals, self._namespace = handle, originals, namespace
        self.asked = handle.folder.record.pull  # empty means all
        self.names = {*effects.names, *self.asked}
        self.objects, self.paths, self._inputs = effects.objects, effects.paths, effects.inputs
        self._settings = () if self.asked else [name for name, shows in effects.settings.items() if shows]
        self._has_unknown_names = effects.has_unknown_names or not (originals or self.asked)
        self.generators = () if self.asked else tuple(each for each in generators if each in GENERATORS)
        self._imports, self._temporaries = effects.imports, effects.temporaries
        self._ids = {name: id(value) for name, value in namespace.items()}
        self._old_values = [namespace.get(name) for name in self.names]  # so that their ids are not reused
        self._assigned_here: set[str] = set() if originals else set(namespace)
        self._imported_here: set[str] = set()
        self._from_later_jobs: set[str] = set()
        self.reseeded: set[str] = set()  # libraries whose generators a cell has seeded since the submit
        self.names_read: set[str] = set()  # variables read by cells that did not wait for the job
        self.paths_named: set[str] = set()
        self.cell: str | None = None  # the submitting cell's id, or else its text
        self.refresh_card: Callable[[], object] = lambda: None
        self.error: DTrainError | None = None  # raised in the first cell that needs the job
        self._claim = Claim(this_kernel(), names=self.asked)

    def claim(self, note: str = "", **changes: Any) -> None:
        """Writes this kernel's claim on the job's variables, which the job's card shows."""
        notes = (*self._claim.notes, *filter(None, [note]))
        self._claim = dataclasses.replace(self._claim, notes=notes, **changes)
        write_claim(self.handle.folder, self._claim)

    def is_rebound(self, name: str) -> bool:
        """Returns whether the user, or a later job, has assigned or deleted the variable since the submit."""
        now = id(self._namespace[name]) if name in self._namespace else None
        return name in self._assigned_here or name in self._from_later_jobs or now != self._ids.get(name)

    def note_assigned(self, names: Iterable[str]) -> None:
        self._assigned_here.update(names)

    def note_bound(self, names: Iterable[str], *, by_a_later_job: bool = False) -> None:
        """Records variables that another job bound. A later job's values win over this job's."""
        if by_a_later_job:
            self._from_later_jobs.update(names)
            return
        for name in names:
            self._ids.pop(name, None)
            if name in self._namespace:
                self._ids[name] = id(self._namespace[name])
                self._old_values.append(self._namespace[name])

    def let_run(self, reach: CellReach) -> None:
        """Records what a cell uses without waiting, in case the job turns out to change it."""
        self.names_read.update(
            name for name in reach.names - self._imports.keys() if not self.is_rebound(name)
        )
        self.paths_named.update(reach.paths if self.handle.folder.record.round_trip else ())
        self.reseeded |= seeded_by(reach)

    def has_imports_for(self, reach: CellReach) -> bool:
        return bool(reach.names & self._imports.keys() - self._imported_here)

    def import_for(self, reach: CellReach) -> None:
        """Runs the job's imports here if the cell needs those names, so that it need not wait for them."""
        for name in reach.names & self._imports.keys() - self._imported_here:
            with contextlib.suppress(Exception):  # the module may be installed only on the nodes
                if not self.is_rebound(name) and (not self.asked or name in self.asked):
                    exec("\n".join(self._imports[name]), self._namespace)
                self._imported_here.add(name)

    def is_worth_telling(self, name: str) -> bool:
        """Returns whether the user would miss the job's value of a variable that was rebound."""
        is_minor = name in {*self._temporaries, *self._imports} and name not in self.asked
        return bool(self.originals) and not is_minor and name not in self._from_later_jobs

    def narrow_to(self, names: Iterable[str]) -> None:
        """Waits for only these variables from now on, because the rest have come back."""
        self.names, self.objects, self.paths, self.generators = set(names), {}, frozenset(), ()
        self._settings, self._has_unknown_names = (), False
        self.note_bound(self.names)

    def needed_for(self, reach: CellReach) -> list[str]:
        """Describes what the cell would get from the job. An empty list means that it need not wait."""
        expected = self.names | reach.undefined if self._has_unknown_names else self.names
        names = {name for name in reach.names & expected - self._imported_here if not self.is_rebound(name)}
        names.update(reach.holders_of(self.objects.keys(), self._addresses))
        needs = [*(f"`{name}`" for name in sorted(names)), *self._files_for(reach)]
        if not (needs or self.error):
            needs = [f"the {name} settings" for name in self._settings if reach.depends_on(name)]
        generators = () if self.error or needs else set(self.generators) - self.reseeded - seeded_by(reach)
        return ["the random generators"] if draws_from(reach, generators) else needs

    def _files_for(self, reach: CellReach) -> list[str]:
        record = self.handle.folder.record
        if not (record.round_trip and self.paths):
            return []

        def are_among(path: str, others: Iterable[str]) -> bool:
            return any(may_overlap(path, other, record.origin.folder) for other in others)

        files = [path for path in self.paths - {HERE} if HERE in reach.paths or are_among(path, reach.paths)]
        if HERE in self.paths and not files:
            named = (
                path for path in reach.paths if looks_like_path(path) and not are_among(path, self._inputs)
            )
            return ["its files"] * (HERE in reach.paths or any(named))
        return sorted(files)

    def note_overlap(self, later: PendingJob) -> None:
        """Notes on both cards that the later job wins, if both may assign the same variables."""
        if not self.error and (names := (self.names & later.names) - self._imports.keys()):
            self._note_later_job_wins(later, f"both change {listed(sorted(names), '`{}`')}")

    def give_way_to(self, later: PendingJob) -> None:
        """Marks this job as superseded by a later run of its cell, so that nothing of it comes back."""
        if not self.error:
            self._note_later_job_wins(later, "are runs of one cell", superseded=True)

    def _note_later_job_wins(self, later: PendingJob, relation: str, **changes: Any) -> None:
        winner = later.handle.id
        note = f"Jobs {self.handle.id} and {winner} {relation}. The later, {winner}, counts."
        self.claim(note, **changes)
        later.claim(note)

    @cached_property
    def _addresses(self) -> Addresses[object]:
        memories = (memory_of(each) for each in self.objects.values() if type(each) not in CONTAINERS)
        return Addresses((each, True) for each in memories if each)
