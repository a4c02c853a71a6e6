"""Finds the modules that only a string names, as in a Hydra target or a call of `import_module`."""

from __future__ import annotations

import ast
import os
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from ...runtime.graph.source import bound_name, nodes_in_scope, parse
from .modules import Modules


def modules_named(text: str, modules: Modules, instantiates: bool) -> Iterator[str]:
    """Yields the module of `package.module`, `module.Class` or `module:function`."""
    dotted, colon, attribute = text.partition(":")
    top, *rest = dotted.split(".")
    if not top.isidentifier() or top == "__main__":
        return
    locations = modules.locate(top)
    is_definition = bool(rest) and (len(rest) > 1 or rest[-1][:1].isupper())
    if not locations and instantiates and is_definition and _is_installed(top):
        yield top
    for location in locations:
        if "*" not in dotted:
            yield from _module_in(location, [top], rest, is_module=bool(colon and attribute) or not rest)
        elif instantiates:  # as from f"models.{name}"
            for length in range(1, len(rest) + 1):
                for file in sorted(location.glob("/".join(rest[:length]).replace("**", "*") + ".py")):
                    yield ".".join([top, *file.relative_to(location).with_suffix("").parts])


def _module_in(place: Path, name: list[str], rest: list[str], is_module: bool) -> Iterator[str]:
    """Yields the module in which the whole dotted name exists. So `model.pt` does not match `model.py`."""
    inner = [place / rest[0], place / f"{rest[0]}.py"] if rest else []
    if found := next((each for each in inner if _is_module(each)), None):
        yield from _module_in(found, [*name, rest[0]], rest[1:], is_module=True)
        return
    file = place / "__init__.py" if place.is_dir() else place
    is_source = file.suffix == ".py" and file.is_file()
    if is_source and (_defines(file, rest[0]) if rest else is_module):
        yield ".".join(name)


def _is_module(path: Path) -> bool:
    return os.path.isfile(path) if path.suffix == ".py" else os.path.isdir(path)


def _defines(file: Path, name: str) -> bool:
    for node in nodes_in_scope(parse(file.read_bytes())):
        match node:
            case ast.ImportFrom(names=aliases) if {name, "*"} & set(map(bound_name, aliases)):
                return True
            case ast.Name(found, ast.Store()) | ast.FunctionDef(found) | ast.ClassDef(found):
                if found in (name, "__getattr__"):
                    return True
    return False


def _is_installed(top: str) -> bool:
    try:
        spec = find_spec(top)
    except ValueError:  # the module is loaded, but has no spec
        return False
    return bool(spec and spec.origin)
