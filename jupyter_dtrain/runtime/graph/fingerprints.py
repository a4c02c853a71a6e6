"""Computes digests that show whether a value has changed within one process."""

from __future__ import annotations

import hashlib
import pickle
import sys
import warnings
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

from .introspection import is_kind
from .memory import Extent
from .reducers import arrays, tensors
from .reducers.table import REDUCERS
from .walking import SCALARS, is_code

_BY_IDENTITY = (staticmethod, classmethod, property)


class Fingerprint(NamedTuple):
    digest: bytes
    has_handle: bool  # the value holds something that can't be pickled, such as a lock or a file
    has_native_state: bool  # the value holds an unpicklable object of a kind that has no reducer


def fingerprint(value: object, is_known: Callable[[int], bool] = lambda key: False) -> Fingerprint:
    """Digests a value. Code, unpicklable objects and those whose id `is_known` count by identity."""
    pickler = _Fingerprinter(is_known)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            pickler.dump(value)
    except Exception:
        pickler.has_handle = True
    return Fingerprint(pickler.hash.digest(), pickler.has_handle, pickler.has_native_state)


class _Fingerprinter(pickle.Pickler):
    def __init__(self, is_known: Callable[[int], bool]) -> None:
        self.hash, self._is_known = hashlib.sha256(), is_known
        self.has_handle = self.has_native_state = False
        sink: Any = SimpleNamespace(write=self.hash.update)
        super().__init__(sink, 5, buffer_callback=lambda buffer: self.hash.update(buffer.raw()))

    def persistent_id(self, value: Any) -> object:
        cls = type(value)
        if cls is str:  # hash the content, since pickle would also record which strings are one object
            self.hash.update(value.encode("utf-8", "surrogatepass"))
            return len(value)
        if cls in SCALARS or value is int:
            return None
        return id(value) if self._is_known(id(value)) or is_code(value) or cls in _BY_IDENTITY else None

    def reducer_override(self, value: Any) -> Any:
        if extent := _extent_of(value):  # torch's own pickle holds the address
            for chunk in (extent.compact or extent).chunks():
                self.hash.update(chunk)
            return int, (f"{value.dtype} {tuple(value.shape)}",)
        try:
            reduction = NotImplemented if value is int else value.__reduce_ex__(5)
        except Exception:
            self.has_handle = True
            self.has_native_state |= not is_kind(type(value), REDUCERS.keys())
            return int, (id(value),)
        return (int, (id(value),)) if isinstance(reduction, str) else reduction


def _extent_of(value: Any) -> Extent | None:
    kind = arrays.memory_kind(type(value))
    if kind == "numpy.ndarray" and value.nbytes and not value.dtype.hasobject:
        return arrays.extent_of(value.view(sys.modules["numpy"].ndarray))
    is_tensor = kind == "torch.Tensor" and tensors.is_plain(value)
    return tensors.extent_of(tensors.detached(value)) if is_tensor else None
