"""Pickles named values into one stream, so that they keep sharing their objects."""

from __future__ import annotations

import enum
import pickle
import sys
import warnings
from collections import ChainMap
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import FunctionType
from typing import Any

from ..protocol.output_paths import OUTPUT_NAME
from . import gymnasium_envs
from .introspection import find_by_kind, importable
from .memory import Extent
from .rebasing import NO_WORKDIR
from .reducers.instances import reduce_instance
from .reducers.libraries import sentinel_name
from .reducers.table import REDUCERS
from .reduction import RECEIVER, Invoke, Receiver, Reduction, Unsendable, gc_paused, itself, look_up
from .sender import Sender
from .sets import SETS
from .walking import SCALARS

_REDUCERS = {**REDUCERS, **dict.fromkeys(gymnasium_envs.KINDS, gymnasium_envs.reduce_environment)}
_MAX_RECURSION = 10_000  # the C stack is sure to hold this many levels
_LONG_LIST = 1000
_WATCHED = {str, dict, list, tuple, *SETS}
_MAX_FAULTS = 5  # the most faults that are reported for one value


class PickledValue:
    """Holds the bytes and array memory of one named value in a stream."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.pickled: list[Any] = []  # bytes-like pieces; a large bytes value is not copied
        self.extents: list[Extent] = []
        self.faults: list[tuple[object, Unsendable]] = []  # if there are any, the stream can't be loaded

    @property
    def size(self) -> int:
        return sum(map(len, self.pickled)) + sum((extent.compact or extent).size for extent in self.extents)


class Pickler(pickle.Pickler):
    """Pickles values with the reducers, and sets the memory of arrays aside."""

    def __init__(self, sender: Sender) -> None:
        self._sender, self._stand_ins, self._workdir = sender, sender.stand_ins, sender.workdir
        self._output = _Output()
        super().__init__(self._output, protocol=5, buffer_callback=self._output.add_buffer)

    def record(self, name: str, value: object) -> PickledValue:
        """Pickles one more value. What can't be pickled is listed in its `faults`, and raises nothing."""
        record = self._output.record = PickledValue(name)
        self._sender.holder = name
        try:
            with _safe_recursion(), gc_paused(), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                self.dump(value)
        except RecursionError:
            fault = Unsendable("nested too deeply", "Flatten it, or build it inside the cell.")
            record.faults.append((value, fault))
        except Exception as error:
            record.faults.append((value, _unpicklable(value, error)))
        return record

    def reducer_override(self, value: Any) -> Reduction:
        if type(value) is Extent:
            return itself, (self._output.placeholder(value),)
        try:
            reduction = self._sender.intercept(value)
            if reduction is NotImplemented:
                reduction = _reduce(self._sender, value)
            self._sender.sets.note_state(value, reduction)
            return reduction
        except RecursionError:
            raise
        except Exception as error:  # carry on, so that all faults are reported at once
            faults = self._output.record.faults
            if len(faults) < _MAX_FAULTS:
                faults.append((value, error if isinstance(error, Unsendable) else _unpicklable(value, error)))
            return tuple, ()

    def persistent_id(self, value: Any) -> object:
        """Swaps objects for stand-ins. Unlike `reducer_override`, it also sees the built-in containers."""
        if id(value) in self._stand_ins:
            return self._stand_ins[id(value)]
        if type(value) not in _WATCHED:
            return ... if value is RECEIVER else None
        self._sender.watch(value)
        if type(value) is str:
            stand_in = self._sender.rebase(value) if self._workdir in value else None
            return (self._sender.rebase_output(value) or stand_in) if OUTPUT_NAME in value else stand_in
        stand_in = self._sender.sets.stand_in(value) or _stand_in_for(value, self._workdir)
        return stand_in and self._sender.replace(value, stand_in)


class _Output:
    def __init__(self) -> None:
        self.record = PickledValue("")
        self._placeholders: dict[pickle.PickleBuffer, Extent] = {}

    def write(self, data: Any) -> None:
        self.record.pickled.append(data)

    def placeholder(self, extent: Extent) -> pickle.PickleBuffer:
        buffer = pickle.PickleBuffer(bytearray())
        self._placeholders[buffer] = extent
        return buffer

    def add_buffer(self, buffer: pickle.PickleBuffer) -> None:
        is_ours = buffer in self._placeholders
        self.record.extents.append(self._placeholders.pop(buffer) if is_ours else Extent.of(buffer.raw()))


def _reduce(sender: Sender, value: Any) -> Reduction:
    """Returns a value's reduction: by the reducer for its class, as an ordinary instance, or by its name."""
    cls = type(value)
    if cls not in sender.reducer_by_class:
        sender.reducer_by_class[cls] = find_by_kind(ChainMap(sender.reducers, _REDUCERS), cls)
    reducer = sender.reducer_by_class[cls]
    reduction = reducer(sender, value) if reducer else NotImplemented
    if reduction is not NotImplemented:
        return reduction
    if name := sentinel_name(value):
        sender.note_module(cls.__module__)
        sender.fixed.add(id(value))
        return look_up, (cls.__module__, name)
    if not issubclass(cls, (type, FunctionType)):
        reduction = reduce_instance(value)
        if not isinstance(reduction, str):
            return reduction
    # What is left travels by name, so the receiver must be able to import it.
    module = getattr(value, "__module__", None)
    if module is not None and not importable(module):
        raise Unsendable(
            f"a {cls.__name__} that only this process knows by name", "Create it inside the cell."
        )
    sender.note_module(module or cls.__module__)
    return reduction


def _stand_in_for(container: Any, workdir: str) -> object:
    """Returns a replacement for a container that pickle would write slowly or unreliably, or None."""
    cls = type(container)
    if cls is tuple or not container:
        return None
    if cls is list:  # without a call for each item, a long list pickles ten times faster
        is_flat = len(container) >= _LONG_LIST and set(map(type, container)) <= SCALARS
        flat = is_flat and pickle.dumps(container, 5)
        has_paths = flat and workdir != NO_WORKDIR and workdir.encode("utf-8", "surrogatepass") in flat
        return Invoke(pickle.loads, flat) if flat and not has_paths else None
    key = type(next(iter(container)))
    if cls is not dict and all(isinstance(item, (str, bytes, enum.Enum, tuple)) for item in container):
        # Sorted, since a set's order depends on the process's hash seed.
        items = sorted(container, key=repr) if set(map(type, container)) != {str} else sorted(container)
        return Invoke(frozenset, items) if cls is frozenset else Invoke(set).then(_refill, (RECEIVER, items))
    if key not in SCALARS and cls is not frozenset and hasattr(key.__hash__, "__code__"):
        return Invoke(cls).then(_refill, (RECEIVER, list(container.items() if cls is dict else container)))
    return None


def _refill(container: Any, state: tuple[Receiver, list[Any]]) -> None:
    """Fills a set or dict, or postpones that if a key in a cycle still lacks the attributes it hashes."""
    receiver, items = state
    try:
        container.update(items)
    except AttributeError:
        container.clear()
        receiver.postponed.append(partial(container.update, items))


def _unpicklable(value: object, error: Exception) -> Unsendable:
    reason = str(error).partition("\n")[0][:200] or type(error).__name__
    what = f"a {type(value).__name__} that can't be pickled ({reason})"
    return Unsendable(what, "Create it inside the cell.")


@contextmanager
def _safe_recursion() -> Iterator[None]:
    """Sets a recursion limit that allows long chains of objects, but can't overflow the C stack."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(_MAX_RECURSION)
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)
