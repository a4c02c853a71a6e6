"""Finds the objects that a model's call could change, its *holders*, and saves and restores them."""

from __future__ import annotations

import collections
import functools
import random
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from types import BuiltinMethodType, CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch

from ...graph.source import global_names
from ..callers import is_users_scope
from .lazy import LazyTensor

_MOST_ITEMS = 10_000  # a larger container holds data, and its items are not searched
_MOST_ARRAY_BYTES = 8 << 20  # of all NumPy arrays together, since each trial copies them
_SEQUENCES = (list, set, collections.deque)


class _Missing:
    """Stands for the value of an entry that does not exist."""

    __slots__ = ()


MISSING = _Missing()


class Entry(NamedTuple):
    """Names an attribute, a global or an item of a dictionary."""

    holder: dict[Any, Any]
    key: Any

    def get(self) -> Any:
        return self.holder.get(self.key, MISSING)

    def set(self, value: Any) -> None:
        if value is MISSING:
            self.holder.pop(self.key, None)
        else:
            self.holder[self.key] = value

    @property
    def identity(self) -> tuple[int, Any]:
        return id(self.holder), self.key


class Reachable:
    """Lists the holders, entries and modules that some objects lead to, also through the user's code."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.holders: dict[int, Any] = {}
        self.entries: list[Entry] = []
        self.modules: list[Any] = []
        self._array_bytes = 0
        seen: dict[int, Any] = {}
        pending = list(roots)[::-1]
        while pending:
            value = pending.pop()
            if id(value) not in seen and not isinstance(value, (str, int, float, LazyTensor, type(None))):
                seen[id(value)] = value
                pending += list(self._visit(value))[::-1]

    def _visit(self, value: Any) -> Iterator[Any]:
        """Records a value if it is a holder, and yields the values that it refers to."""
        if isinstance(value, (dict, *_SEQUENCES, CellType, torch.Tensor)) or _is_generator(value):
            self.holders[id(value)] = value
        if isinstance(value, (dict, tuple, *_SEQUENCES)):
            if len(value) <= _MOST_ITEMS:
                self.entries += [Entry(value, key) for key in value] if isinstance(value, dict) else []
                yield from value.values() if isinstance(value, dict) else value
        elif isinstance(value, CellType):
            yield _contents(value)[0]
        elif isinstance(value, FunctionType):
            yield from self._visit_function(value)
        elif isinstance(value, BuiltinMethodType):
            yield value.__self__
        elif isinstance(value, ModuleType):
            if is_users_scope(vars(value)):
                self.holders[id(vars(value))] = vars(value)
        elif _is_array(value):
            if value.flags.writeable and self._array_bytes + value.nbytes <= _MOST_ARRAY_BYTES:
                self._array_bytes += value.nbytes
                self.holders[id(value)] = value
        elif isinstance(value, MethodType):
            yield from (value.__func__, value.__self__)
            if not isinstance(value.__self__, type):
                yield getattr(value.__self__, "__dict__", None)
        elif isinstance(value, functools.partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, (staticmethod, classmethod, property)):
            yield value.fget if isinstance(value, property) else value.__func__
        elif isinstance(value, type):
            if _is_users_class(value):
                self.holders[id(value)] = value
                yield from (*vars(value).values(), *value.__bases__)
        elif isinstance(value, (torch.nn.Module, SimpleNamespace, Namespace)) or _is_users_class(type(value)):
            self.modules += [value] if isinstance(value, torch.nn.Module) else []
            yield from (getattr(value, "__dict__", None), type(value))

    def _visit_function(self, function: FunctionType) -> Iterator[Any]:
        yield from function.__closure__ or ()
        if is_users_scope(names := function.__globals__):
            self.holders[id(names)] = names
            yield from (function.__defaults__, function.__kwdefaults__, vars(function))
            used = global_names(function.__code__)
            for name in dict.fromkeys(used.read + used.written):
                self.entries.append(Entry(names, name))
                yield names.get(name)


class SavedContents:
    """Remembers what some holders contain. A tensor's elements are copied only by `copy_elements`."""

    def __init__(self, holders: Iterable[Any]) -> None:
        self._saved = [(holder, _contents(holder)) for holder in holders]
        self._elements: dict[int, Any] = {}

    def copy_elements(self, tensors: Iterable[Any]) -> None:
        for tensor in tensors:
            if id(tensor) not in self._elements and has_elements(tensor):
                self._elements[id(tensor)] = tensor.detach().clone()

    def changes(self) -> dict[int, tuple[Any, Any]]:
        """Returns by id each holder that has changed, with what is new in it."""
        found = {id(holder): (holder, self._change(holder, old)) for holder, old in self._saved}
        return {key: pair for key, pair in found.items() if pair[1] is not None}

    def restore(self) -> None:
        for holder, _ in self.changes().values():
            old = next(contents for each, contents in self._saved if each is holder)
            if isinstance(holder, torch.Tensor) and id(holder) in self._elements:
                old.copy_(self._elements[id(holder)])
            _put(holder, old)

    def _change(self, holder: Any, old: Any) -> Any:
        """Returns what is new in a holder since it contained `old`, or None if nothing is."""
        new = _contents(holder)
        if isinstance(holder, torch.Tensor):
            if not has_elements(holder):
                return None
            elements = self._elements.get(id(holder))
            is_same = new.data_ptr() == old.data_ptr() and (elements is None or torch.equal(elements, new))
            return None if is_same else new.clone()
        if _is_array(holder):
            return None if new.tobytes() == old.tobytes() else new.tobytes()
        if _is_generator(holder):
            return None if _as_text(new) == _as_text(old) else _as_text(new)
        if len(new) == len(old) and all(old.get(key, MISSING) is value for key, value in new.items()):
            return None
        keys = [*new, *(key for key in old if key not in new)]
        return {
            key: new.get(key, MISSING) for key in keys if old.get(key, MISSING) is not new.get(key, MISSING)
        }


def global_holders() -> list[Any]:
    """Returns what any call can change: the global generators, and all that global module hooks reach."""
    numpy, torchs = sys.modules.get("numpy.random"), vars(torch.nn.modules.module)
    hooks = [torchs.get(name) for name in ("_global_forward_hooks", "_global_forward_pre_hooks")]
    generators = [vars(random)["_inst"], numpy and numpy.mtrand._rand]
    return list(Reachable([*generators, *hooks]).holders.values())


def has_elements(tensor: Any) -> bool:
    """Tells whether a tensor is an ordinary one, with memory of its own."""
    is_special = tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta
    return type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__ and not is_special


def _contents(holder: Any) -> Any:
    """Returns what a holder contains, in a form that `_put` can restore."""
    if isinstance(holder, torch.Tensor):
        return holder.data
    if isinstance(holder, (dict, type)):
        return dict(holder if isinstance(holder, dict) else vars(holder))
    if isinstance(holder, _SEQUENCES):
        return dict(enumerate(holder))
    if isinstance(holder, CellType):
        return {0: MISSING if holder == CellType() else holder.cell_contents}
    if _is_array(holder):
        return holder.copy()
    if isinstance(holder, random.Random):
        return holder.getstate()
    return holder.get_state() if hasattr(holder, "get_state") else holder.bit_generator.state


def _put(holder: Any, contents: Any) -> None:
    """Gives a holder the contents that `_contents` has returned."""
    if isinstance(holder, torch.Tensor):
        holder.data = contents
    elif isinstance(holder, dict):
        for key in [*holder, *contents]:
            if holder.get(key, MISSING) is not contents.get(key, MISSING):
                Entry(holder, key).set(contents.get(key, MISSING))
    elif isinstance(holder, type):
        for key, value in list(vars(holder).items()):
            if key not in contents:
                delattr(holder, key)
            elif value is not contents[key]:
                setattr(holder, key, contents[key])
    elif isinstance(holder, _SEQUENCES):
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(contents.values())
    elif isinstance(holder, CellType):
        holder.cell_contents = contents[0]
    elif _is_array(holder):
        holder[...] = contents
    elif isinstance(holder, random.Random):
        holder.setstate(contents)
    elif hasattr(holder, "set_state"):
        holder.set_state(contents)
    else:
        holder.bit_generator.state = contents


def _is_array(value: Any) -> bool:
    return type(value) is getattr(sys.modules.get("numpy"), "ndarray", None)


def _is_generator(value: Any) -> bool:
    numpy = sys.modules.get("numpy.random")
    kinds = (random.Random, torch.Generator, *((numpy.Generator, numpy.RandomState) if numpy else ()))
    return isinstance(value, kinds) and not isinstance(value, random.SystemRandom)


def _as_text(state: Any) -> str:
    parts = state if isinstance(state, tuple) else (state,)
    return repr([part.tolist() if hasattr(part, "tolist") else part for part in parts])


def _is_users_class(kind: type) -> bool:
    return is_users_scope(getattr(sys.modules.get(kind.__module__), "__dict__", {}))
