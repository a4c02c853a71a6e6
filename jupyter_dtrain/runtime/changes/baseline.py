"""Records the state of the objects that travelled, and later finds how each has changed."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from types import FunctionType
from typing import Any, NamedTuple, Union

from ..graph import gymnasium_envs
from ..graph.archive import FileSpan
from ..graph.fingerprints import Fingerprint, fingerprint
from ..graph.introspection import kinds_of, per_class
from ..graph.reducers.table import REDUCERS
from ..graph.reduction import gc_paused
from ..graph.walking import SCALARS, is_code, is_constant
from . import module_objects
from .in_place import members, native_state
from .in_place.members import Edits, Members
from .in_place.tensors import Memory, memory_of

Token = Union[int, str]  # an object's place in the memo of the bundle's pickle, or its path in a module

# Other kinds that have a reducer are rebuilt on each side, so their members do not correspond.
_COMPARABLE = {
    *("builtins.function", "builtins.type", "builtins.module", "_io._IOBase"),
    *("numpy.ndarray", "torch.Tensor", "torch.Module", "torch.Optimizer"),
    *gymnasium_envs.KINDS,
}


class Update(NamedTuple):
    """Describes how one object has changed, apart from the elements that rank 0 holds."""

    token: Token
    edits: Edits | None = None
    layout: Any = None
    state: Any = None  # for `native_state.put`
    elements: Any = None  # a `shards.joining.Whole`, if the job has sharded the tensor


class Changes(NamedTuple):
    updates: list[Update]
    overwritten: list[Token]  # arrays and tensors whose elements have changed
    replaced: list[Token]  # objects that have changed in a way that can't be repeated in place

    @property
    def tokens(self) -> set[Token]:
        return {*(update.token for update in self.updates), *self.overwritten, *self.replaced}


class Baseline:
    """Holds objects by token, with a record of their state at one moment."""

    def __init__(self, objects: Mapping[Any, Any], fixed: Iterable[Token] = ()) -> None:
        """Indexes the objects. The `fixed` ones belong to a library or the process and are never updated."""
        self.objects: dict[Token, Any] = dict(objects)
        self.fixed = set(fixed)
        self.tokens = {id(value): token for token, value in reversed(self.objects.items())}
        self.modules: set[str] = set()
        self.memories: dict[Token, Memory] = {}
        self.in_files: set[Token] = set()  # arrays whose elements change when their file comes back
        self._members: dict[Token, Members] = {}
        self._native: dict[Token, tuple[bytes, bytes]] = {}
        # Digests of members without a token, such as what `__setstate__` made. A changed one counts as new.
        self._untracked: dict[Token, list[tuple[object, bytes]]] = {}
        # A later import gives more objects a token. The next two tables keep digests stable despite that.
        self._places: dict[int, int] = {}  # the position in `tokens` of each module's objects, by id
        self._known: dict[Token, int] = {}  # how many tokens there were at an object's first digest

    def take(self, stored: Mapping[Token, FileSpan]) -> None:
        """Records the present state of every object. `stored` has the elements that are on disk."""
        with gc_paused():
            for token in self.tokens.values():
                self._note(token, stored.get(token))

    def add_module(self, name: str) -> list[Token]:
        """Adds the objects in one of the user's modules, and returns the tokens of those that are new."""
        self.modules.add(name)
        new: list[Token] = []
        for path, value in module_objects.objects_in(name):
            self.objects.setdefault(path, value)
            if self.tokens.setdefault(id(value), path) == path:
                self._places.setdefault(id(value), len(self.tokens) - 1)
                new.append(path)
        return new

    def take_module(self, name: str) -> None:
        if name in sys.modules and name not in self.modules:
            for token in self.add_module(name):
                self._note(token, None)

    def changes(self, tokens: Iterable[Token] | None = None) -> Changes:
        """Returns how the objects in `tokens` (by default, all) differ from their recorded state."""
        wanted = list(self.tokens.values() if tokens is None else tokens)
        changes, states = Changes([], [], []), {}
        for token in filter(self._native.__contains__, wanted):
            recipe, state = native_state.split(self.objects[token])
            if self._fingerprint(token, recipe).digest != self._native[token][0]:
                changes.replaced.append(token)
            elif self._fingerprint(token, state).digest != self._native[token][1]:
                states[token] = state
        altered = {id(self.objects[token]) for token in changes.replaced}
        for token in filter(self._untracked.__contains__, wanted):
            untracked = self._untracked[token]
            altered.update(
                id(each) for each, was in untracked if self._fingerprint(token, each).digest != was
            )
        with gc_paused():
            for token in wanted:
                if token in states:
                    changes.updates.append(Update(token, state=states[token]))
                elif token in self._members and id(self.objects[token]) not in altered:
                    self._compare(token, altered, changes)
        return changes

    def members_of(self, token: Token) -> Members:
        """Returns an object's recorded members, or its present ones if none were recorded."""
        return self._members.get(self.own_token(token)) or members.read(self.objects[token])

    def memory_of(self, token: Token) -> Memory | None:
        return self.memories.get(self.own_token(token)) or memory_of(self.objects[token])

    def own_token(self, token: Token) -> Token:
        """Returns the first of an object's tokens, under which its state is kept."""
        return self.tokens[id(self.objects[token])]

    def _note(self, token: Token, stored: FileSpan | None) -> None:
        value = self.objects[token]
        cls = type(value)
        if token in self.fixed or not _can_change(cls):
            return
        if memory := memory_of(value):
            memory.note_content(stored)
            self.memories[token] = memory
        elif native_state.access_for(cls):
            self._note_native(token)
            return
        found = self._members[token] = members.read(value)
        untracked = [
            each for each in found.values() if type(each) not in SCALARS and self._is_untracked(each)
        ]
        marks = [self._fingerprint(token, each) for each in untracked]
        if untracked:
            self._untracked[token] = [(each, mark.digest) for each, mark in zip(untracked, marks)]
        hides_state = any(mark.has_native_state for mark in marks) and pickles_itself(cls)
        if not memory and (hides_state or not members.has_only_members(cls)):
            self._note_native(token)

    def _note_native(self, token: Token) -> None:
        recipe, state = (self._fingerprint(token, part) for part in native_state.split(self.objects[token]))
        self._native[token] = recipe.digest, state.digest

    def _compare(self, token: Token, altered: set[int], changes: Changes) -> None:
        before, now = self._members[token], members.read(self.objects[token])
        if isinstance(self.objects[token], type):
            now = _without_copied_methods(before, now)
        edits = members.compare(before, now, altered)
        memory = self.memories.get(token)
        layout = memory.new_layout() if memory else None
        if edits or layout is not None:
            changes.updates.append(Update(token, edits, layout))
        if memory and token not in self.in_files and memory.has_changed():
            changes.overwritten.append(token)

    def _is_untracked(self, value: object) -> bool:
        return id(value) not in self.tokens and not is_code(value) and not is_constant(value)

    def _fingerprint(self, token: Token, part: object) -> Fingerprint:
        count = self._known.setdefault(token, len(self.tokens))
        return fingerprint(part, lambda key: key in self.tokens and self._places.get(key, 0) < count)


def _without_copied_methods(before: Members, now: Members) -> Members:
    """Undoes what cloudpickle does to a class when one of its instances returns from a worker."""
    old = before.attributes
    copies = {name for name, member in now.attributes.items() if _is_copy(old.get(name), member)}
    generated = {name for name in old if copies and name.startswith("__") and not is_code(old[name])}
    restored = {name: old[name] for name in (copies | generated) & now.attributes.keys()}
    return now._replace(attributes={**now.attributes, **restored})


def _is_copy(old: Any, new: Any) -> bool:
    if type(old) is not type(new):
        return False
    if type(old) in (staticmethod, classmethod, property):
        return _is_copy(*(each.fget if type(each) is property else each.__func__ for each in (old, new)))
    has_same_code = type(old) is FunctionType and old.__code__ == new.__code__
    return has_same_code and old.__globals__ is not new.__globals__


def pickles_itself(cls: type) -> bool:
    methods = (getattr(cls, name, None) for name in ("__getstate__", "__reduce__", "__reduce_ex__"))
    return any(isinstance(method, FunctionType) for method in methods)


@per_class
def _can_change(cls: type) -> bool:
    kinds = kinds_of(cls)
    if cls in (tuple, frozenset) or _IMMUTABLE_KINDS.intersection(kinds):
        return False
    special = next((kind for kind in kinds if kind in REDUCERS or kind in _COMPARABLE), None)
    return special is None or special in _COMPARABLE or native_state.access_for(cls) is not None


_IMMUTABLE_KINDS = {"enum.Enum", "builtins.builtin_function_or_method", "jupyter_dtrain.Unavailable"}
