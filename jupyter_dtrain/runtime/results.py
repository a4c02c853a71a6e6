"""Brings values back from rank 0, as instances of the kernel's own classes."""

from __future__ import annotations

import builtins
import json
import weakref
from collections.abc import Container, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from .graph.archive import INDEX, Archive, Layout
from .graph.blame import Secrets, path_of
from .graph.parts import RECEIVER, Invoke, Receiver, Reduction, itself
from .graph.pickler import Record
from .graph.reducers import REDUCERS, Reducer
from .graph.sender import Sender
from .graph.survey import Survey
from .loader import MANIFEST, VALUES

_PROBLEMS = "problems.json"
_TOGETHER = "<all>"

_originals: dict[str, list[weakref.ref[Any]]] = {}  # the definitions that this process shipped, by digest


class Results(NamedTuple):
    values: dict[str, Any]
    problems: dict[str, str]


def _unwrap(attribute: str) -> Reducer:
    def reducer(sender: Sender, wrapper: Any) -> Reduction:
        return itself, (getattr(wrapper, attribute),)

    return reducer


class JobSender(Sender):
    """Sends only a token for each class and function that came from the kernel."""

    reducers: ClassVar[dict[str, Reducer]] = {
        **REDUCERS,
        "torch.DistributedDataParallel": _unwrap("module"),
        "torch.OptimizedModule": _unwrap("_orig_mod"),
    }

    def __init__(self, receiver: Receiver, bound: Container[int]) -> None:
        super().__init__(receiver.namespace, receiver.home)
        for token, definition in receiver.definitions.items():
            name = definition.__qualname__ if token in bound else None
            self.replace(definition, Invoke(_original, RECEIVER, token, name))


def save_results(
    folder: Path, names: Sequence[str], sender: JobSender, secrets: Mapping[str, str]
) -> dict[str, str]:
    """Write the values together, which keeps their aliases, and each alone, in case another won't load."""
    streams: dict[str, list[Record]] = {}
    problems: dict[str, str] = {}
    guard, together = Secrets(secrets), Survey(sender)
    for name in names:
        if name not in sender.namespace:
            problems[name] = f"`{name}` was not defined on rank 0 when the job ended."
            continue
        survey = Survey(sender)
        survey.add(name, sender.namespace[name])
        if problem := _problem_with(name, survey, guard):
            problems[name] = problem
        else:
            streams[name] = _dump(survey, guard)
    if len(streams) > 1:
        for name in streams:
            together.add(name, sender.namespace[name])
        streams[_TOGETHER] = _dump(together, guard)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _PROBLEMS).write_text(json.dumps(problems), encoding="utf-8")
    Layout(streams).write(folder)
    return problems


def _problem_with(name: str, survey: Survey, guard: Secrets) -> str | None:
    value, record, *_ = survey.entries[name]
    for culprit, fault in record.faults:
        is_sharded = "sharded" in fault.what
        fix = (
            fault.fix
            if is_sharded
            else "Remove it before the cell ends, or pull only the parts that you need."
        )
        return f"`{path_of(name, value, culprit)}` is {fault.what}. {fix}"
    if found := guard.in_record(record, name, value):
        return f"`{found[1]}` holds the secret {found[0]}. Remove it before the cell ends."
    return None


def _dump(survey: Survey, guard: Secrets) -> list[Record]:
    """Of the globals that the cell's own functions read, those that can't travel are left out."""
    entries = survey.entries
    return survey.dump(
        name for name in survey.sound() if not guard.in_record(entries[name].record, name, None)
    )


def remember_definitions(digest: str, definitions: Iterable[Any]) -> None:
    """Note the classes and functions that went into a bundle, in the order of their tokens."""
    _originals[digest] = [weakref.ref(definition) for definition in definitions]


def load_results(folder: Path, bundle: Path, namespace: Mapping[str, Any]) -> Results:
    """The values that a job saved in `folder`. Nothing in `namespace` is changed."""
    if not (folder / INDEX).exists():
        return Results({}, {})
    problems = json.loads((folder / _PROBLEMS).read_text(encoding="utf-8"))
    archive, kernel = Archive.open(folder, borrow=False), _Kernel(namespace, bundle)
    names = [name for name in archive.streams if name != _TOGETHER]
    if _TOGETHER in archive.streams:
        try:
            loaded = kernel.load(archive, _TOGETHER)
            return Results({name: loaded[name] for name in names}, problems)
        except Exception:  # one by one, to find out which
            archive = Archive.open(folder, borrow=False)
    values = {}
    for name in names:
        try:
            values[name] = kernel.load(archive, name)[name]
        except Exception as error:
            fix = (
                f" Install {error.name} here, then pull again."
                if isinstance(error, ModuleNotFoundError)
                else ""
            )
            problems[name] = (
                f"`{name}` can't be loaded in this process ({type(error).__name__}: {error}).{fix}"
            )
    return Results(values, problems)


class _Kernel(Receiver):
    """Code that the job defined gets globals of its own, so that it reads the job's values, not ours."""

    def __init__(self, user_namespace: Mapping[str, Any], bundle: Path) -> None:
        super().__init__({}, bundle)
        self._user_namespace = user_namespace

    def load(self, archive: Archive, stream: str) -> dict[str, Any]:
        self.namespace, self.postponed = _new_namespace(), []
        for name, value in archive.load(stream, self):
            self.namespace[name] = value
        return self.namespace

    def original(self, token: int, name: str | None) -> Any:
        """The very object that was shipped; in a new kernel its namesake, or else the bundle's copy."""
        digest = json.loads((self.bundle / MANIFEST).read_text(encoding="utf-8"))["digest"]
        if digest in _originals and (shipped := _originals[digest][token]()) is not None:
            return shipped
        namesake = self._user_namespace.get(name or "")
        if name and getattr(namesake, "__qualname__", None) == name:
            return namesake
        if not self.definitions:
            copy = Receiver(_new_namespace(), self.bundle)
            copy.changes_modules = False
            for key, value in Archive.open(self.bundle / VALUES).load(VALUES, copy):
                copy.namespace[key] = value
            self.definitions = copy.definitions
        return self.definitions[token]


def _new_namespace() -> dict[str, Any]:
    return {"__name__": "__main__", "__builtins__": builtins}


def _original(kernel: _Kernel, token: int, name: str | None) -> Any:
    return kernel.original(token, name)
