"""Finds the objects in which a model's call could leave a trace, and saves and restores their contents."""

from __future__ import annotations

import collections
import dis
import functools
import random
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from types import CellType, CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

import torch

from ...system.module_locations import is_local
from .lazy import LazyTensor

_MOST_ITEMS = 10_000  # a larger container holds data, and its items are not searched
_SEQUENCES = (list, set, collections.deque)


class _Missing:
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
    """Lists what some objects hold, and what the user's own code among them names."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.holders: dict[int, Any] = {}
        self.entries: list[Entry] = []
        self.modules: list[Any] = []
        seen: dict[int, Any] = {}
        pending = list(roots)[::-1]
        while pending:
            value = pending.pop()
            if id(value) not in seen and not isinstance(value, (str, int, float, LazyTensor, type(None))):
                seen[id(value)] = value
                pending += list(self._visit(value))[::-1]

    def _visit(self, value: Any) -> Iterator[Any]:
        if isinstance(value, (dict, *_SEQUENCES, CellType, torch.Tensor)) or _is_generator(value):
            self.holders[id(value)] = value
        if isinstance(value, (dict, tuple, *_SEQUENCES)):
            if len(value) <= _MOST_ITEMS:
                self.entries += [Entry(value, key) for key in value] if isinstance(value, dict) else []
                yield from value.values() if isinstance(value, dict) else value
        elif isinstance(value, CellType):
            yield _contents(value)[0]
        elif isinstance(value, FunctionType):
            yield from value.__closure__ or ()
            if _is_users(value.__globals__):
                self.holders[id(value.__globals__)] = value.__globals__
                for name in _global_names(value.__code__):
                    self.entries.append(Entry(value.__globals__, name))
                    yield value.__globals__.get(name)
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
        new = _contents(holder)
        if isinstance(holder, torch.Tensor):
            if not has_elements(holder):
                return None
            elements = self._elements.get(id(holder))
            is_same = new.data_ptr() == old.data_ptr() and (elements is None or torch.equal(elements, new))
            return None if is_same else new.clone()
        if _is_generator(holder):
            return None if _as_text(new) == _as_text(old) else _as_text(new)
        if len(new) == len(old) and all(old.get(key, MISSING) is value for key, value in new.items()):
            return None
        keys = [*new, *(key for key in old if key not in new)]
        return {
            key: new.get(key, MISSING) for key in keys if old.get(key, MISSING) is not new.get(key, MISSING)
        }


def global_generators() -> list[Any]:
    numpy = sys.modules.get("numpy.random")
    return [vars(random)["_inst"], *([numpy.mtrand._rand] if numpy else [])]


def has_elements(tensor: Any) -> bool:
    """Tells whether a tensor is an ordinary one, with memory of its own."""
    is_special = tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta
    return type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__ and not is_special


def _contents(holder: Any) -> Any:
    if isinstance(holder, torch.Tensor):
        return holder.data
    if isinstance(holder, (dict, type)):
        return dict(holder if isinstance(holder, dict) else vars(holder))
    if isinstance(holder, _SEQUENCES):
        return dict(enumerate(holder))
    if isinstance(holder, CellType):
        return {0: MISSING if holder == CellType() else holder.cell_contents}
    if isinstance(holder, random.Random):
        return holder.getstate()
    return holder.get_state() if hasattr(holder, "get_state") else holder.bit_generator.state


def _put(holder: Any, contents: Any) -> None:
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
    elif isinstance(holder, random.Random):
        holder.setstate(contents)
    elif hasattr(holder, "set_state"):
        holder.set_state(contents)
    else:
        holder.bit_generator.state = contents


def _is_generator(value: Any) -> bool:
    numpy = sys.modules.get("numpy.random")
    kinds = (random.Random, torch.Generator, *((numpy.Generator, numpy.RandomState) if numpy else ()))
    return isinstance(value, kinds) and not isinstance(value, random.SystemRandom)


def _as_text(state: Any) -> str:
    parts = state if isinstance(state, tuple) else (state,)
    return repr([part.tolist() if hasattr(part, "tolist") else part for part in parts])


def _is_users(namespace: dict[str, Any]) -> bool:
    name = namespace.get("__name__")
    return name == "__main__" or _is_local(str(name), namespace.get("__file__") or "")


def _is_users_class(kind: type) -> bool:
    return _is_users(getattr(sys.modules.get(kind.__module__), "__dict__", {}))


_is_local = functools.cache(is_local)


@functools.lru_cache(maxsize=1024)
def _global_names(code: CodeType) -> tuple[str, ...]:
    own = [each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL")]
    inner = [name for each in code.co_consts if isinstance(each, CodeType) for name in _global_names(each)]
    return tuple(dict.fromkeys(own + inner))
