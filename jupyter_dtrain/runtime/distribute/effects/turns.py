"""Lets one rank make a call on behalf of several, while the others wait for its outcome."""

from __future__ import annotations

import contextlib
import pickle
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ...setup import rank_folders
from ...setup.rank_folders import Changes
from .. import callers, state
from ..failure import Failure, pickled
from . import places

if TYPE_CHECKING:
    from ..group import Group

# The shared files that were opened for writing, and that the writing rank may not have closed yet.
_open_writes: dict[str, Callable[[], Any]] = {}


class Turn:
    """Lets one rank, the `maker`, make a call for the others of its group."""

    def __init__(self, group: Group, key: object, purpose: str = "writes a file") -> None:
        """Waits for all ranks of the group. Of those that have the same `key`, the first makes the call."""
        self._group, self._purpose = group, purpose
        self._waits = not callers.is_interrupt()
        self.maker = self.exchange(key).index(key) if self._waits else 0
        self.is_mine = self.maker == group.rank

    def exchange(self, value: object = None) -> list[Any]:
        """Returns every rank's `value`. In an interrupt, it returns at once with only the maker's own."""
        if not self._waits:
            return [value if self.is_mine else None]
        return self._group.exchange(self._purpose, value)

    def take(self, call: Callable[[], Any], instead: Callable[[], Any] | None = None) -> Any:
        """Makes the call on one rank, whose error is raised on all.

        The other ranks return the result of `instead`, or else a copy of the call's result.
        """
        result, error = None, None
        # With `instead` all ranks do the same work, in which they may exchange data.
        with callers.as_one_call(), contextlib.nullcontext() if instead else state.local_work():
            try:
                result = call() if self.is_mine else instead and instead()
            except Exception as raised:
                error = raised
        own = (pickled(None if instead else result), error and Failure.of(error)) if self.is_mine else None
        copy, failure = self.exchange(own)[self.maker] or (None, None)
        if failure and not self.is_mine:
            raise failure.error()
        if error:
            raise error
        return result if self.is_mine or instead or not copy else pickle.loads(copy)


def once_on_machine(
    key: str, purpose: str, call: Callable[[], Any], instead: Callable[[], Any] | None = None
) -> Any:
    """Makes the call on one rank of this machine, and copies the changes to its folder into the others'."""
    own = places.own_folder
    turn = Turn(places.machine(), key.replace(f"{own}/", "\0"), purpose)
    with state.local_work():
        before = rank_folders.listing(own) if turn.is_mine else {}
    try:
        return turn.take(call, instead)
    finally:
        with state.local_work():
            changes = Changes.between(before, rank_folders.listing(own)) if turn.is_mine else None
            if (changes := turn.exchange(changes)[turn.maker]) and not turn.is_mine:
                rank_folders.apply(changes, places.folders[turn.maker], own)
        turn.exchange()


def note_open(place: str, file: object) -> None:
    """Notes that a shared file was opened for writing. `file` is its Python object, or a descriptor."""
    _open_writes[place] = (lambda: None) if isinstance(file, int) else weakref.ref(file)


def has_open_writes() -> bool:
    return bool(_open_writes)


def wait_for_writer(place: str) -> None:
    """Waits, before a read of a shared file, until the rank that writes it has reached this line too."""
    if place in _open_writes and callers.is_asked_for(by_any_library=True) and not callers.is_interrupt():
        group = places.sharers_of(place)
        written = [name for name in _open_writes if places.sharers_of(name) is group]
        still_open = [index for index, name in enumerate(written) if _is_open(_open_writes[name]())]
        # The garbage collector may have closed a file on only some of the ranks.
        kept = set().union(*group.exchange("reads a file", still_open))
        for index in set(range(len(written))) - kept:
            del _open_writes[written[index]]


def _is_open(file: Any) -> bool:
    with contextlib.suppress(ValueError):  # the file was detached
        return not getattr(file, "closed", not file)
    return False
