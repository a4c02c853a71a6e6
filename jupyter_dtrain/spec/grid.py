"""Parses `--sweep NAME=V1,V2` into the names and values of a grid."""

from __future__ import annotations

import ast
import contextlib
import itertools
import math
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, Self

from .values import switch, variable_name

MOST_TRIALS = 200
_LONGEST_VALUE = 1000
_TOO_MANY = f"A sweep has at most {MOST_TRIALS} trials. Give fewer values."
_TOKEN = re.compile(r"""(?<![\w.])(?:'[^']*'|"[^"]*")|[^,()\[\]{}'"]+|.""", re.DOTALL)


class Expanded(str):
    """Holds the word `NAME={expression}`. Other flags see its text, and --sweep uses its `value`."""

    value: Any

    def __new__(cls, text: str, value: Any = None) -> Self:
        word = super().__new__(cls, text)
        word.value = value
        return word


class _Unparsed(str):
    """Marks text from the command line whose type is not yet decided."""


@dataclass(frozen=True)
class Axis:
    """Holds one swept name and its values."""

    name: str
    given: tuple[Any, ...]

    def values(self, example: Any = None) -> list[Any]:
        """Returns the values. Text is parsed to the type of `example`, the variable's current value."""
        values = [_read(each, example) if isinstance(each, _Unparsed) else each for each in self.given]
        in_brackets = isinstance(self.given[0], _Unparsed) and len(values) == 1 and type(values[0]) is list
        if in_brackets and not isinstance(example, list | tuple):
            values = list(_listed(values[0]))
        for index, value in enumerate(values):
            if any(value == other and type(other) is not bool for other in values[:index]) or (
                repr(value) in map(repr, values[:index])
            ):
                raise ValueError(f"{value!r} is there twice, so two trials would be the same. Leave one out.")
        return values


def axes(given: Any) -> tuple[Axis, ...]:
    """Parses "NAME=V1,V2", or a mapping of names to their values."""
    if isinstance(given, Mapping):
        return tuple(_axis(name, values) for name, values in given.items() if values is not None)
    if not isinstance(given, str) or "=" not in given:
        raise ValueError('expected NAME=V1,V2, as in lr=0.1,0.01, or a mapping such as {"lr": [0.1, 0.01]}.')
    name, _, typed = given.partition("=")
    return (_axis(name.strip(), given.value if isinstance(given, Expanded) else typed),)


def problems_with(grid: Sequence[Axis]) -> Iterator[str]:
    names = [axis.name for axis in grid]
    for name in dict.fromkeys(name for name in names if names.count(name) > 1):
        yield f"--sweep {name} is given twice. Put all its values in one, as in --sweep {name}=1,2."
    yield from problems_with_size([len(axis.given) for axis in grid])


def problems_with_size(lengths: Sequence[int]) -> Iterator[str]:
    if math.prod(lengths) > MOST_TRIALS:
        yield f"--sweep: {' × '.join(map(str, lengths))} values are too many. {_TOO_MANY}"


def _axis(name: Any, values: Any) -> Axis:
    if isinstance(values, str):
        values = map(_Unparsed, _split(values))
    elif isinstance(values, Set):
        values = sorted(
            values, key=lambda value: (0, value) if type(value) in (int, float) else (1, repr(value))
        )
    elif isinstance(values, Mapping | bytes) or not isinstance(values, Iterable):
        values = [values]
    return Axis(variable_name(name), _listed(values))


def _listed(values: Iterable[Any]) -> tuple[Any, ...]:
    found = tuple(itertools.islice(values, MOST_TRIALS + 1))
    if not found:
        raise ValueError("there are no values. Give some, as in lr=0.1,0.01.")
    if len(found) > MOST_TRIALS:
        raise ValueError(f"there are too many values. {_TOO_MANY}")
    return tuple(map(_plain, found))


def _split(text: str) -> Iterator[str]:
    """Splits text at the commas that are outside brackets and quotes."""
    depth, value = 0, ""
    for token in itertools.chain((match[0] for match in _TOKEN.finditer(text)), ","):
        depth += (token in "([{") - (token in ")]}")
        if token != "," or depth:
            value += token
        elif value.strip():
            yield value.strip()
            value = ""
        else:
            raise ValueError(
                "a value is missing. Separate them by one comma and no space, as in lr=0.1,0.01."
            )
    if depth:
        raise ValueError("its brackets don't match. Put a value that has spaces in quotes.")


def _plain(value: Any) -> Any:
    """Converts a value to one that any Python can read back from its `repr`, or raises `ValueError`."""
    if hasattr(value, "tolist") and not isinstance(value, type):  # a NumPy or torch value
        value = value.tolist()
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if len(repr(value)) > _LONGEST_VALUE:
        raise ValueError(f"a value is over {_LONGEST_VALUE} characters long. Sweep a key, and look it up.")
    with contextlib.suppress(ValueError):
        if type(value) in (float, _Unparsed) or _literal(repr(value)) == value:
            return value
    raise ValueError(
        f"{value!r:.60} is not a number, text, None, or a list or dict of those. "
        "Sweep a key, and look the object up in the cell."
    )


def _read(typed: str, example: Any) -> Any:
    text = str(typed)
    try:
        value = float(text) if text in ("inf", "-inf") else _literal(text)
    except ValueError:
        value = text
    if value is None or text[0] in "'\"":
        return value
    if isinstance(example, str | os.PathLike):
        return text
    if isinstance(example, bool) or (example is None and text in ("true", "false")):
        try:
            return switch(text)
        except ValueError:
            raise ValueError(f"expected true or false, since it is {example} now, but got {text}.") from None
    if isinstance(example, int | float) and isinstance(value, str):
        raise ValueError(
            f"expected a number, since it is {example} now, but got {text}. "
            f"If that is meant as text, quote it twice, as in \"'{text}'\"."
        )
    if isinstance(example, float) and type(value) is int and abs(value) < 2**53:
        return float(value)
    if isinstance(example, int) and type(value) is float and value.is_integer():
        return int(value)
    if type(example) in (list, tuple) and type(value) in (list, tuple):
        return _plain(type(example)(value))
    return _plain(value)


def _literal(text: str) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(text)
    except (SyntaxError, TypeError, RecursionError, MemoryError):
        raise ValueError(text) from None
