"""Binds an ended job's variables in the kernel, updating in place the objects that the kernel still has."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from typing import Any

from ...client.job_handle import JobHandle
from ...runtime.changes import library_settings
from ...runtime.changes.apply import interrupts_deferred
from ...runtime.changes.baseline import Token
from ...runtime.changes.process_settings import SETTINGS
from ...runtime.changes.reader import KernelReceiver, Loaded, SavedChanges, new_namespace
from ...runtime.changes.summary import Summary
from ...runtime.changes.unavailable import Unavailable
from ...runtime.protocol.manifest import RETURNED
from ...wording import listed
from .originals import Conflicts, Originals

_ABSENT = object()


@dataclass(frozen=True)
class BindRequest:
    names: tuple[str, ...] = ()  # empty means all
    skip: Container[str] = ()  # variables that are not to be bound
    skip_generators: Container[str] = ()
    overwrites: bool = False  # whether to replace what the user has changed meanwhile


@dataclass
class BindResult:
    names: list[str] = field(default_factory=list)
    left: list[str] = field(default_factory=list)  # variables whose objects the user has changed meanwhile
    rebound: list[str] = field(default_factory=list)  # skipped variables for which the job has a value
    problems: dict[str, str] = field(default_factory=dict)  # why each variable did not come back whole
    stale: list[tuple[list[Any], str]] = field(default_factory=list)  # objects that are out of date, and why
    generators_left: list[str] = field(default_factory=list)


def bind_copies(handle: JobHandle, namespace: dict[str, Any], wanted: BindRequest) -> BindResult:
    """Binds new objects, for a kernel that no longer has the ones that went into the job."""
    summary = handle.summary()
    if summary:
        names = summary.with_sharers(wanted.names) if wanted.names else summary.changed
    else:
        names = list(wanted.names or handle.folder.record.pull)
    names = [name for name in names if name != RETURNED]
    free = [name for name in names if name not in wanted.skip]
    if summary and wanted.overwrites and not wanted.names:
        _extend_import_path(handle, summary)
        saved = SavedChanges(handle.folder.results, handle.folder.paths.bundle, summary)
        with handle.reading_results():
            values, _, problems = saved.copies(free, namespace, as_globals=True)
        for name in summary.deleted:
            namespace.pop(name, None)
    else:
        values, problems = handle.results(namespace, free)
    arrived = [name for name in free if name in values]
    namespace.update({name: values[name] for name in arrived})
    problems |= {name: problems.get(name) or handle.why_lacking(name) for name in free if name not in values}
    arrived = [name for name in arrived if name not in problems]
    return BindResult(arrived, rebound=[name for name in names if name not in free], problems=problems)


class Binding:
    """Applies one job's changes to the kernel's own objects, and binds its variables."""

    def __init__(
        self, handle: JobHandle, summary: Summary, originals: Originals, namespace: dict[str, Any]
    ) -> None:
        self._handle, self._summary, self._originals, self._namespace = handle, summary, originals, namespace
        self._saved = SavedChanges(handle.folder.results, handle.folder.paths.bundle, summary)
        self._bound = BindResult()
        self._spared: set[Token] = set()

    def bind(self, wanted: BindRequest) -> BindResult:
        summary, bound, imported = self._summary, self._bound, set(sys.modules)
        names = summary.with_sharers(wanted.names) if wanted.names else [*summary.changed, *summary.deleted]
        groups = summary.groups_of(names) if wanted.names else list(summary.groups)
        conflicts = Conflicts([], set()) if wanted.overwrites else self._originals.conflicts(summary, groups)
        left, self._spared = self._linked_groups(conflicts.groups), conflicts.minor
        bound.left = sorted(summary.variables_of(left & set(groups)))
        names = [name for name in names if name not in {*bound.left, RETURNED}]
        groups = [key for key in groups if key not in left]
        _extend_import_path(self._handle, summary)
        bound.problems = {name: why for name, why in summary.problems.items() if name in names}

        # A job that was stopped may have been inside a `with torch.no_grad()`.
        takes_settings = not wanted.names and self._handle.snapshot(figures=False).state == "succeeded"
        with self._handle.reading_results():
            loaded = self._load(names + [SETTINGS] * takes_settings, groups, is_narrow=bool(wanted.names))
        bound.problems |= {name: why for name, why in loaded.problems.items() if name in names}
        with interrupts_deferred():
            failed = self._apply(groups, loaded)
            for name in names:
                self._bind(name, loaded, failed, wanted)
        if takes_settings and type(changes := loaded.values.get(SETTINGS)) is dict:
            self._originals.settings.apply(changes, wanted.overwrites)
        if not wanted.names:
            self._catch_up_libraries(imported, wanted)
        return bound

    def _load(self, names: list[str], groups: list[str], is_narrow: bool) -> Loaded:
        """Loads the job's values. If `is_narrow`, its functions get their own globals, not the kernel's."""
        summary, namespace = self._summary, self._namespace
        read = {name for each in summary.reads.values() for name in each} & namespace.keys()
        scope = new_namespace() | {name: namespace[name] for name in read} if is_narrow else namespace
        receiver = KernelReceiver(scope, self._handle.folder.paths.bundle, self._originals.baseline)
        receiver.workdir, receiver.changes_modules = self._handle.folder.record.origin.folder, not is_narrow
        before = {name: namespace.get(name, _ABSENT) for name in summary.assigned}
        try:
            return self._saved.load(names, groups, receiver)
        finally:
            for name, value in before.items():
                namespace.pop(name, None) if value is _ABSENT else namespace.update({name: value})

    def _apply(self, groups: list[str], loaded: Loaded) -> dict[str, str]:
        """Updates each variable in place, whole or not at all. Returns the reason for each that was not."""
        summary, baseline = self._summary, self._originals.baseline
        lost = {key: why for key in groups if (why := summary.groups[key].lost or loaded.problems.get(key))}
        failed = {name: why for key, why in lost.items() for name in summary.groups[key].holders}
        for key in groups:
            if failed.keys() >= set(summary.groups[key].holders):
                lost.setdefault(key, failed[summary.groups[key].holders[0]])
        remaining = set(groups) - lost.keys()
        while remaining:
            together = self._linked_groups([min(remaining)]) & remaining
            remaining -= together
            holders = summary.variables_of(sorted(together))
            values = [
                each.get(name) for name in holders for each in (self._originals.variables, loaded.values)
            ]
            try:
                self._saved.apply(
                    baseline, {key: loaded.updates[key] for key in sorted(together)}, values, self._spared
                )
            except Exception as error:
                name = holders[0] if holders else "a module"
                why = (
                    f"`{name}` can't be updated in place ({type(error).__name__}: {error}), so it is as it "
                    f"was. For a copy of the job's: dtrain.get_job({self._handle.id!r}).result({name!r})"
                )
                lost |= dict.fromkeys(together, why)
                failed |= dict.fromkeys(holders, why)
        for key in groups:
            tokens = self._originals.tokens_of(summary, key) if key in lost else summary.groups[key].replaced
            objects = [baseline.objects[token] for token in tokens if token in baseline.objects]
            if objects:
                why = lost.get(key) or (
                    f"Job {self._handle.id} changed a {type(objects[0]).__name__}, which can't be updated in "
                    f"place. The new one is in {listed(summary.variables_of([key]), '`{}`')}."
                )
                self._bound.stale.append((objects, why))
        return failed

    def _bind(self, name: str, loaded: Loaded, failed: dict[str, str], wanted: BindRequest) -> None:
        summary, bound, namespace = self._summary, self._bound, self._namespace
        if name in failed:
            bound.problems.setdefault(name, failed[name])
        if name in wanted.skip:
            bound.rebound.append(name)
            return
        if name in summary.deleted:
            namespace.pop(name, None)
        elif name in loaded.values:
            namespace[name] = loaded.values[name]
        elif name in summary.unchanged and wanted.overwrites:
            shipped = self._originals.variables.get(name, _ABSENT)
            namespace[name] = (
                self._handle.results(namespace, [name]).values[name] if shipped is _ABSENT else shipped
            )
        if name in namespace and name not in failed and type(namespace[name]) is not Unavailable:
            bound.names.append(name)

    def _catch_up_libraries(self, imported: Container[str], wanted: BindRequest) -> None:
        """Imports the submodules that the job did, and continues its random generators' sequences."""
        for name in self._summary.submodules:
            with contextlib.suppress(Exception):  # the module may be installed only on the nodes
                importlib.import_module(name)
        now = {state[0]: state for state in library_settings.generator_states()}
        for library, kind, value in self._summary.generators:
            before = self._originals.generators.get(library)
            is_unchanged = before and before[2] == value
            if library not in sys.modules or library in wanted.skip_generators or is_unchanged:
                continue
            if wanted.overwrites or (now.get(library) == before if before else library not in imported):
                library_settings.restore([(library, kind, value)])
            else:
                self._bound.generators_left.append(library)

    def _linked_groups(self, groups: Iterable[str]) -> set[str]:
        """Returns these groups, and all others that are linked to them through shared variables."""
        found, known = set(groups), 0
        while known != (known := len(found)):
            holders = [name for key in found for name in self._summary.groups[key].holders]
            found.update(self._summary.groups_of(holders))
        return found


def _extend_import_path(handle: JobHandle, summary: Summary) -> None:
    """Adds the folders that the job added to `sys.path`, so that what it imported loads here too."""
    home = handle.folder.record.origin.folder
    folders = (os.path.normpath(os.path.join(home, each)) for each in summary.import_path)
    sys.path += [each for each in folders if os.path.isdir(each) and each not in sys.path]
