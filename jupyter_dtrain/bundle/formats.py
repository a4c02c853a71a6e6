"""Turns a bundle into the forms that run by themselves: a folder, an sdist and a Docker build context."""

from __future__ import annotations

import re
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from string import Template

from ..runtime.protocol.launch import SHIPPED_PACKAGES, Launch
from . import archives

_TEMPLATES = Path(__file__).parent / "templates"


def make_runnable(bundle: Path, launch: Launch, requirements: Sequence[str], **facts: str) -> None:
    """Adds what `python BUNDLE` needs, and a README that gives the `facts`."""
    _fill("main.py", bundle / "__main__.py")
    _fill("README.md", bundle / "README.md", framework=launch.framework, **facts)
    (bundle / "launch.json").write_text(launch.to_json(), encoding="utf-8")
    (bundle / "requirements.txt").write_text("".join(f"{line}\n" for line in requirements), encoding="utf-8")


def module_name(job_name: str) -> str:
    """Returns a package name for a job, with a suffix so that it can't shadow a module such as `train`."""
    words = re.findall(r"[a-z0-9]+", job_name.lower())
    name = "_".join([*words, "job"])
    return name if name.isidentifier() else f"job_{name}"


def write_sdist(members: Iterable[tuple[str, Path]], name: str, digest: str, into: Path) -> Path:
    """Writes an sdist that installs a bundle's `members` as the package `name`. Returns its path."""
    version = f"0+h{digest[:12]}"
    path = into / f"{name}-{version}.tar.gz"
    with (
        tempfile.TemporaryDirectory() as folder,
        path.open("wb") as file,
        archives.compressed(file) as output,
    ):
        top = Path(folder)
        for template in ("pyproject.toml", "build_wheel.py"):
            _fill(template, top / template, name=name, version=version)
        (top / "PKG-INFO").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        stem = f"{name}-{version}"
        inside = [*archives.members(top), *((f"{name}/{place}", path) for place, path in members)]
        archives.write_tar([(stem, top), *((f"{stem}/{place}", path) for place, path in inside)], output)
    return path


def write_docker_context(bundle: Path, launch: Launch, base: str, into: Path) -> None:
    """Writes a Docker build context, and moves the bundle into it."""
    write_environment(bundle, launch, into / "environment")
    _fill("Dockerfile", into / "Dockerfile", base=base)
    bundle.rename(into / "job")


def write_environment(bundle: Path, launch: Launch, into: Path) -> None:
    """Copies what installing a job's packages needs, and nothing that changes with the job's code."""
    for name in ("lib", SHIPPED_PACKAGES):
        if (bundle / name).exists():
            shutil.copytree(bundle / name, into / name, ignore=shutil.ignore_patterns("__pycache__"))
    only_packages = Launch("", "none", (), packages=launch.packages)
    (into / "launch.json").write_text(only_packages.to_json(), encoding="utf-8")


def _fill(template: str, target: Path, **values: str) -> None:
    text = (_TEMPLATES / f"{template}.txt").read_text(encoding="utf-8")
    target.write_text(Template(text).substitute(values), encoding="utf-8")
