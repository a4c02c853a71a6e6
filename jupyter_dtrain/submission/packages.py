"""Chooses the packages that a job's nodes install: the user's, storage drivers, engines and TPU builds."""

from __future__ import annotations

import os
import re
import subprocess
import sys
from collections.abc import Mapping
from importlib.util import find_spec

from ..backends.base import NodePython
from ..capture.files.requirements import Requirements, add_installed
from ..errors import Refused
from ..runtime.protocol.launch import Source
from .config import JobConfig

_ENGINE_PACKAGES = {"ray": "ray", "dask": "distributed"}
_HAS_PACKAGE = "import importlib.util, sys; sys.exit(not importlib.util.find_spec(sys.argv[1]))"

_TORCH_XLA = ((2, 8), (2, 9))  # the releases whose libtpu is on PyPI; each needs torch of the same version
# The build that Google's training manual names. A node fetches the libtpu that goes with it.
_TENSORFLOW = (
    "tensorflow @ https://storage.googleapis.com/cloud-tpu-tpuvm-artifacts/tensorflow/tf-2.15.0/"
    "tensorflow-2.15.0-cp310-cp310-manylinux_2_17_x86_64.manylinux2014_x86_64.whl"
)
_TENSORFLOW_NAMES = {"tensorflow", "tensorflow-cpu", "tensorflow-macos"}


def choose_requirements(
    config: JobConfig, modules: set[str], framework: str, python: NodePython
) -> Requirements:
    """Returns the packages that were asked for, with those that the `modules`, data and framework need."""
    requirements = config.requirements.copy()
    if not python.is_kernels and not config.spec.requirements:
        add_installed(requirements, modules, pins_only=python.is_users)
    add_drivers(requirements, config.data, python)
    if framework != config.backend.engine:  # the backend's own cluster has its engine already
        add_engine(requirements, framework, python)
    add_tpu_builds(requirements, config, framework, python)
    return requirements


def add_engine(requirements: Requirements, framework: str, python: NodePython) -> None:
    """Adds Ray or Dask, even if the code never imports it or --requirements leaves it out."""
    package = _ENGINE_PACKAGES.get(framework)
    if package is None or package in {*requirements.names(), *python.keep}:
        return
    if python.is_kernels or python.is_users:
        if not requirements.lines and _lacks(python, package):  # a requirement may depend on the package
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
    """Raises `Refused` if a Python on this machine has no MPI launcher. Remote nodes check themselves."""
    from ..runtime.frameworks.mpi.launchers import NoLauncher, find_launcher

    if python.is_kernels or python.interpreter:
        try:
            find_launcher(python.interpreter or sys.executable, {**os.environ, **env})
        except NoLauncher as error:
            raise Refused(". ".join(error.args)) from None


def is_locked(requirements: Requirements) -> bool:
    """Returns whether the requirements have hashes, in which case pip accepts no line without one."""
    return any("--hash" in line for line in requirements.lines)


def _lacks(python: NodePython, package: str) -> bool:
    if python.interpreter:
        return subprocess.run([python.interpreter, "-c", _HAS_PACKAGE, package]).returncode != 0
    return python.is_kernels and not find_spec(package)


def add_tpu_builds(requirements: Requirements, config: JobConfig, framework: str, python: NodePython) -> None:
    """Replaces the kernel's torch or TensorFlow with the build for TPUs, which lags behind it.

    An environment that the user has chosen, such as an image, is left as it is.
    """
    pool = config.pools[0]
    has_tpu = pool.accelerator and pool.accelerator.type.startswith("TPU")
    is_chosen = pool.image or config.spec.dockerfile or python.is_users or python.is_kernels
    if not has_tpu or is_chosen or is_locked(requirements):
        return
    if framework == "torch" and "torch-xla" not in requirements.names():
        version = "{}.{}".format(*_torch_xla_for(requirements))
        lines = [f"torch=={version}.*", f"torch-xla[tpu]=={version}.*"]
        _replace(requirements, {"torch", "torch-xla"}, version, lines, ("torchvision", "torchaudio"))
    elif framework == "tensorflow":
        if named := sorted(_TENSORFLOW_NAMES & requirements.names()):
            raise Refused(
                f"A TPU needs its own build of TensorFlow, and the job asks for {named[0]}. Leave that out "
                "of --pip and --requirements, or give an --image that has such a build and its libtpu."
            )
        _replace(requirements, _TENSORFLOW_NAMES, "2.15", [_TENSORFLOW], ("keras", "tf-keras", "numpy"))


def _torch_xla_for(requirements: Requirements) -> tuple[int, int]:
    """Returns the torch_xla release nearest to the kernel's torch, among those that --pip allows."""
    from packaging.specifiers import SpecifierSet

    found = (re.match(r"torch\s*([<>=!~][^;#]*)", line, re.IGNORECASE) for line in requirements.lines)
    asked = SpecifierSet(",".join(each[1] for each in found if each))
    allowed = [
        each for each in _TORCH_XLA if any(asked.contains("{}.{}.{}".format(*each, n)) for n in (0, 1))
    ]
    if not allowed:
        known = " or ".join("{}.{}".format(*each) for each in _TORCH_XLA)
        raise Refused(
            f"On a TPU, torch needs the torch_xla of its own version, which is {known}, and the job asks for "
            f"torch{asked}. Allow one of those, or name the pair with --pip 'torch_xla[tpu]==VERSION'."
        )
    in_kernel = tuple(map(int, re.findall(r"\d+", requirements.pins.get("torch", ""))[:2])) or allowed[-1]
    return max((each for each in allowed if each <= in_kernel), default=allowed[0])


def _replace(
    requirements: Requirements, names: set[str], version: str, lines: list[str], dependents: tuple[str, ...]
) -> None:
    """Swaps the pins of `names` for `lines`, and leaves the versions of the `dependents` to pip."""
    for name in sorted(names & requirements.pins.keys()):
        if not (in_kernel := requirements.pins.pop(name)).startswith(f"{version}."):
            requirements.warnings.append(
                f"The job has {name} {version}, the build for TPUs, where the kernel has {in_kernel}."
            )
    requirements.lines += [*lines, *(name for name in dependents if requirements.pins.pop(name, None))]


def add_drivers(requirements: Requirements, data: Mapping[str, Source], python: NodePython) -> None:
    """Adds the drivers of the object stores from which the nodes read --data."""
    if is_locked(requirements):
        return
    drivers = {
        each.driver for each in data.values() if each.driver and (each.lacks_driver or not python.is_kernels)
    }
    requirements.lines += sorted(drivers - requirements.names() - requirements.pins.keys())
