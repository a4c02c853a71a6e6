"""Finds the generators that a dataset draws from, and notices and undoes the changes that loading makes."""

from __future__ import annotations

import ctypes
import functools
import gc
import io
import itertools
import operator
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from ...graph.introspection import is_kind, is_users, own_attributes, per_class
from ...graph.source import global_names
from ...graph.walking import SCALARS, belongs_to_process
from ..callers import is_users_scope
from . import generator_states

_FEW = 32  # the items of a longer container are looked at last, and only in a thorough snapshot
# The limits of a quick snapshot and of a thorough one: objects looked at, and bytes copied.
_QUICK, _THOROUGH = (400.0, 2**14), (4000.0, 2**23)
_SCALAR_COST = 0.05  # what looking at a number or a string costs, in objects
_WRAPPERS = (MethodType, staticmethod, classmethod, functools.partial)  # `__dict__` lacks what they hold
_MISSING = object()


class Snapshot:
    """Records what the user's objects in a dataset hold, as far as a limit on time and memory allows.

    A library's objects are only searched for generators. Their changes are caches, which alter no sample.
    """

    def __init__(self, *roots: Any, is_thorough: bool) -> None:
        self.generators: list[Any] = []
        self.users_objects: set[int] = set()  # the ids of instances of the user's classes
        self.has_iterator = False  # whose position can be neither read nor put back
        self._has_lazy_tensor = False
        self._copies: list[tuple[Any, Any]] = []
        self._arrays: list[tuple[Any, Any]] = []
        self._globals: list[tuple[dict[str, Any], str, Any]] = []
        most, self._room = _THOROUGH if is_thorough else _QUICK
        seen: dict[int, Any] = {}
        first, last = deque[Any]([(roots, True)]), deque[Any]()
        while (first or (last and is_thorough)) and most > 0:
            values, is_watched = (first or last).popleft()
            for value in list(itertools.islice(values, int(most) + 1)):
                most -= _SCALAR_COST
                if type(value) not in SCALARS and id(value) not in seen:
                    seen[id(value)] = value
                    most -= 1
                    with suppress(Exception):  # any object may be here, and none may fail the job
                        parts, are_watched = _visitor(type(value))(self, value, is_watched)
                        is_near = type(parts) is _Attributes or len(parts) <= _FEW
                        (first if is_near else last).append((parts, are_watched))

    def gather_outputs(self) -> None:
        """Gathers a model's outputs if the dataset holds any, since ranks can't do that while they load."""
        if self._has_lazy_tensor:
            from ..split import lazy

            lazy.gather_all()  # the snapshot may not have reached each one

    def has_changed(self) -> bool:
        return (
            any(itertools.starmap(_differs, self._copies))
            or any(array.tobytes() != copy.tobytes() for array, copy in self._arrays)
            or any(scope.get(name, _MISSING) is not value for scope, name, value in self._globals)
        )

    def restore(self) -> None:
        """Puts back what the recorded objects held when the snapshot was taken."""
        for holder, copy in self._copies:
            if _differs(holder, copy):
                _refill(holder, copy)
        for array, copy in self._arrays:
            if array.tobytes() != copy.tobytes():
                array[...] = copy
        for scope, name, value in self._globals:
            scope.pop(name, None) if value is _MISSING else scope.update({name: value})

    def _has_room(self, size: int) -> bool:
        """Tells whether a copy of `size` bytes fits within the limit, and if so counts it."""
        fits = size <= self._room // 2  # so that one large value leaves room for the small ones
        self._room -= size * fits
        return fits

    def _watch(self, holder: Any) -> None:
        self._copies.append((holder, _contents(holder)))

    def _container(self, container: Any, is_watched: bool) -> tuple[Any, bool]:
        if is_watched and not isinstance(container, tuple) and self._has_room(8 * len(container)):
            self._watch(container)
        if isinstance(container, set):  # its order may differ between ranks
            return (), False
        return dict.values(container) if isinstance(container, dict) else container, is_watched

    def _array(self, array: Any, is_watched: bool) -> tuple[Any, bool]:
        if not getattr(array, "is_gathered", True):
            self._has_lazy_tensor = True
            return (), False
        is_tensor = hasattr(array, "detach")
        size = array.numel() * array.element_size() if is_tensor else array.nbytes
        if is_watched and not _is_shared(array) and self._has_room(size):
            array = array.detach().numpy() if is_tensor else array
            self._arrays.append((array, array.copy()))
        return (), False

    def _function(self, function: FunctionType, _: bool) -> tuple[Any, bool]:
        scope = function.__globals__
        parts = [*(function.__closure__ or ()), function.__defaults__, function.__kwdefaults__]
        if not is_users_scope(scope):
            return parts, False
        used = global_names(function.__code__)
        parts += map(scope.get, used.read + used.written)
        # Other globals may be set meanwhile by a thread or a signal handler.
        self._globals += [(scope, name, scope.get(name, _MISSING)) for name in used.written]
        return _Attributes(parts), True

    def _class(self, cls: type, _: bool) -> tuple[Any, bool]:
        if not is_users(cls):
            return _class_generators(cls), False
        self._watch(cls)
        return _Attributes([*cls.__bases__, *vars(cls).values()]), True

    def _module(self, module: ModuleType, _: bool) -> tuple[Any, bool]:
        if not is_users_scope(vars(module)):
            return (), False
        self._watch(vars(module))
        return [value for name, value in vars(module).items() if not name.startswith("__")], True

    def _cell(self, cell: CellType, is_watched: bool) -> tuple[Any, bool]:
        if is_watched:
            self._watch(cell)
        return gc.get_referents(cell), is_watched

    def _generator(self, generator: Any, _: bool) -> tuple[Any, bool]:
        self.generators.append(generator)
        return (), False

    def _iterator(self, _: Any, is_watched: bool) -> tuple[Any, bool]:
        self.has_iterator |= is_watched
        return (), False

    def _watched_object(self, value: Any, _: bool) -> tuple[Any, bool]:
        if is_users(type(value)) and not isinstance(value, tuple):
            self.users_objects.add(id(value))
        self._watch(attributes := own_attributes(value))
        items = self._container(value, True)[0] if isinstance(value, (dict, list, tuple)) else ()
        return _Attributes([type(value), *attributes.values(), *itertools.islice(items, _FEW)]), True

    def _other(self, value: Any, _: bool) -> tuple[Any, bool]:
        parts = own_attributes(value).values() if type(value) not in _WRAPPERS else ()
        return _Attributes([type(value), *(parts or gc.get_referents(value))]), False

    def _nothing(self, *_: Any) -> tuple[Any, bool]:
        return (), False


class _Attributes(tuple[Any, ...]):
    """Marks an object's parts as ones to look at first, however many they are."""


@per_class
def _visitor(cls: type) -> Callable[[Snapshot, Any, bool], tuple[Any, bool]]:
    """Returns the method of `Snapshot` that records an instance of `cls`.

    Each such method returns the instance's parts, and whether changes to those are to be recorded.
    """
    if generator_states.is_generator(cls):
        return Snapshot._generator
    if issubclass(cls, type):
        return Snapshot._class
    if is_kind(cls, {"numpy.ndarray", "torch.Tensor"}):
        return Snapshot._array
    if is_users(cls) or is_kind(cls, {"torch.Dataset", "torch.Module", "types.SimpleNamespace"}):
        return Snapshot._watched_object
    if issubclass(cls, (dict, list, tuple, set, deque)):
        return Snapshot._container
    if issubclass(cls, (io.IOBase, CodeType)) or belongs_to_process(cls):
        return Snapshot._nothing
    if issubclass(cls, Iterator):
        return Snapshot._iterator
    if issubclass(cls, ModuleType):
        return Snapshot._module
    kinds: dict[type, Any] = {FunctionType: Snapshot._function, CellType: Snapshot._cell}
    return kinds.get(cls) or Snapshot._other


@per_class
def _class_generators(cls: type) -> list[Any]:
    return [
        each
        for base in cls.__mro__
        for each in vars(base).values()
        if generator_states.is_generator(type(each))
    ]


def _is_shared(array: Any) -> bool:
    """Tells whether another process may write to an array, or it is on a GPU. Such memory is not put back."""
    if hasattr(array, "is_shared"):
        return bool(array.is_shared())
    if isinstance(array, ctypes.Array) or is_kind(type(array), {"numpy.memmap"}):
        return True
    base = array.obj if isinstance(array, memoryview) else getattr(array, "base", None)
    return base is not None and _is_shared(base)


def _contents(holder: Any) -> Any:
    if isinstance(holder, (dict, type)):
        return dict(vars(holder) if isinstance(holder, type) else holder.items())
    return gc.get_referents(holder) if isinstance(holder, CellType) else list(holder)


def _differs(holder: Any, copy: Any) -> bool:
    now = _contents(holder)
    if isinstance(now, dict):
        now, copy = now.values(), copy.values()
    return len(now) != len(copy) or not all(map(operator.is_, now, copy))


def _refill(holder: Any, copy: Any) -> None:
    """Puts a copy from `_contents` back into its holder."""
    if isinstance(holder, CellType):
        holder.cell_contents = copy[0] if copy else None
    elif isinstance(holder, type):
        for name, value in _contents(holder).items():
            if value is not copy.get(name, _MISSING):
                setattr(holder, name, copy[name]) if name in copy else delattr(holder, name)
    elif not isinstance(holder, dict):
        holder.clear()
        holder.update(copy) if isinstance(holder, set) else holder.extend(copy)
    # An object that has replaced a file may have closed the old one, and could not go back to it.
    elif not any(hasattr(type(old), "close") and holder.get(key) is not old for key, old in copy.items()):
        for key in holder.keys() - copy.keys():
            del holder[key]
        for key, value in copy.items():
            holder[key] = value
