"""Chooses the builds of torch, JAX and TensorFlow that suit a node's GPUs and driver.

All three get the same major version of CUDA. NCCL and cuDNN of two major versions install to the same paths,
and then one framework fails on import.
"""

from __future__ import annotations

import os
import platform
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field

from ..protocol.launch import Packages, canonical
from ..system.gpus import Gpus

TORCH_INDEX = "https://download.pytorch.org/whl/"

Release = tuple[int, ...]

_NEWEST = (99,)
_TORCH_FAMILY = ("torch", "torchvision", "torchaudio")
_TENSORFLOWS = ("tensorflow", "tensorflow-cpu", "tensorflow-macos")
_FIRST_JAX_FOR_CUDA_13 = (0, 7, 2)
_OLDEST_DRIVERS = {11: 450, 12: 525, 13: 580}  # by CUDA's major version
_ON_THE_CPU = "{} gets no GPU libraries, since they can't be installed beside those of {}."
_CAPABILITIES = {
    model: capability
    for capability, models in {
        52: "M60",
        60: "P100",
        61: "P4 P40",
        70: "V100",
        75: "T4",
        80: "A100 A30",
        86: "A10 A10G A40",
        89: "L4 L40 L40S",
        90: "H100 H200 GH200",
        100: "B200 GB200",
        103: "B300 GB300",
        120: "RTX-PRO-6000",
    }.items()
    for model in models.split()
}


@dataclass(frozen=True)
class Hardware:
    nvidia: bool = False
    driver: int | None = None  # None if unknown, as when an image is built
    capabilities: frozenset[int] = frozenset()  # such as 75 for 7.5
    tpu: bool = False

    @classmethod
    def find(cls, models: tuple[str, ...], env: Mapping[str, str]) -> Hardware:
        """Returns the hardware that a process with `env` sees. If it sees no GPU, `models` decide."""
        gpus = Gpus(env)
        if visible := gpus.visible():
            return cls(True, gpus.driver(), frozenset(gpus.capabilities(visible)))
        if not models:
            return cls(tpu=os.path.exists("/dev/accel0") or any(name[:4] == "TPU_" for name in os.environ))
        if any(model.startswith("TPU") for model in models):
            return cls(tpu=True)
        known = (
            capability
            for name, capability in _CAPABILITIES.items()
            if any(f"{model}-".startswith(f"{name}-") for model in models)
        )
        return cls(sys.platform == "linux", None, frozenset(known))


@dataclass(frozen=True)
class _TorchBuild:
    tag: str  # the build's folder in PyTorch's index, or "" for the default index
    cuda: int
    first: Release
    last: Release
    capabilities: range

    def suits(self, hardware: Hardware) -> bool:
        if not self.tag and self.cuda < 13 and platform.machine() != "x86_64":  # such builds have no CUDA
            return False
        has_driver = hardware.driver is None or hardware.driver >= _OLDEST_DRIVERS[self.cuda]
        return has_driver and all(each in self.capabilities for each in hardware.capabilities)


# From the support matrix in PyTorch's RELEASE.md. Preferred builds come first.
_TORCH_BUILDS = (
    _TorchBuild("", 13, (2, 11), _NEWEST, range(75, 999)),
    _TorchBuild("", 12, (2, 8), (2, 10, 99), range(70, 122)),
    _TorchBuild("", 12, (2, 1), (2, 7, 99), range(50, 91)),
    _TorchBuild("", 11, (1, 13), (2, 0, 99), range(37, 91)),
    _TorchBuild("cu126", 12, (2, 6), (2, 14, 1), range(50, 91)),
    _TorchBuild("cu128", 12, (2, 7), (2, 11, 0), range(75, 122)),
    _TorchBuild("cu118", 11, (2, 0), (2, 7, 1), range(50, 91)),
)


@dataclass
class Builds:
    """Holds what pip is given in addition to the lines that the user asked for."""

    pins: dict[str, str]  # a version may have a suffix, such as +cu126
    relaxed: set[str] = field(default_factory=set)  # pins that may take an earlier version
    lines: list[str] = field(default_factory=list)
    constraints: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class BuildChooser:
    def __init__(
        self, packages: Packages, hardware: Hardware, present: Mapping[str, str], kept: Mapping[str, str]
    ) -> None:
        """`present` has the node's packages, and `kept` the subset that must stay unchanged."""
        self._hardware, self._present, self._main = hardware, present, packages.main_framework
        self._asked = {name_in(line): line for line in packages.asked}
        pins = packages.pins if packages.install_pins else {}
        self._pins = {name: version for name, version in pins.items() if name not in kept}
        self._installs = {*self._pins, *self._asked}
        if packages.install_pins and packages.asked and self._main not in present:
            self._installs.add(self._main)  # as a dependency of what was asked for
        self._is_locked = any("--hash" in line for line in packages.asked)

    def choices(self, missing: Mapping[str, str]) -> list[Builds]:
        """Returns the ways to install the `missing` pins for this hardware, the best first."""
        if self._is_locked or not self._hardware.nvidia:
            plain = Builds({name.removesuffix("-macos"): version for name, version in missing.items()})
            if self._hardware.tpu and "jax" in self._installs and not self._is_locked:
                plain.lines += [] if "libtpu" in self._present else ["jax[tpu]"]
            return [plain]
        if not self._chooses_torch():
            return [self._with_others(Builds(dict(missing)), self._cuda_of_node())]
        if self._main == "tensorflow":  # TensorFlow and torch each need exact versions of NCCL and cuDNN
            builds = self._with_torch(missing, "cpu", self._torch_release())
            builds.warnings.append(_ON_THE_CPU.format("torch", "TensorFlow"))
            return [self._with_others(builds, 12)]
        return [
            self._with_others(self._with_torch(missing, build.tag, build.last), build.cuda)
            for build in self._torch_builds()
        ] or [self._with_others(Builds(dict(missing)), 12)]

    def _chooses_torch(self) -> bool:
        """Tells whether torch is to be installed, and no requested line names its build."""
        has_index = any(TORCH_INDEX in line for line in self._asked.values())
        names_build = re.search(r"[+@]|===", self._asked.get("torch", ""))
        is_shipped = any(re.search(r"/torch-\d", line) for line in self._asked.values())
        return "torch" in self._installs and not (has_index or names_build or is_shipped)

    def _torch_builds(self) -> list[_TorchBuild]:
        """Returns the suitable builds of the wanted release, or else a build of the nearest older release."""
        release = self._torch_release()
        newest_cuda = 12 if "jax" in self._installs and not self._jax_has_cuda_13() else 13
        suitable = [each for each in _TORCH_BUILDS if each.suits(self._hardware) and each.cuda <= newest_cuda]
        if exact := [each for each in suitable if each.first <= release <= each.last]:
            # More drivers run CUDA 12.
            return exact if self._hardware.driver else sorted(exact, key=lambda each: each.cuda != 12)
        if "torch" in self._asked and release != _NEWEST:  # a requested version is never changed
            return []
        earlier = [each for each in suitable if each.tag and each.last < release]
        return sorted(earlier, key=lambda each: each.last)[-1:]

    def _with_torch(self, missing: Mapping[str, str], tag: str, last: Release) -> Builds:
        builds, release = Builds(dict(missing)), self._torch_release()
        suffix = f"+{tag}" if tag else ""
        for name in _TORCH_FAMILY:
            version = self._version_of(name)
            is_for_cpus = self._present.get(name, "").endswith("+cpu") and tag != "cpu"
            if is_for_cpus and name in self._installs:
                builds.constraints.append(f"{name}!={self._present[name]}")
            if name in self._pins and (tag or is_for_cpus):
                builds.pins[name] = self._pins[name] + (suffix if release <= last else "")
            elif tag and version:
                builds.constraints.append(f"{name}=={version}{suffix}")
        if not tag:
            return builds
        builds.lines.append(f"--extra-index-url {TORCH_INDEX}{tag}")
        if release > last:
            newest = ".".join(map(str, last))
            builds.constraints.append(f"torch<={newest}")
            builds.relaxed = self._pins.keys() & _TORCH_FAMILY[1:]
            if "torch" in self._pins:
                builds.pins["torch"] = newest + suffix
                builds.warnings.append(f"No torch after {newest} runs on the job's GPUs with their driver.")
        if (chosen := min(release, last)) != _NEWEST:  # newer versions would come from the default index
            builds.constraints += [f"torchvision<0.{chosen[1] + 16}", f"torchaudio<2.{chosen[1] + 1}"]
        return builds

    def _with_others(self, builds: Builds, cuda: int) -> Builds:
        """Adds JAX's and TensorFlow's libraries for `cuda`, a major version of CUDA."""
        has_plugin = any(name.startswith(("jax-cuda", "jax-rocm")) for name in self._present)
        if "jax" in self._installs and "[" not in self._asked.get("jax", ""):
            if cuda == 12 or (cuda == 13 and self._jax_has_cuda_13()):
                builds.lines += [] if has_plugin and "jax" not in self._asked else [f"jax[cuda{cuda}]"]
            else:
                builds.warnings.append(_ON_THE_CPU.format("JAX", f"CUDA {cuda}"))
        if self._installs.isdisjoint(_TENSORFLOWS) or "tensorflow-cpu" in self._asked:
            return builds
        is_nodes = "tensorflow" in self._present and "tensorflow" not in self._installs
        if is_nodes or "[" in self._asked.get("tensorflow", ""):
            return builds
        versions = [self._pins[name] for name in _TENSORFLOWS if name in self._pins]
        builds.pins = {name: version for name, version in builds.pins.items() if name not in _TENSORFLOWS}
        if versions:
            builds.pins["tensorflow"] = versions[0]
        if self._main != "tensorflow" and "torch" in self._installs:
            builds.warnings.append(_ON_THE_CPU.format("TensorFlow", "torch"))
        elif cuda == 13:
            builds.warnings.append(_ON_THE_CPU.format("TensorFlow", "CUDA 13"))
        else:
            builds.lines.append("tensorflow[and-cuda]")
        return builds

    def _cuda_of_node(self) -> int:
        """Returns CUDA's major version in the user's torch or the node's libraries, or else 12."""
        asked = [line for name, line in self._asked.items() if name == "torch" or TORCH_INDEX in line]
        present = [f"{name}={version}" for name, version in self._present.items()]
        found = re.search(r"(?:[+/]|nvidia-(?:nccl|cudnn)-)cu(1[1-3])", " ".join([*asked, *present]))
        return int(found[1]) if found else 12

    def _jax_has_cuda_13(self) -> bool:
        is_recent = _release(self._version_of("jax")) >= _FIRST_JAX_FOR_CUDA_13
        return is_recent and sys.version_info >= (3, 11)

    def _torch_release(self) -> Release:
        return _release(self._version_of("torch"))

    def _version_of(self, name: str) -> str | None:
        """Returns the exact version that is wanted, if there is one."""
        found = re.search(r"==\s*([\d.]+\d)\s*(;|$)", self._asked.get(name, ""))
        return found[1] if found else self._pins.get(name)


def name_in(line: str) -> str:
    """Returns the distribution that a line of a requirements file names, or the line if it names none."""
    found = re.match(r"\w[\w.-]*", line)
    return canonical(found[0]) if found else line


def _release(version: str | None) -> Release:
    numbers = [int(each) for each in re.findall(r"\d+", version or "")]
    return tuple([*numbers, 0, 0][:3]) if numbers else _NEWEST
