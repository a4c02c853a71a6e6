"""Loads a job's saved changes, and applies them to the kernel's objects or to a copy of what was shipped."""

from __future__ import annotations

import builtins
import copy
import functools
import importlib
import os
import sys
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from ..graph.archive import INDEX, Archive, FileSpan, mapped
from ..graph.reducers import tensors
from ..graph.walking import is_code
from ..protocol.manifest import VALUES, read_manifest
from . import module_objects
from .apply import apply_updates
from .baseline import Baseline, Token, Update
from .in_place.tensors import move_new_tensors
from .shards.joining import ShardReader
from .shipped import Shipped
from .summary import Summary, folder_of
from .tolerant_loading import TolerantReceiver, explain
from .unavailable import Unavailable

# The classes and functions that this process shipped, by the bundle's digest.
_definitions: dict[str, list[weakref.ref[Any]]] = {}


def remember_definitions(digest: str, definitions: Iterable[Any]) -> None:
    """Records the classes and functions that went into a bundle, in the order of their tokens."""
    _definitions[digest] = [weakref.ref(definition) for definition in definitions]


def kernels_definition(bundle: Path, namespace: Mapping[str, Any], token: int, name: str | None) -> Any:
    """Returns the class or function that was shipped or, in a new kernel, the one with the same name."""
    shipped = _definitions.get(_digest(bundle))
    if shipped and (found := shipped[token]()) is not None:
        return found
    same_name = namespace.get(name or "")
    has_that_name = name and is_code(same_name) and getattr(same_name, "__qualname__", None) == name
    return same_name if has_that_name else None


@functools.lru_cache(maxsize=1)
def _digest(bundle: Path) -> str:
    return str(read_manifest(bundle)["digest"])


def shipped_definition(receiver: _CopyReceiver, token: int, name: str) -> Any:
    """Returns a class or function that came from the kernel. Results of ranks other than 0 call this."""
    if (own := receiver.own_definition(token, name)) is not None:
        return own
    receiver.load_shipped()
    return receiver.definitions[token]


def new_namespace() -> dict[str, Any]:
    return {"__name__": "__main__", "__builtins__": builtins}


class Loaded(NamedTuple):
    values: dict[str, Any]  # the assigned variables in the loaded streams, by name
    updates: dict[str, list[Update]]  # by group
    problems: dict[str, str]  # why a variable or group failed to load, by its name


class SavedChanges:
    """Reads one rank's changes in a job's folder of results."""

    def __init__(self, results: Path, bundle: Path, summary: Summary, rank: int = 0) -> None:
        self.summary, self._folder, self._bundle = summary, folder_of(results, rank), bundle
        self._shards = ShardReader(results, bundle, rank)

    def load(self, names: Iterable[str], groups: Iterable[str], receiver: TolerantReceiver) -> Loaded:
        """Loads these variables and groups into the receiver's namespace. No baseline object changes."""
        summary, loaded = self.summary, Loaded({}, {}, {})
        receiver.shards = self._shards
        streams = [summary.assigned[name] for name in names if name in summary.assigned]
        streams += [summary.groups[key].stream for key in groups if not summary.groups[key].lost]
        for stream in dict.fromkeys(streams):
            for name, value in receiver.load(self._archive, stream).items():
                group = summary.groups.get(name)
                if error := receiver.error_in(value) or (group and _missing(group.tokens, receiver)):
                    loaded.problems[name] = explain(group.holders[0].strip("<>") if group else name, error)
                if not group:
                    if type(value) is Unavailable and name not in summary.problems:  # its shards are missing
                        loaded.problems.setdefault(name, value._why)
                    value = Unavailable(loaded.problems[name]) if error else value
                    loaded.values[name] = receiver.namespace[name] = value
                elif not error and not group.lost:
                    loaded.updates[name] = value
        return loaded

    def apply(
        self,
        baseline: Baseline,
        updates: Mapping[str, list[Update]],
        values: Iterable[Any],
        spared: Iterable[Token] = (),
    ) -> None:
        """Applies the groups' updates, all or none. New tensors in `values` move to their model's device."""
        elements, untouched = {}, {*baseline.fixed, *spared}
        for key in updates:
            spans = self._archive.streams[key][0]["buffers"]
            for token, (file, offset, size, _) in zip(self.summary.groups[key].overwritten, spans):
                elements[token] = FileSpan(self._path(self._archive.files[file]), offset, size)
        apply_updates(
            baseline,
            [update for group in updates.values() for update in group if update.token not in untouched],
            {token: stored for token, stored in elements.items() if token not in untouched},
        )
        move_new_tensors(values, baseline.tokens)
        if updates and self.summary.hook_id >= 0 and baseline.memories:
            tensors.reserve_hook_ids(self.summary.hook_id)

    def copies(self, names: Iterable[str], user_namespace: Any, as_globals: bool = False) -> Loaded:
        """Returns these variables as the job left them, as new objects of the kernel's own classes.

        With `as_globals` they are also bound in `user_namespace`, which the cell's functions then read.
        """
        with _shipped_modules_importable(self._bundle):
            return self._copies(list(names), user_namespace, as_globals)

    def _copies(self, names: list[str], user_namespace: Any, as_globals: bool) -> Loaded:
        summary = self.summary
        streams = {summary.assigned.get(name) for name in names}
        streams.update(summary.groups[key].stream for key in summary.groups_of(names))
        needed = [*names, *(name for stream in streams for name in summary.reads.get(stream or "", ()))]
        receiver = _CopyReceiver(self._bundle, user_namespace, summary.bound)
        groups = summary.groups_of(needed)
        if groups or any(name in summary.unchanged for name in needed):
            receiver.load_shipped()
        if as_globals:
            receiver.load_shipped()
            shipped, receiver.namespace = receiver.namespace, user_namespace
            wanted = (
                name for name in needed if name in shipped and (name in names or name not in user_namespace)
            )
            user_namespace.update({name: shipped[name] for name in wanted})
        loaded = self.load(needed, groups, receiver)
        available = {*summary.assigned, *summary.unchanged}
        found = {name: receiver.namespace[name] for name in names if name in available}
        updates = {key: loaded.updates[key] for key in groups if key in loaded.updates}
        self.apply(receiver.baseline, updates, found.values())
        problems = {name: why for name, why in summary.problems.items() if name in names}
        for name, value in found.items():
            failed = (loaded.problems.get(key) for key in (name, *summary.groups_of([name])))
            error = receiver.error_in(value)
            if why := next(filter(None, failed), error and explain(name, error)):
                problems.setdefault(name, why)
        return Loaded(found, {}, problems)

    @functools.cached_property
    def _archive(self) -> Archive:
        index = (self._folder / INDEX).read_bytes()
        return Archive(index, lambda name: mapped(self._path(name)), borrow=False)

    def _path(self, name: str) -> Path:
        return (self._bundle if "/" in name else self._folder) / name


@contextmanager
def _shipped_modules_importable(bundle: Path) -> Iterator[None]:
    """Lets the bundle supply those of the user's modules that this process can't find."""
    folders = [str(bundle / "files" / each) for each in read_manifest(bundle)["path"]]
    writes_none, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    sys.path += folders
    try:
        yield
    finally:
        sys.path[:] = [each for each in sys.path if each not in folders]
        sys.dont_write_bytecode = writes_none


def _missing(tokens: Iterable[Token], receiver: TolerantReceiver) -> Exception | None:
    try:
        errors = (receiver.broken.get(id(receiver.look_up(token))) for token in tokens)
        return next((each[1] for each in errors if each), None)
    except Exception as error:
        return error


class KernelReceiver(TolerantReceiver):
    """Resolves tokens to the kernel's own objects."""

    def __init__(self, namespace: dict[str, Any], bundle: Path, baseline: Baseline) -> None:
        super().__init__(namespace, bundle)
        self.baseline = baseline

    def look_up(self, token: Token) -> Any:
        if isinstance(token, str) and (name := module_objects.module_of(token)) not in self.baseline.modules:
            importlib.import_module(name)  # the job imported this module before the kernel did
            self.baseline.add_module(name)
        return self.baseline.objects[token]


class _CopyReceiver(TolerantReceiver):
    """Resolves tokens to a new copy of what was shipped, and changes nothing of the kernel's."""

    def __init__(self, bundle: Path, user_namespace: Mapping[str, Any], bound: Iterable[int]) -> None:
        super().__init__(new_namespace(), bundle)
        self.baseline = Baseline({})
        self._user_namespace, self._bound = user_namespace, set(bound)
        self._copied: dict[int, Any] = {}
        self._in_modules: dict[str, Any] = {}
        self._has_shipped = False

    def load_shipped(self) -> None:
        values = self.bundle / VALUES
        if self._has_shipped or not values.is_dir():
            return
        self._has_shipped, jobs_own, postponed = True, dict(self.namespace), self.postponed
        self.postponed = []
        self.load(archive := Archive.open(values, borrow=False), VALUES)
        memo = archive.unpickler.memo.copy()
        self.namespace.update(jobs_own)
        self.postponed, shipped = postponed, Shipped.read(values)
        self.baseline.fixed.update(shipped.fixed)
        for token in shipped.tokens:
            self._add(token, memo[token])

    def look_up(self, token: Token) -> Any:
        self.load_shipped()
        if isinstance(token, str) and token not in self.baseline.objects:
            if token not in self._in_modules:
                name = importlib.import_module(module_objects.module_of(token)).__name__
                self._in_modules.update(module_objects.objects_in(name))
            self._add(token, self.own_part(self._in_modules[token]))
        return self.baseline.objects[token]

    def own_definition(self, token: int | None, name: str) -> Any:
        if token is None:
            return None
        bound_name = name if token in self._bound else None
        found = kernels_definition(self.bundle, self._user_namespace, token, bound_name)
        self.borrowed.add(id(found))
        return found

    def file_to_copy(self, path: str) -> str:
        """Returns the path of the bundle's copy of the file, or `path` if the bundle has none."""
        cwd = read_manifest(self.bundle)["cwd"]
        shipped = self.bundle / "files" / cwd / os.path.relpath(path, self.workdir)
        return str(shipped) if shipped.is_file() else path

    def own_part(self, part: Any) -> Any:
        with suppress(Exception):  # some objects can't be copied, such as one that holds a lock
            if not is_code(part) and type(part) is not object:
                return copy.deepcopy(part, self._copied)
        self.borrowed.add(id(part))
        return part

    def _add(self, token: Token, value: Any) -> None:
        self.baseline.objects[token] = value
        self.baseline.tokens.setdefault(id(value), token)
        if id(value) in self.borrowed:
            self.baseline.fixed.add(token)
