"""Follows the variables and modules that only strings name, in code, values, arguments and configuration."""

from __future__ import annotations

import ast
import os
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from ..runtime.graph.source import FUNCTIONS, parse
from .code.expressions import variables_in
from .seen import Seen

if TYPE_CHECKING:
    from .collector import Collector

_WHY = "named in a string"
_IMPORT_BY_NAME = {
    *("importlib.import_module", "importlib.util.find_spec", "pydoc.locate", "pkgutil.resolve_name"),
    "runpy.run_module",
}
_RUN_FILES = {
    "importlib.util.spec_from_file_location",
    "importlib.machinery.SourceFileLoader",
    "runpy.run_path",
}


class StringNames:
    def __init__(self, collector: Collector) -> None:
        self._collector = collector
        self._seen = Seen()

    def follow(self, texts: Iterable[str]) -> None:
        """`texts` are the strings in the notebook's code and values."""
        collector, files = self._collector, self._collector.files
        if collector.live:
            texts = [*texts, *files.names, *files.formulas]
            for name in variables_in(texts, self._packages(), collector.signs, collector.namespace):
                collector.add_guess(name, _WHY)
        self.follow_modules()

    def follow_modules(self) -> None:
        collector, files = self._collector, self._collector.files
        imports_any = not _IMPORT_BY_NAME.isdisjoint(collector.references)
        instantiates = "hydra" in self._packages() or imports_any
        for text, why in list(files.names.items()):
            if (imports_any or not text.isidentifier()) and self._seen.is_new(
                (text, imports_any, instantiates)
            ):
                for module in self._modules_named(text, instantiates):
                    collector.add_import(module, f"{text} ← {why}")
        for file in list(files.sizes) if _RUN_FILES & collector.references else ():
            if file.suffix == ".py" and self._seen.is_new(file):
                collector.add_file_of_code(file)

    def _packages(self) -> set[str]:
        collector = self._collector
        return {name.partition(".")[0] for name in collector.references} | collector.modules.packages

    def _modules_named(self, text: str, instantiates: bool) -> Iterator[str]:
        """Yields the module of `package.module`, `module.Class` or `module:function`."""
        dotted, colon, attribute = text.partition(":")
        top, *rest = dotted.split(".")
        if not top.isidentifier() or top == "__main__":
            return
        homes = self._collector.modules.locate(top)
        is_definition = bool(rest) and (len(rest) > 1 or rest[-1][:1].isupper())
        if not homes and instantiates and is_definition and _is_installed(top):
            yield top
        for home in homes:
            if "*" not in dotted:
                yield from _module_in(home, [top], rest, is_module=bool(colon and attribute) or not rest)
            elif instantiates:  # as from f"models.{name}"
                for length in range(1, len(rest) + 1):
                    for file in sorted(home.glob("/".join(rest[:length]).replace("**", "*") + ".py")):
                        yield ".".join([top, *file.relative_to(home).with_suffix("").parts])


def _module_in(place: Path, name: list[str], rest: list[str], is_module: bool) -> Iterator[str]:
    """Yields the module if the whole name leads somewhere, which `model.pt` beside `model.py` does not."""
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
    pending: list[ast.AST] = [parse(file.read_bytes())]
    for node in pending:
        match node:
            case ast.ImportFrom(names=aliases):
                if any((alias.asname or alias.name) in (name, "*") for alias in aliases):
                    return True
            case ast.Name(found, ast.Store()) | ast.FunctionDef(found) | ast.ClassDef(found):
                if found in (name, "__getattr__"):
                    return True
        pending += () if isinstance(node, (*FUNCTIONS, ast.ClassDef)) else ast.iter_child_nodes(node)
    return False


def _is_installed(top: str) -> bool:
    try:
        spec = find_spec(top)
    except ValueError:  # it is loaded, and has no spec
        return False
    return bool(spec and spec.origin)
