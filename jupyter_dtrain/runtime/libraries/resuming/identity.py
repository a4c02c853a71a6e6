"""Describes a training, so that a later attempt can tell it from the others that the same code runs."""

from __future__ import annotations

import hashlib
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ...protocol.output_paths import OUTPUT_VARIABLE

_SAMPLES = 64  # from each array or list; enough to tell two folds apart
_DEEPEST, _MOST_PARTS = 6, 20_000
_NOT_DATA = ("Module", "Trainer", "type", "module")  # classes whose objects are not searched


class Identity(NamedTuple):
    """Holds digests of what makes one training differ from another."""

    model: str  # the library, and the names and shapes of the parameters
    settings: str  # such as the learning rate
    length: str  # the most steps and epochs
    data: str  # also the seed, and the folders that it saves in
    weights: str  # at the start

    @classmethod
    def of(cls, library: str, model: Any, settings: object, length: object, data: object) -> Identity:
        shapes = (
            f"{name.replace('_orig_mod.', '')} {each.requires_grad} {_shape_of(each)}"
            for name, each in model.named_parameters()
        )
        samples = (itertools.islice(_parts(each, _DEEPEST), _MOST_PARTS) for each in (settings, length, data))
        weights = map(_first_values, model.parameters())
        return cls(_digest([library, *shapes]), *map(_digest, (*samples, weights)))


def _shape_of(parameter: Any) -> tuple[int, ...]:
    try:
        return tuple(parameter.shape)
    except RuntimeError:  # a lazy module has not run yet
        return ()


def _first_values(parameter: Any) -> str:
    is_plain = type(parameter).__name__ == "Parameter" and type(parameter.data).__name__ == "Tensor"
    if not is_plain or parameter.is_meta or parameter.is_sparse:  # reading a shard could wait for other ranks
        return ""
    return str(parameter.data.flatten()[:4].tolist())


def _digest(parts: Iterable[str]) -> str:
    text = "\n".join(parts)
    for folder in (os.environ[OUTPUT_VARIABLE], os.getcwd()):  # each attempt has its own
        text = text.replace(os.path.realpath(folder), "").replace(folder, "")
    return hashlib.sha256(re.sub(r"version_\d+", "", text).encode(errors="replace")).hexdigest()[:16]


def _parts(value: Any, depth: int) -> Iterator[str]:
    """Yields a sample of what the value holds. It loads no item of a dataset, which could draw at random."""
    if value is None or isinstance(value, (str, bytes, int, float, range, os.PathLike)):
        yield str(value)[:1000]
    elif depth:
        try:
            inner = _contents(value)
        except Exception:  # the object is the user's, and may fail in any way
            return
        for each in inner:
            yield from _parts(each, depth - 1)


def _contents(value: Any) -> list[Any]:
    """Returns a sample of a container's, array's or table's items, or else an object's public attributes."""
    kinds = {cls.__name__ for cls in type(value).__mro__}
    if isinstance(value, Mapping):
        return [part for item in itertools.islice(value.items(), _SAMPLES) for part in item]
    if isinstance(value, (list, tuple)):
        return [len(value), *(value[at] for at in _spread(len(value)))]
    if kinds & {"Tensor", "ndarray"}:
        rows = value[_spread(len(value))].reshape(min(len(value), _SAMPLES), -1)
        return [tuple(value.shape), *map(repr, rows[:, _spread(rows.shape[1], 8)].tolist())]
    if "NDFrame" in kinds:  # of pandas
        return [value.shape, *value.iloc[_spread(len(value))].to_csv().splitlines()]
    if "DatasetInfoMixin" in kinds and hasattr(value, "select"):  # a `datasets.Dataset`
        return [len(value), *map(repr, value.with_format("arrow")[_spread(len(value))].to_pylist())]
    if kinds.intersection(_NOT_DATA):
        return []
    return [{name: each for name, each in vars(value).items() if not name.startswith("_")}]


def _spread(length: int, most: int = _SAMPLES) -> list[int]:
    """Returns at most `most` indices below `length`, evenly spaced."""
    count = min(length, most)
    return [number * length // count for number in range(count)]
