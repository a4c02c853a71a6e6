"""Recovers the values that reassigned globals had when a function was traced or a class was defined."""

from __future__ import annotations

import ast
import sys
import weakref
from bisect import bisect_left
from collections.abc import Iterable, Mapping
from types import FunctionType
from typing import Any, NamedTuple

from ...runtime.graph import source
from ...runtime.graph.introspection import find_by_kind, per_class
from ...runtime.graph.reduction import Unsendable
from ...runtime.graph.walking import SCALARS, walk
from ..code.history import History

_TRACE_COUNTERS = {
    "jaxlib.PjitFunction": "_cache_size",
    "tensorflow.PolymorphicFunction": "experimental_get_tracing_count",
}
_MAX_OPTIONS = 200


class _Tracing(NamedTuple):
    """Describes a cell in which a function was traced."""

    start: int  # the number of the last statement before the cell
    end: int
    traces: int  # the function's number of traces after the cell
    values: dict[str, Any]  # the globals that the function reads, as they were after the cell


_tracings: weakref.WeakKeyDictionary[Any, list[_Tracing]] = weakref.WeakKeyDictionary()


def note_traces(history: History, namespace: Mapping[str, Any]) -> None:
    """Remembers the globals of each function that the latest cell traced."""
    start, history.noted = history.noted, history.statements
    for name, value in list(namespace.items()) if {"jax", "tensorflow"} & sys.modules.keys() else ():
        if (counter := _trace_counter(type(value))) and name in history.bindings:
            traces, known = getattr(value, counter)(), _tracings.setdefault(value, [])
            if traces < (known[-1].traces if known else 0):  # the function's cache was cleared
                known.clear()
            if traces > (known[-1].traces if known else 0):
                read = {each: namespace[each] for each in _globals_behind([value], namespace, counters=False)}
                values = {each: _as_it_is_now(it) for each, it in read.items() if it is not value}
                known.append(_Tracing(start, history.statements, traces, values))


def globals_when_traced(traced: object, history: History, namespace: Mapping[str, Any]) -> dict[str, Any]:
    """Returns all the globals that the traces read, or nothing if none of them has changed since."""
    names = [name for name, value in namespace.items() if value is traced and name in history.bindings]
    defined = min((history.bindings[name][-1][0] for name in names), default=None)
    if defined is None:
        return {}
    read, tracings = _globals_behind([traced], namespace) - set(names), _tracings.get(traced, [])
    read |= {name for each in tracings for name in each.values}
    rebound = {name for name in read if name in history.bindings and history.bindings[name][-1][0] > defined}
    for each in tracings:
        rebound |= {name for name, value in each.values.items() if not _is_equal(value, namespace.get(name))}
    if not rebound:
        return {}
    callers = (name for name, value in namespace.items() if _calls(value, names, namespace))
    uses = {at for name in (*names, *callers) for at in history.uses.get(name, ()) if at > defined}
    moments: list[tuple[int, _Tracing | None]] = [
        (at, each)
        for each in tracings
        for at in [at for at in uses if each.start < at <= each.end] or [each.end + 1]
    ] or [(at, None) for at in uses]
    frozen = {}
    for name in sorted(rebound):
        try:
            seen = [_value_at(at, name, tracing, history, namespace) for at, tracing in moments]
        except ValueError:
            raise _value_lost(name, names[0], "a compiled function") from None
        if not all(_is_equal(each, seen[0]) for each in seen):
            raise _value_lost(name, names[0], "a compiled function")
        if seen and not _is_equal(seen[0], namespace.get(name)):
            frozen[name] = seen[0]
    return {**{name: namespace[name] for name in sorted(read & namespace.keys())}, **frozen} if frozen else {}


def globals_when_defined(
    cls: str, names: Iterable[str], history: History, namespace: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns the values that the globals `names` had when the class `cls` was defined."""
    defined = [at for at, node in history.bindings.get(cls, ()) if isinstance(node, ast.ClassDef)]
    values = {}
    for name in names if defined else ():
        try:
            values[name] = _value_at(defined[-1], name, None, history, namespace)
        except ValueError:
            raise _value_lost(name, cls, "a class") from None
    return values


def _value_at(
    moment: int, name: str, tracing: _Tracing | None, history: History, namespace: Mapping[str, Any]
) -> Any:
    """Returns a global's value at statement `moment`: a recorded value, the present value, or a literal."""
    bindings = history.bindings.get(name, [])
    positions = [at for at, _ in bindings]

    def assignment_before(at: float) -> ast.AST | None:
        return bindings[max(bisect_left(positions, at) - 1, 0)][1] if bindings else None

    seen = assignment_before(moment)
    if tracing and name in tracing.values and _is_same(seen, assignment_before(tracing.end + 1)):
        return tracing.values[name]
    if seen is None or _is_same(seen, bindings[-1][1]):
        return namespace.get(name)
    return ast.literal_eval(seen)


def _value_lost(name: str, holder: str, what: str) -> Unsendable:
    return Unsendable(
        f"{what} that has an earlier value of `{name}` built in, which is now lost",
        f"Run the cell that defines `{holder}` again.",
    )


@per_class
def _trace_counter(cls: type) -> str | None:
    return find_by_kind(_TRACE_COUNTERS, cls)


def _is_options(value: Any) -> bool:
    return type(value) is dict and len(value) <= _MAX_OPTIONS and set(map(type, value.values())) <= SCALARS


def _as_it_is_now(value: Any) -> Any:
    return dict(value) if _is_options(value) else value


def _is_equal(one: Any, other: Any) -> bool:
    is_plain = type(one) in SCALARS or (_is_options(one) and _is_options(other))
    return one is other or (is_plain and type(one) is type(other) and one == other)


def _globals_behind(
    values: Iterable[object], namespace: Mapping[str, Any], counters: bool = True
) -> set[str]:
    """Returns the globals that the values' functions read, themselves or through other functions.

    Without `counters`, a global is left out if the function that reads it also assigns it.
    """
    found: set[str] = set()
    while values:
        held = walk(values, enters=_may_hold_code).values()
        functions = (each for each in held if type(each) is FunctionType and each.__globals__ is namespace)
        names = [source.global_names(each.__code__) for each in functions]
        read = {name for each in names for name in each.read if counters or name not in each.written}
        new = read & namespace.keys() - found
        found |= new
        values = [namespace[name] for name in new if callable(namespace[name])]
    return found


def _may_hold_code(value: object) -> bool:
    return callable(value) or type(value).__name__ in ("tuple", "cell", "dict")


def _calls(value: object, names: list[str], namespace: Mapping[str, Any]) -> bool:
    is_the_notebooks = type(value) in (FunctionType, type) and value.__module__ == "__main__"
    return is_the_notebooks and not _globals_behind([value], namespace).isdisjoint(names)


def _is_same(one: Any, other: Any) -> bool:
    """Returns whether two assignments are the same, as when their cell ran twice."""
    accumulates = isinstance(other, ast.For | ast.While | ast.AugAssign)
    return one is other or (not accumulates and ast.dump(one) == ast.dump(other))
