"""Installs a job's packages in an environment on top of the node's own, which is cached by its content.

The agent runs this in a separate process, and logs what it prints.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
import re
import shutil
import site
import subprocess
import sys
import tempfile
import venv
from collections.abc import Callable, Mapping
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from ..protocol.launch import SHIPPED_PACKAGES, Launch, Packages, canonical
from ..system.files import write_atomically
from .builds import TORCH_INDEX, BuildChooser, Builds, Hardware, name_in

CACHE_VARIABLE = "DTRAIN_CACHE"

# An image's GPU or TPU build of these packages fits its drivers, and PyPI's may not.
_FRAMEWORKS = {"torch", "torchvision", "torchaudio", "torch-xla", "tensorflow", "tf-keras", "jax", "jaxlib"}
_ACCELERATED = re.compile(
    r"(nvidia-cu|jax-(cuda|rocm)|libtpu|torch-xla|tensorflow=).*|.*=.*(\+cu|\+rocm|\.nv).*"
)
_OTHER_NAMES = {"tensorflow-cpu": "tensorflow", "tensorflow-macos": "tensorflow"}
_UNAVAILABLE = re.compile(
    r"No matching distribution found for ([\w.-]+)|Package '([\w.-]+)' requires a different"
)
_COMPLETE = "versions.json"  # written last, so it marks an environment as complete
_VERSIONS = (
    "import json, importlib.metadata as m; "
    "print(json.dumps([(each.metadata['Name'], each.version) for each in m.distributions()]))"
)


class InstallError(Exception):
    """Raised when the packages can't be installed."""


def main(bundle: Path, launch: Path, answer: Path) -> int:
    """Writes to `answer` the ranks' interpreter, and how its packages differ from the kernel's."""
    job = Launch.read(launch)
    packages, warnings = job.packages, list[str]()
    try:
        # An attached driver sees no GPU, but tasks that share its environment may use any of the machine's.
        python, versions = provide(packages, bundle, {} if job.attached else os.environ, warnings.extend)
    except (InstallError, OSError) as error:
        print(f"The packages could not be installed: {error}")  # an image's build shows only stdout
        answer.write_text(json.dumps({"error": str(error)}))
        return 1
    warnings += [
        f"The job has {f'{name} {found}' if found else f'no {name}'}, where the kernel has {wanted}."
        for name, wanted in packages.pins.items()
        if (found := _version_in(versions, name)) != wanted
    ]
    answer.write_text(json.dumps({"python": python, "warnings": warnings}))
    return 0


def provide(
    packages: Packages,
    bundle: Path,
    env: Mapping[str, str] = os.environ,
    warn: Callable[[list[str]], object] = id,
) -> tuple[str, dict[str, str]]:
    """Returns an interpreter that has the packages, built for the GPUs that `env` shows, and its versions."""
    present = _by_name([(each.metadata["Name"], each.version) for each in metadata.distributions()])
    hardware = Hardware.find(packages.accelerators, env)
    kept = _kept(packages, present, hardware)
    missing = {
        name: version
        for name, version in (packages.pins.items() if packages.install_pins else ())
        if _version_in(present, name) != version and not _version_in(kept, name)
    }
    choices = BuildChooser(packages, hardware, present, kept).choices(missing)
    if not (choices[0].pins or choices[0].lines or packages.asked):
        return sys.executable, present

    key = [os.path.realpath(sys.executable), sys.version, _own_site_folders(), present, vars(packages)]
    options = [
        (_digest(json.dumps([key, each.pins, each.lines], sort_keys=True), bundle / SHIPPED_PACKAGES), each)
        for each in choices
    ]
    # An image was built before its driver was known, so accept a built option even if it is not the best.
    digest, builds = next((each for each in options if _is_built(each[0])), options[0])
    warn(builds.warnings)
    folder = _environment_folder(digest)
    python, versions = folder / "bin" / "python", folder / _COMPLETE
    if not versions.exists():
        with open(f"{folder}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not versions.exists():
                print("Building the job's environment. Later jobs with these packages will find it ready.")
                _create(folder)
                _install(python, bundle, packages, builds, kept)
                listed = subprocess.run([python, "-I", "-c", _VERSIONS], capture_output=True).stdout
                _check_torch(builds, _by_name(json.loads(listed or b"[]")))
                write_atomically(versions, listed or b"[]", mode=0o666)
    return str(python), _by_name(json.loads(versions.read_bytes()))


def _kept(packages: Packages, present: dict[str, str], hardware: Hardware) -> dict[str, str]:
    """Returns the node's packages that must stay unchanged, with their versions."""
    accelerated = any(_ACCELERATED.fullmatch(f"{name}={version}") for name, version in present.items())
    frameworks = set(_FRAMEWORKS if accelerated else ())
    if hardware.nvidia:
        frameworks -= {name for name, version in present.items() if version.endswith("+cpu")}
        if "torch" in map(name_in, packages.asked):  # torchvision and torchaudio must match torch's build
            frameworks -= {"torchvision", "torchaudio"}
    return {name: present[name] for name in present.keys() & {*packages.keep, *frameworks}}


def _check_torch(builds: Builds, versions: dict[str, str]) -> None:
    """Raises if pip has fallen back to another build of torch, so that the environment is not cached."""
    tag = builds.pins.get("torch", "").partition("+")[2]
    if tag and not versions.get("torch", "").endswith(f"+{tag}"):
        raise InstallError(
            f"on these GPUs the packages need torch's {tag} build, which pip could not get from "
            f"{TORCH_INDEX}{tag}. Let the nodes reach that, or give a mirror of it in PIP_EXTRA_INDEX_URL"
        )


def _create(folder: Path) -> None:
    venv.create(folder, clear=True, symlinks=True)
    [packages] = folder.glob("lib/*/site-packages")
    # Use a .pth file, since system_site_packages would skip the node's own virtual environment.
    lines = [f"import site; site.addsitedir({each!r})\n" for each in _own_site_folders()]
    (packages / "zz-node.pth").write_text("".join(lines), encoding="utf-8")
    python = folder / "bin" / "python"
    if not find_spec("pip") and subprocess.call([python, "-m", "ensurepip", "--default-pip"]):
        raise InstallError(
            f"{sys.executable} has no pip. Install it with --setup, or use an image that has it"
        )


def _install(python: Path, bundle: Path, packages: Packages, builds: Builds, kept: dict[str, str]) -> None:
    """Runs pip. A pin that this Python can't satisfy is relaxed to the newest earlier version that it can."""
    named, pins, relaxed = set(map(name_in, packages.asked)), builds.pins, set(builds.relaxed)
    with tempfile.TemporaryDirectory() as scratch:
        if (bundle / SHIPPED_PACKAGES).is_dir():  # a copy, since pip builds a source folder in place
            shutil.copytree(bundle / SHIPPED_PACKAGES, Path(scratch, SHIPPED_PACKAGES))
        held = [f"{name}=={version}" for name, version in kept.items() if name not in named]
        Path(scratch, "kept.txt").write_text("\n".join([*held, *builds.constraints]), encoding="utf-8")
        while True:
            lines = [
                f"{name}<={version.partition('+')[0]}" if name in relaxed else f"{name}=={version}"
                for name, version in pins.items()
            ]
            lines += [*packages.asked, *builds.lines]  # last, since a --index-url forgets the extra ones
            Path(scratch, "wanted.txt").write_text("\n".join(lines), encoding="utf-8")
            hashed = any("--hash" in line for line in packages.asked)  # hashes rule out plain constraints
            output = _pip(python, ["-r", "wanted.txt", *([] if hashed else ["-c", "kept.txt"])], scratch)
            if output is None:
                return
            unavailable = {canonical("".join(names)) for names in _UNAVAILABLE.findall(output)} & pins.keys()
            loosened = (unavailable or (pins.keys() if "ResolutionImpossible" in output else set())) - relaxed
            if not loosened:
                errors = [line[7:] for line in output.splitlines() if line.startswith("ERROR: ")]
                raise InstallError(f"pip says: {(errors or output.splitlines() or ['nothing'])[-1]}")
            print(f"Trying again with earlier versions allowed for {', '.join(sorted(loosened))}.")
            relaxed |= loosened


def _pip(python: Path, arguments: list[str], folder: str) -> str | None:
    """Runs `pip install`. Returns its output if it failed, and otherwise None."""
    quiet = ["--disable-pip-version-check", "--no-input", "--no-warn-script-location", "--progress-bar=off"]
    env = {**os.environ, "PIP_USER": "0", "PIP_ROOT_USER_ACTION": "ignore"}
    command = [str(python), "-m", "pip", "install", *quiet, *arguments]
    output = []
    with subprocess.Popen(
        command, cwd=folder, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as pip:
        for line in pip.stdout or ():
            output.append(line.decode(errors="replace"))
            if not line.startswith(b"Requirement already satisfied"):
                print(output[-1], end="")
    return "".join(output) if pip.returncode else None


def _own_site_folders() -> list[str]:
    user = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    return [folder for folder in (*user, *site.getsitepackages()) if os.path.isdir(folder)]


def _by_name(versions: list[tuple[str, str]]) -> dict[str, str]:
    """Returns versions by canonical name. If a package is there twice, the first on the path wins."""
    return {canonical(name): version for name, version in reversed(versions) if name}


def _version_in(versions: dict[str, str], name: str) -> str | None:
    """Returns a package's version without a suffix such as +cpu. All builds of TensorFlow count as one."""
    family = _OTHER_NAMES.get(name, name)
    found = (version for each, version in versions.items() if _OTHER_NAMES.get(each, each) == family)
    return next((version.partition("+")[0] for version in found), None)


def writable_cache(name: str) -> Path | None:
    """Creates a folder in the node's cache and returns it, or None: a container's user may have no home."""
    with contextlib.suppress(OSError):
        (cache := cache_folder() / name).mkdir(parents=True, exist_ok=True)
        return cache if os.access(cache, os.W_OK) else None
    return None


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "jupyter-dtrain")
    return Path(os.environ.get(CACHE_VARIABLE) or usual).absolute()


def _is_built(digest: str) -> bool:
    return os.path.exists(cache_folder() / "environments" / digest / _COMPLETE)


def _environment_folder(digest: str) -> Path:
    if _is_built(digest) or writable_cache("environments"):
        return cache_folder() / "environments" / digest
    return Path(tempfile.mkdtemp(prefix="dtrain-"), digest)


def _digest(key: str, shipped: Path) -> str:
    digest = hashlib.sha256(key.encode())
    for path in sorted(filter(Path.is_file, shipped.rglob("*"))):
        digest.update(os.fsencode(path.relative_to(shipped)) + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:24]
