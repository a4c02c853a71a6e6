"""Follows values to the globals that their code reads, then dumps them all in an order that loads."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from .blame import reachable
from .parts import Early
from .pickler import Pickler, Record
from .sender import Sender

_SIMPLE = (ModuleType, int, float, str, bytes, type(None))
_MOST_INSPECTED = 300


class Entry(NamedTuple):
    value: Any
    record: Record
    why: tuple[str, ...]  # the chain of readers, nearest first


class Survey:
    def __init__(self, sender: Sender) -> None:
        self.entries: dict[str, Entry] = {}
        self._sender, self.pickler = sender, Pickler(sender)

    def add(
        self, name: str, value: object, why: tuple[str, ...] = (), follow: Callable[[str], bool] = bool
    ) -> None:
        """Add a value and the globals that it needs, where `follow` agrees."""
        namespace = self._sender.namespace
        pending = [(name, value, why)]
        while pending:
            name, value, why = pending.pop()
            if name in self.entries:
                continue
            record = self.pickler.record(name, value)
            self.entries[name] = Entry(value, record, why)
            if record.faults:  # its half-dumped objects would pass for sound in the next value
                self.pickler = Pickler(self._sender)
            reads, self._sender.reads = self._sender.reads, []
            for read, reader in reversed(reads):
                if read in namespace and follow(read) and not read.endswith("__"):
                    chain = (reader,) if reader == f"{name}()" else (reader, name) if reader else (name,)
                    pending.append((read, namespace[read], (*chain, *why)))

    def sound(self) -> list[str]:
        return [name for name, entry in self.entries.items() if not entry.record.faults]

    def dump(self, names: Iterable[str] | None = None) -> list[Record]:
        """The sound values as one stream. Loading an instance may run its code, so instances come last."""
        wanted = set(self.sound() if names is None else names)
        order = sorted((name for name in self.entries if name in wanted), key=self._turn)
        if order == list(self.entries):
            return [entry.record for entry in self.entries.values()]
        self.pickler = Pickler(self._sender)
        records = [self.pickler.record(name, self.entries[name].value) for name in order]
        self._sender.reads.clear()
        return records

    def _turn(self, name: str) -> tuple[int, int]:
        value, _, why = self.entries[name]
        turn = turn_to_load(value)
        return turn, -len(why) if turn else 0


def turn_to_load(value: object) -> int:
    """Ranks a value by how much of the others its loading may need."""
    if type(value) is Early:
        return -1
    if issubclass(type(value), _SIMPLE):
        return 0
    if any(map(_is_notebook_instance, reachable(value, _MOST_INSPECTED))):
        return 3
    return 1 if issubclass(type(value), (FunctionType, type)) else 2


def _is_notebook_instance(value: object) -> bool:
    return type(value).__module__ == "__main__" and not issubclass(type(value), type)
