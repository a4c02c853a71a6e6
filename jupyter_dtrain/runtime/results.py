"""Loads a separate copy of a job's variables, as instances of the kernel's own classes."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .changes.reader import SavedChanges, kernels_definition, new_namespace
from .changes.summary import FORMAT_1, Summary, folder_of
from .changes.tolerant_loading import explain
from .graph.archive import INDEX, Archive
from .graph.reduction import Receiver
from .protocol.manifest import VALUES, read_manifest

_ALL_STREAM = "<all>"


class Results(NamedTuple):
    values: dict[str, Any]
    problems: dict[str, str]


def load_results(
    folder: Path,
    bundle: Path,
    namespace: Mapping[str, Any],
    names: Sequence[str] | None = None,
    rank: int = 0,
) -> Results:
    """Returns a rank's variables in `names`: by default those that --pull named, or else all that changed.

    Nothing in `namespace` is changed.
    """
    if summary := Summary.read(folder_of(folder, rank)):
        if names is None:
            names = read_manifest(bundle)["pull"] or summary.changed
        values, _, problems = SavedChanges(folder, bundle, summary, rank).copies(names, namespace)
        return Results({name: value for name, value in values.items() if name not in problems}, problems)
    if not rank and (folder / FORMAT_1).exists() and (folder / INDEX).exists():
        return _load_format_1(folder, _Format1Receiver(namespace, bundle))
    return Results({}, {})


def _load_format_1(folder: Path, receiver: _Format1Receiver) -> Results:
    """Loads results of format 1, which hold whole variables: all in one stream, and each in its own."""
    problems = json.loads((folder / FORMAT_1).read_text(encoding="utf-8"))
    archive = Archive.open(folder, borrow=False)
    names = [name for name in archive.streams if name != _ALL_STREAM]
    if _ALL_STREAM in archive.streams:
        try:
            loaded = receiver.load(archive, _ALL_STREAM)
            return Results({name: loaded[name] for name in names}, problems)
        except Exception:  # load the variables one by one, to find out which fails
            archive = Archive.open(folder, borrow=False)
    values = {}
    for name in names:
        try:
            values[name] = receiver.load(archive, name)[name]
        except Exception as error:
            problems[name] = explain(name, error)
    return Results(values, problems)


class _Format1Receiver(Receiver):
    """Gives the job's code globals of its own, so that it reads the job's values, not the kernel's."""

    def __init__(self, user_namespace: Mapping[str, Any], bundle: Path) -> None:
        super().__init__({}, bundle)
        self.user_namespace = user_namespace

    def load(self, archive: Archive, stream: str) -> dict[str, Any]:
        self.namespace, self.postponed = new_namespace(), []
        return archive.load(stream, self)


def _original(receiver: _Format1Receiver, token: int, name: str | None) -> Any:
    """Returns a class or function that came from the kernel. Results of format 1 call it by this name."""
    if (own := kernels_definition(receiver.bundle, receiver.user_namespace, token, name)) is not None:
        return own
    if not receiver.definitions:
        copy = Receiver(new_namespace(), receiver.bundle)
        copy.changes_modules = False
        Archive.open(receiver.bundle / VALUES).load(VALUES, copy)
        receiver.definitions = copy.definitions
    return receiver.definitions[token]
