"""Sees to it that nodes which are to form a cluster of Ray or Dask have that engine, and MPI a launcher."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Mapping
from importlib.util import find_spec

from ..backends.base import NodePython
from ..capture.files.requirements import Requirements, add_installed
from ..errors import Refused

_PACKAGES = {"ray": "ray", "dask": "distributed"}
_HAS_PACKAGE = "import importlib.util, sys; sys.exit(not importlib.util.find_spec(sys.argv[1]))"


def add_engine(requirements: Requirements, framework: str, python: NodePython) -> None:
    """Also where the code never imports it, or --requirements leaves it out."""
    package = _PACKAGES.get(framework)
    if package is None or package in {*requirements.names(), *python.keep}:
        return
    if python.is_kernels or python.is_users:
        if not requirements.lines and _lacks(python, package):  # what is asked for may bring it along
            where = python.interpreter or "this Python"
            raise Refused(
                f"--framework {framework} needs the package {package}, which {where} lacks. "
                f"Install it there, or add --pip {package}."
            )
    elif find_spec(package):
        if package not in requirements.pins and not is_locked(requirements):
            add_installed(requirements, {package})
    elif not is_locked(requirements):
        requirements.lines.append(package)


def check_launcher(python: NodePython, env: Mapping[str, str]) -> None:
    """Only for a Python of this machine. Elsewhere each node checks for itself."""
    from ..runtime.frameworks.mpi.launchers import NoLauncher, find_launcher

    if python.is_kernels or python.interpreter:
        try:
            find_launcher(python.interpreter or sys.executable, {**os.environ, **env})
        except NoLauncher as error:
            raise Refused(". ".join(error.args)) from None


def is_locked(requirements: Requirements) -> bool:
    """Then pip takes no line without a hash."""
    return any("--hash" in line for line in requirements.lines)


def _lacks(python: NodePython, package: str) -> bool:
    if python.interpreter:
        return subprocess.run([python.interpreter, "-c", _HAS_PACKAGE, package]).returncode != 0
    return python.is_kernels and not find_spec(package)
