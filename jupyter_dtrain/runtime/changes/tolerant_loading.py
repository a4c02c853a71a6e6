"""Loads a stream so that one value's failure, as for a missing library, does not lose the others."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator
from typing import Any

from ..graph.archive import Archive, UnpicklerHooks
from ..graph.reduction import Receiver
from ..graph.walking import walk
from .shards.joining import MissingShards, ShardReader

# The pickle opcodes that can run other code, and how many stack items each pops. Each pushes one.
_OPERANDS = {
    **dict.fromkeys([pickle.REDUCE, pickle.NEWOBJ, pickle.STACK_GLOBAL, pickle.BUILD], 2),
    pickle.NEWOBJ_EX: 3,
    pickle.BINPERSID: 1,
}
_ADD_ITEMS = (pickle.APPEND, pickle.APPENDS, pickle.SETITEM, pickle.SETITEMS, pickle.ADDITEMS)


class TolerantReceiver(Receiver):
    """Loads values without changing this process's modules, and records the objects that fail."""

    shards: ShardReader

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.changes_modules = False
        self.borrowed: set[int] = set()  # ids of this process's own objects, which must not be changed
        self.broken: dict[int, tuple[object, Exception]] = {}  # objects that are missing or half made

    def load(self, archive: Archive, stream: str) -> dict[str, Any]:
        try:
            return archive.load(stream, self, _Unpickler)
        except (OSError, EOFError, pickle.UnpicklingError):
            raise
        except Exception:  # retry with the slow unpickler, which continues after an error
            self.postponed = []
            return archive.load(stream, self, _TolerantUnpickler)

    def error_in(self, value: object) -> Exception | None:
        """Returns the error that kept part of the value from loading, or None."""
        parts = walk([value]) if self.broken else {}
        return next((error for key, (_, error) in self.broken.items() if key in parts), None)


def explain(name: str, error: Exception) -> str:
    if isinstance(error, MissingShards):
        return f"`{name}` {error}."
    fix = f" Install {error.name} here, then pull again." if isinstance(error, ModuleNotFoundError) else ""
    return f"`{name}` can't be loaded in this process ({type(error).__name__}: {error}).{fix}"


class _SkipsBorrowed(UnpicklerHooks):
    """Skips the steps that would overwrite a class or function that the receiver already had."""

    receiver: TolerantReceiver

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if type(found) is not type(explain) or "fills_definition" not in vars(found):
            return found
        return lambda target, *rest: None if id(target) in self.receiver.borrowed else found(target, *rest)


class _Unpickler(_SkipsBorrowed, pickle.Unpickler):
    pass


class _Missing:
    """Takes the place of an object that failed to load."""


def _tolerant_of_items(opcode: bytes) -> Callable[[Any], None]:
    def step(self: Any) -> None:
        try:
            pickle._Unpickler.dispatch[opcode[0]](self)
        except Exception as error:  # the items are off the stack by now
            self.receiver.broken.setdefault(id(self.stack[-1]), (self.stack[-1], error))

    return step


def _tolerant(opcode: bytes) -> Callable[[Any], None]:
    def step(self: Any) -> None:
        depth, broken = len(self.stack) - _OPERANDS[opcode], self.receiver.broken
        operands = self.stack[depth:]
        causes = (broken[id(each)][1] for each in _flattened(operands) if id(each) in broken)
        try:
            if cause := next(causes, None):
                raise cause
            pickle._Unpickler.dispatch[opcode[0]](self)
        except Exception as error:
            self.stack[depth:] = [operands[0] if opcode == pickle.BUILD else _Missing()]
            broken[id(self.stack[-1])] = self.stack[-1], error
            # The failed call may have been meant to fill in the object below it, which is then broken too.
            if opcode == pickle.REDUCE and depth and self.stack[depth - 1] is (*operands[1], None)[0]:
                broken[id(operands[1][0])] = operands[1][0], error

    return step


def _flattened(operands: list[Any]) -> Iterator[Any]:
    for operand in operands:
        yield from operand if type(operand) is tuple else (operand,)


class _TolerantUnpickler(_SkipsBorrowed, pickle._Unpickler):
    dispatch = {  # noqa: RUF012
        **pickle._Unpickler.dispatch,
        **{opcode[0]: _tolerant(opcode) for opcode in _OPERANDS},
        **{opcode[0]: _tolerant_of_items(opcode) for opcode in _ADD_ITEMS},
    }
