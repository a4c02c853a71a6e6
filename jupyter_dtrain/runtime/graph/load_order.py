"""Pickles values and the globals that their code reads, in an order in which they can be loaded."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from .pickler import PickledValue, Pickler
from .reducers.class_statements import is_built_by_library
from .reduction import Early
from .sender import Sender
from .value_paths import chain_to, reachable

_SIMPLE = (ModuleType, int, float, str, bytes, type(None))
_MAX_INSPECTED = 300


class NamedValue(NamedTuple):
    value: Any
    record: PickledValue
    why: tuple[str, ...]  # the chain of functions and variables that need the value, nearest first


class ValueSet:
    """Collects named values together with the globals that they need."""

    def __init__(self, sender: Sender) -> None:
        self.entries: dict[str, NamedValue] = {}
        self._sender, self.pickler = sender, Pickler(sender)
        self._is_one_stream = True

    def add(
        self, name: str, value: object, why: tuple[str, ...] = (), follow: Callable[[str], bool] = bool
    ) -> None:
        """Adds a value, and each global that it needs for which `follow` is true."""
        namespace = self._sender.namespace
        pending = [(name, value, why)]
        while pending:
            name, value, why = pending.pop()
            if name in self.entries:
                continue
            record = self._record(name, value)
            self.entries[name] = NamedValue(value, record, why)
            reads, self._sender.reads = self._sender.reads, []
            for read, reader in reversed(reads):
                if read in namespace and follow(read) and not read.endswith("__"):
                    chain = (reader,) if reader == f"{name}()" else (reader, name) if reader else (name,)
                    pending.append((read, namespace[read], (*chain, *why)))

    def dump(self, names: Iterable[str] | None = None) -> list[PickledValue]:
        """Pickles the values as one stream. Instances come last, since loading one may run its code."""
        picklable = (name for name, entry in self.entries.items() if not entry.record.faults)
        wanted = set(picklable if names is None else names)
        order = sorted((name for name in self.entries if name in wanted), key=self._priority)
        if order == list(self.entries) and self._is_one_stream:
            return [entry.record for entry in self.entries.values()]
        self.pickler = Pickler(self._sender)
        records = [self.pickler.record(name, self.entries[name].value) for name in order]
        self._sender.reads.clear()
        return records

    def _record(self, name: str, value: object) -> PickledValue:
        """Pickles a value. If a library-built class is at fault, retries with the class's statement."""
        while (record := self.pickler.record(name, value)).faults:
            # Start a new pickler, or the next value would refer to the half-pickled objects.
            self.pickler, self._is_one_stream = Pickler(self._sender), False
            known = self._sender.by_statement
            built = (cls for culprit, _ in record.faults for cls in self._built_classes(value, culprit))
            if (cls := next((cls for cls in built if cls not in known), None)) is None:
                break
            known[cls] = len(known)
        return record

    def _built_classes(self, value: object, culprit: object) -> Iterator[type]:
        chain = chain_to(value, lambda each: each is culprit)
        for (_, holder), (step, _) in zip(chain, chain[1:]):
            is_the_notebooks = isinstance(holder, type) and holder.__module__ == "__main__"
            is_own = step[1:] in vars(holder) if is_the_notebooks else False
            if is_own and is_built_by_library(self._sender, holder, step[1:]):
                yield holder

    def _priority(self, name: str) -> tuple[int, int]:
        value, _, why = self.entries[name]
        turn = load_priority(value)
        return turn, -len(why) if turn else 0


def load_priority(value: object) -> int:
    """Returns a sort key that puts a value after those that loading it may need."""
    if type(value) is Early:
        return -1
    if issubclass(type(value), _SIMPLE):
        return 0
    if any(map(_is_notebook_instance, reachable(value, _MAX_INSPECTED))):
        return 3
    return 1 if issubclass(type(value), (FunctionType, type)) else 2


def _is_notebook_instance(value: object) -> bool:
    return type(value).__module__ == "__main__" and not issubclass(type(value), type)
