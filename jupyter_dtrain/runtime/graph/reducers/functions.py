"""Reduces functions that can't be imported by name: the notebook's, and those that a decorator made."""

from __future__ import annotations

import builtins
import functools
import linecache
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

from .. import rebasing, source
from ..introspection import closure_of, found_by_name, importable
from ..moved import present_name
from ..reduction import RECEIVER, Invoke, Receiver, Reduction, Unsendable, fills_definition, look_up, then
from ..sender import Sender
from . import compiled, standard

_ATTRIBUTES = ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__")
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>")  # scopes of their own only before Python 3.12


def reduce_function(sender: Sender, function: FunctionType) -> Reduction:
    code, scope = function.__code__, function.__globals__
    # Patsy's transforms, such as `center` and `bs`, have taken the name of the class that they wrap.
    if cls := vars(function).get("__patsy_stateful_transform__"):
        return look_up("patsy", "stateful_transform"), (cls,)
    if scope is not sender.namespace and found_by_name(function) and id(function) not in sender.patches:
        return NotImplemented
    if scope is vars(functools) and "registry" in vars(function):
        registry = dict(vars(function)["registry"])
        return then(functools.singledispatch, (registry[object],), _register, registry)
    if compiled.is_compiled(function):
        return compiled.reduce_compiled_function(sender, function)
    if standard.is_autospecced(function):
        return standard.reduce_autospecced(sender, function)

    origin = importable(scope.get("__name__"))
    address = _address_in(origin.__name__, code) if origin and vars(origin) is scope else None
    private_globals = {}
    if address:
        recipe, new_scope = Invoke(_library_code, *address, code.co_freevars), Invoke(vars, origin)
    elif scope is sender.namespace:
        recipe, new_scope = _recipe(sender, function), Invoke(getattr, RECEIVER, "namespace")
        sender.note_function(function)
    else:  # the function has other globals, as after %run or if an earlier job made it
        recipe, new_scope = _recipe(sender, function), sender.once(scope, _new_globals, scope.get("__name__"))
        private_globals = source.globals_of(function)

    cells: dict[str, object] = dict(zip(code.co_freevars, function.__closure__ or ()))
    # The receiver already has the cells that have a stand-in.
    new = {name: sender.once(it, _new_cell) for name, it in cells.items() if id(it) not in sender.stand_ins}
    cells.update(new)
    contents = {name: value for name, value in closure_of(function).items() if name in new}
    attributes = {name: getattr(function, name) for name in _ATTRIBUTES}
    with suppress(NameError):  # lazy annotations may name something that was never defined
        attributes["__annotations__"] = function.__annotations__
    # A function with state gets no token: it must come back with the job's state, not as the kernel's own.
    token = None if cells or vars(function) else sender.token(function)
    state = attributes, vars(function), contents, private_globals
    return then(_new_function, (RECEIVER, token, recipe, new_scope, cells), _fill_function, state)


def reduce_method(sender: Sender, method: MethodType) -> Reduction:
    owner, name = method.__self__, getattr(method.__func__, "__name__", "")
    kind = owner if isinstance(owner, type) else type(owner)
    defined = next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)
    if isinstance(defined, classmethod) and defined.__func__ is method.__func__ and found_by_name(kind):
        return getattr, (kind, name)
    return _bind, (method.__func__, owner)


def reduce_cached_function(sender: Sender, function: Any) -> Reduction:
    if found_by_name(function):
        return NotImplemented
    attributes = {name: value for name, value in vars(function).items() if name != "cache_parameters"}
    return _cached, (function.__wrapped__, function.cache_parameters()), attributes


def _recipe(sender: Sender, function: FunctionType) -> Invoke:
    code = function.__code__
    place = sender.find_source(code)
    if place is None and code.co_filename == function.__globals__.get("__file__"):
        raise Unsendable(
            f"an older version of {code.co_name} than the one in {os.path.basename(code.co_filename)}",
            "Import it again, and make again the objects that use it.",
        )
    if place is None:
        raise Unsendable(
            f"a function ({code.co_name}) whose source can't be found, as when exec or eval made it",
            "Define it with def or lambda in a cell, or make it inside this cell.",
        )
    file, text, index = sender.send_source(place, code)
    flags = code.co_flags & source.LAZY_ANNOTATIONS
    return Invoke(_compile, RECEIVER, file, text, index, code.co_freevars, flags)


def _compile(
    receiver: Receiver, file: str, text: str | None, index: int, free: tuple[str, ...], flags: int
) -> CodeType:
    path = receiver.bundle / file
    if text is None:
        text = path.read_text(encoding="utf-8")
    # Without an mtime, the entry outlives the file: tracebacks and later submits still find the source.
    linecache.cache[str(path)] = len(text), None, [line + "\n" for line in text.split("\n")], str(path)
    places = source.places_in(text)
    if not places:
        source.compile_quietly(text, str(path))  # raises this Python's SyntaxError
    return rebasing.rebased(source.compile_alone(places[index], str(path), free, flags))


def _address_in(module: str, code: CodeType) -> tuple[str, str, int] | None:
    """Returns the module, the path of names to the code in it, and its index among those with that path."""
    named = [
        (path, index, candidate)
        for path, candidates in _code_by_path(module).items()
        for index, candidate in enumerate(candidates)
        if (candidate.co_name, candidate.co_freevars) == (code.co_name, code.co_freevars)
    ]
    exact = [entry for entry in named if entry[2] == code]
    moved = [entry for entry in named if source.is_same_code(entry[2], code)]
    return next(((module, path, index) for path, index, _ in exact or moved), None)


def _library_code(module: str, path: str, index: int, free: tuple[str, ...]) -> CodeType:
    module, path = present_name(module, path)
    look_up(module)
    candidates = _code_by_path(module).get(path, [])[index : index + 1]
    if not candidates or set(candidates[0].co_freevars) != set(free):
        raise ImportError(
            f"{module} differs here from the notebook's copy, so a function made by its {path} can't be "
            "rebuilt. Install the same version on both sides, or apply the decorator inside the cell."
        )
    return candidates[0]


@functools.lru_cache(maxsize=64)
def _code_by_path(module: str) -> dict[str, list[CodeType]]:
    def walk(code: CodeType, path: tuple[str, ...]) -> Iterator[tuple[str, CodeType]]:
        for inner in source.inner_code(code):
            inner_path = path if inner.co_name in _COMPREHENSIONS else (*path, inner.co_name)
            yield ".".join((*path, inner.co_name)), inner
            yield from walk(inner, inner_path)

    spec: Any = sys.modules[module].__spec__
    found: dict[str, list[CodeType]] = {}
    with suppress(AttributeError, ImportError, OSError, SyntaxError):  # the module has no Python code
        everything = walk(spec.loader.get_code(spec.name), ())
        for path, code in sorted(everything, key=lambda pair: pair[1].co_firstlineno):
            found.setdefault(path, []).append(code)
    return found


def _new_cell() -> CellType:
    return CellType()


def _new_globals(name: str | None) -> dict[str, Any]:
    return {"__name__": name, "__builtins__": builtins}


def _new_function(
    receiver: Receiver, token: int | None, code: CodeType, scope: dict[str, Any], cells: dict[str, CellType]
) -> FunctionType:
    if (own := receiver.own_definition(token, getattr(code, "co_qualname", code.co_name))) is not None:
        return own  # type: ignore[no-any-return]
    function = FunctionType(code, scope, closure=tuple(cells[name] for name in code.co_freevars))
    if token is not None:
        receiver.definitions[token] = function
    return function


@fills_definition
def _fill_function(function: FunctionType, state: tuple[dict[str, Any], ...]) -> None:
    attributes, own, contents, private_globals = state
    for name, value in attributes.items():
        setattr(function, name, value)
    vars(function).update(own)
    function.__globals__.update(private_globals)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        if name in contents:
            cell.cell_contents = contents[name]


def _register(dispatcher: Any, registry: dict[type, Any]) -> None:
    for kind, implementation in registry.items():
        dispatcher.register(kind, implementation)


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _bind(function: Any, owner: object) -> MethodType:
    return MethodType(function, owner)
