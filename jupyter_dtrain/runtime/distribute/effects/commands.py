"""Runs the code's shell commands, downloads and extractions once on each machine."""

from __future__ import annotations

import os
import subprocess
from typing import Any

from ...system.import_hooks import when_imported
from .. import callers
from ..patching import Call, wrap
from . import files, places, turns


def start() -> None:
    wrap(os, "system", _run)
    for name in ("call", "run"):  # the other functions of `subprocess` call these
        wrap(subprocess, name, _run)
    when_imported("IPython.core.interactiveshell", _wrap_ipython)
    when_imported("urllib.request", lambda request: wrap(request, "urlretrieve", _writing_at(1, "filename")))
    when_imported("tarfile", lambda tarfile: wrap(tarfile.TarFile, "extractall", _writing_at(1, "path", ".")))
    when_imported("zipfile", lambda zipfile: wrap(zipfile.ZipFile, "extractall", _writing_at(1, "path", ".")))
    when_imported("torchvision.datasets.utils", _wrap_torchvision)


def _wrap_ipython(shell: Any) -> None:
    for name in ("system", "getoutput"):
        wrap(shell, name, _run)


def _wrap_torchvision(utils: Any) -> None:
    wrap(utils, "download_url", _writing_at(1, "root"))
    wrap(utils, "extract_archive", _writing_at(0, "from_path"))


def _run(call: Call) -> Any:
    """Runs a command once on each machine if the user's code asks for it, and otherwise on this rank."""
    if not callers.is_asked_for() or callers.is_interrupt():
        return call()
    command = call.args[0] if call.args else call.kwargs.get("args", call.kwargs.get("command"))
    key = repr((command, call.kwargs.get("cwd"), os.getcwd()))  # ranks whose commands differ each run theirs
    return turns.once_on_machine(key, "runs a command", call)


def _writing_at(index: int, name: str, default: str | None = None) -> Any:
    """Returns a handler for a function that writes at or beside the path in one of its arguments."""

    def handler(call: Call) -> Any:
        if default and call.argument(index, name) is None:
            call = call.replacing(index, name, default)
        if isinstance(path := call.argument(index, name), str) and path.startswith("~"):
            call = call.replacing(index, name, os.path.expanduser(path))
        call, place = files.located(call, index, name)
        if places.is_own(f"{place}/") and callers.is_asked_for(place) and not callers.is_interrupt():
            return turns.once_on_machine(place, "fetches files", call)
        return turn.take(call) if (turn := files.turn_at(place)) else call()

    return handler
