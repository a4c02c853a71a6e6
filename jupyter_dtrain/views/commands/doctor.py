"""Implements `doctor`, which checks the installation, the job store, the settings and the backend."""

from __future__ import annotations

import contextlib
import importlib.metadata
import importlib.util
import platform
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from jupyter_core.paths import jupyter_path

from ... import __version__, backends
from ...backends import Check
from ...client import backend_calls
from ...client.backend_config import config_files, make_backend_config
from ...errors import DTrainError, Refused
from ...spec.layers import Layer
from ...spec.values import format_size
from ...store.job_folder import Unreadable
from ...store.store import HOME_VARIABLE, JobStore
from ...wording import counted, table
from .. import lab_extension
from ..parsing.arguments import Command
from ..session import Session

_LOW_DISK = 1 << 30


def run_doctor(session: Session, command: Command) -> None:
    Refused.raise_for(command.problems)
    checks = [*_installation(), *_store(session.store), *_settings_and_backend(session, command)]
    rows = []
    for check in checks:
        rows.append((f"{'✗' if check.fix else '✓'} {check.subject}", check.finding))
        rows += [("", line) for line in check.fix.splitlines()]
    print(table(rows))
    if faults := list(dict.fromkeys(check.subject for check in checks if check.fix)):
        raise DTrainError(f"These need fixing, as said above: {', '.join(faults)}.")


def _installation() -> Iterator[Check]:
    yield Check("jupyter-dtrain", f"{__version__} on Python {platform.python_version()}, {sys.executable}")
    versions = []
    for name in ("torch", "tensorflow", "tensorflow-cpu", "jax"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{name} {importlib.metadata.version(name)}")
    yield Check("frameworks", ", ".join(versions) or "none installed; plain Python jobs need none")
    yield Check("backends", ", ".join(backends.installed()))
    yield _lab_extension()


def _lab_extension() -> Check:
    if reason := lab_extension.why_unbuilt():
        if importlib.util.find_spec("jupyterlab"):
            return Check("JupyterLab", f"the extension was not built: {reason}", lab_extension.FIX)
        return Check("JupyterLab", f"not installed here, and the extension was not built: {reason}")
    for folder in map(Path, jupyter_path("labextensions", "jupyter-dtrain")):
        if folder.is_dir():
            return Check("JupyterLab", f"the extension is in {folder}")
    return Check("JupyterLab", "no extension here; for the sidebar, install jupyter-dtrain where Lab runs")


def _store(store: JobStore) -> Iterator[Check]:
    elsewhere = f"set {HOME_VARIABLE} to another folder."
    nearest = next(folder for folder in (store.home, *store.home.parents) if folder.exists())
    damaged: list[Unreadable] = []
    try:
        tempfile.TemporaryFile(dir=nearest).close()
        count, free = len(store.newest_first(damaged.append)), shutil.disk_usage(nearest).free
    except (OSError, DTrainError) as error:
        yield Check("job store", f"{store.home} can't be written: {error}", f"Fix that, or {elsewhere}")
        return
    finding = f"{store.home}: {counted(count, 'job')}, {format_size(free)} free"
    fix = f"Free some space, as with `dtrain delete --older-than 7d`, or {elsewhere}"
    yield Check("job store", finding, fix if free < _LOW_DISK else "")
    if damaged:
        yield Check("jobs", f"{len(damaged)} can't be read", "\n".join(map(str, damaged)))


def _settings_and_backend(session: Session, command: Command) -> Iterator[Check]:
    try:
        problems: list[str] = []
        config = make_backend_config(Layer(command.flags), session.namespace, problems)
        Refused.raise_for(problems)
    except Refused as error:
        yield Check("settings", "not usable", str(error))
        return
    files = config_files()
    profiles = f"; profiles: {', '.join(files.profiles)}" if files.profiles else ""
    yield Check(
        "settings", (", ".join(map(str, files.paths)) or "no dtrain.toml, so the defaults hold") + profiles
    )
    for check in backend_calls.call(config.backend_class, config.options, "diagnose", config.spec):
        yield Check(f"{config.spec.backend}: {check.subject}", check.finding, check.fix)
