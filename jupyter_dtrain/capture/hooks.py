"""Installs kernel hooks that make capture quicker and more exact. Capture also works without them."""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from ..runtime.system.module_locations import is_local


def install(shell: Any) -> None:
    if _read_history not in shell.events.callbacks["post_run_cell"]:
        shell.events.register("post_run_cell", _read_history)
    if _LocalFinder not in sys.meta_path and PathFinder in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _LocalFinder)


def uninstall(shell: Any) -> None:
    if _read_history in shell.events.callbacks["post_run_cell"]:
        shell.events.unregister("post_run_cell", _read_history)
    if _LocalFinder in sys.meta_path:
        sys.meta_path.remove(_LocalFinder)


def _read_history(result: Any) -> None:
    """Reads each cell as it finishes, so that a submit never has to read a long session."""
    from IPython.core.getipython import get_ipython

    from .code.history import History
    from .kernel.frozen_globals import note_traces

    if shell := get_ipython():
        note_traces(History.of_shell(shell), shell.user_ns)


class _LocalFinder:
    """Finds modules as Python does, but fingerprints the user's own as soon as they are imported."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target)
        if spec and spec.origin and type(spec.loader) is SourceFileLoader and is_local(name, spec.origin):
            spec.loader = _FingerprintingLoader(name, spec.origin)
        return spec


class _FingerprintingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        from .kernel.module_state import remember_as_imported

        super().exec_module(module)
        remember_as_imported(module)
