"""Works out which variables hold each changed object, and which share objects with each other."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from types import FunctionType
from typing import Any

from ..graph.source import global_names
from ..graph.walking import CONTAINERS, is_code, walk
from .baseline import Baseline, Token
from .in_place.tensors import memory_of
from .sender import JobSender

_DETACHED = "<detached>"  # stands for the changed objects that no variable holds any more


class Holders:
    """Maps objects to the variables that hold them. Each set of variables is a bit mask, to save memory."""

    def __init__(
        self,
        roots: Mapping[str, list[Any]],
        baseline: Baseline,
        changed: Iterable[Token],
        sender: JobSender,
    ) -> None:
        self._baseline, self._sender = baseline, sender
        self._names: list[str] = []
        self._masks: dict[int, int] = {}
        self._objects: dict[int, Any] = {}
        for name, values in roots.items():
            self._add(name, values)
        changed_objects = (baseline.objects[token] for token in changed)
        self._add(_DETACHED, [value for value in changed_objects if id(value) not in self._masks])

    def of(self, token: Token) -> tuple[str, ...]:
        return self._named(self._masks.get(id(self._baseline.objects[token]), 0)) or (_DETACHED,)

    def sharing(self) -> list[tuple[str, ...]]:
        """Returns each set of variables that share a mutable object."""
        objects = self._objects
        masks = {mask for key, mask in self._masks.items() if mask & (mask - 1) and _is_data(objects[key])}
        return sorted(map(self._named, masks))

    def streams(self) -> tuple[dict[str, str], dict[str, set[str]]]:
        """Returns each variable's stream, and the globals that the new functions in each stream read.

        Variables that hold one new object must be in one stream, or it would arrive twice.
        """
        namespace, masks, reads = self._sender.namespace, set(), []
        for key, mask in self._masks.items():
            value = self._objects[key]
            if type(self._sender.stand_ins.get(key)) is not tuple:  # the object is not sent as a token
                masks.add(mask)
                if type(value) is FunctionType and value.__globals__ is namespace:
                    reads.append((mask, {*global_names(value.__code__).read} & namespace.keys()))
        groups = [*map(self._named, masks), *((*self._named(mask), *names) for mask, names in reads)]
        members = {name: [name] for name in (*self._names, *namespace)}
        for first, *others in groups:
            for name in others:
                if (merged := members[name]) is not members[first]:
                    members[first] += merged
                    members.update(dict.fromkeys(merged, members[first]))
        stream_of = {name: together[0] for name, together in members.items()}
        read_in: dict[str, set[str]] = {}
        for mask, names in reads:
            read_in.setdefault(stream_of[self._named(mask)[0]], set()).update(names)
        return stream_of, read_in

    def _add(self, name: str, values: list[Any]) -> None:
        found, bit = walk(values, self._baseline.modules), 1 << len(self._names)
        self._names.append(name)
        new = (found[key] for key in found.keys() - self._baseline.tokens.keys())
        memories = [memory_of(each) for each in new if type(each) not in CONTAINERS]
        for memory in filter(None, memories):
            place = self._sender.place_in_kernel(memory.value)
            base = self._baseline.objects[place[0]] if place else memory.owner()
            found[id(base)] = base
        originals = (self._sender.unsharded[key] for key in found.keys() & self._sender.unsharded.keys())
        found.update({id(each): each for each in originals})
        self._objects.update(found)
        masks = self._masks
        masks.update({key: masks.get(key, 0) | bit for key in found})

    def _named(self, mask: int) -> tuple[str, ...]:
        return tuple(self._names[index] for index in range(mask.bit_length()) if mask >> index & 1)


def _is_data(value: object) -> bool:
    return not is_code(value) and type(value) not in (tuple, frozenset)
