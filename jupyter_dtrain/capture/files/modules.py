"""Sorts imports into installed packages and the user's own modules, which ship whole."""

from __future__ import annotations

import os
import sys
from collections.abc import Container, Iterable, Iterator, Sequence
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from ...runtime.graph.introspection import importable
from ...runtime.system.module_locations import OUR_PACKAGE, is_local

_installed: set[str] = set()  # cached, since thousands of modules may be loaded


class LocalModule(NamedTuple):
    name: str
    file: Path

    @property
    def package(self) -> str:
        return self.name if self.file.stem == "__init__" else self.name.rpartition(".")[0]


def loaded_local_modules() -> Iterator[ModuleType]:
    for name in [name for name in list(sys.modules) if name not in _installed]:
        module = sys.modules.get(name)
        about = vars(module) if type(module) is ModuleType else {}
        file = about.get("__file__") or ""
        is_source = file.endswith(".py") and about.get("__name__") == name
        if is_source and is_local(name, file) and importable(name):
            yield module  # type: ignore[misc]
        else:
            _installed.add(name)


class Modules:
    """Records the job's imports, and finds the files of the user's own modules."""

    def __init__(self, search_first: Sequence[Path] = ()) -> None:
        self.packages: set[str] = set()  # top-level imports that are installed, or missing here
        self.locations: dict[str, list[Path]] = {}  # the file or folders of each local top-level name
        self.provided: Container[str] = ()  # names that the notebook put into `sys.modules` itself
        self._search_first = [str(folder) for folder in search_first]
        self._seen: set[str] = set()

    def add(self, dotted: str) -> Iterator[LocalModule]:
        """Records an import, and yields the local modules along its dotted name that are new."""
        parts = dotted.split(".")
        if parts[0] in (OUR_PACKAGE, "__main__", "__future__", "") or parts[0] in self.provided:
            return
        if parts[0] not in self.locations and parts[0] not in self.packages:
            if places := self.locate(parts[0]):
                self.locations[parts[0]] = places
            else:
                self.packages.add(parts[0])
        for length in range(1, len(parts) + 1) if parts[0] in self.locations else ():
            name = ".".join(parts[:length])
            if name not in self._seen:
                self._seen.add(name)
                yield from (LocalModule(name, file) for file in self._files_of(parts[:length]))

    def search_also(self, folders: Iterable[Path]) -> None:
        """Adds folders that the job's code puts on `sys.path`."""
        self._search_first += map(os.path.normpath, folders)

    def file_of(self, name: str) -> Path | None:
        """Returns the source file of a local module whose import has been recorded."""
        parts = name.split(".")
        return next(self._files_of(parts), None) if parts[0] in self.locations else None

    def locate(self, top: str) -> list[Path]:
        """Returns a top-level module's file or folders, if it is the user's own. Nothing is imported."""
        spec = PathFinder.find_spec(top, self._search_first)
        if not (spec and spec.origin) and top in sys.modules:
            about = getattr(sys.modules[top], "__dict__", {})
            places = list(about.get("__path__") or filter(None, [about.get("__file__")]))
        else:
            try:
                spec = spec if spec and spec.origin else find_spec(top) or spec
            except (ImportError, ValueError):
                return []
            places = list(spec.submodule_search_locations or [spec.origin or ""]) if spec else []
        return [Path(os.path.abspath(place)) for place in places if place and is_local(top, place)]

    def path(self) -> list[Path]:
        """Returns the folders that must be on the job's path, in the kernel's order."""
        order = [*self._search_first, *map(os.path.abspath, sys.path)]
        roots = sorted({str(place.parent) for locations in self.locations.values() for place in locations})
        return [Path(root) for root in sorted(roots, key=lambda root: (*order, root).index(root))]

    def _files_of(self, parts: list[str]) -> Iterator[Path]:
        for place in self.locations[parts[0]]:
            base = place.joinpath(*parts[1:])
            candidates = (
                [base / "__init__.py", base.with_name(f"{base.name}.py")] if place.is_dir() else [base]
            )
            yield from [file for file in candidates if file.suffix == ".py" and file.is_file()][:1]
