"""Builds base images with a container engine, and caches each in the registry by its Dockerfile's hash."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from ..bundle.formats import write_environment
from ..runtime.protocol.launch import Launch, Packages
from ..runtime.setup.packages import CACHE_VARIABLE
from .container_engines import NoEngine, find_engine
from .dockerfiles import Dockerfile
from .errors import ImageError
from .logins import Credentials
from .manifests import PLATFORM
from .reference import Reference
from .repository import Repository

LEFT_TO_THE_NODE = "The packages will be installed each time that the image starts"

_INSTALLS_PACKAGES = f"""\
ARG BASE
FROM ${{BASE}}
ENV {CACHE_VARIABLE}=/opt/dtrain/cache
COPY dtrain /opt/dtrain
WORKDIR /opt/dtrain/environment
RUN ["python3", "-B", "lib", "packages", "launch.json", "/dev/null"]
WORKDIR /tmp
"""


class BaseBuilder:
    def __init__(
        self, target: Repository, credentials: Credentials | None, progress: Callable[[str], object]
    ):
        self._target, self._credentials, self._progress = target, credentials, progress

    def from_dockerfile(self, path: Path, base: Reference) -> Reference:
        try:
            return self._build_once(Dockerfile.read(path, base), f"Building {path.name}")
        except NoEngine as error:
            raise ImageError(
                f"--dockerfile needs Docker, Podman or Buildah, and none works here: {error}. "
                "Install one, or build the image elsewhere and give it as --image."
            ) from None

    def with_packages(self, base: Reference, bundle: Path, packages: Packages) -> Reference:
        """Returns `base` with the job's packages installed, or unchanged if they can't be built in."""
        if any("${" in line for line in packages.asked):
            self._progress(f"{LEFT_TO_THE_NODE}, since they need a secret, which no image may hold.")
            return base
        with tempfile.TemporaryDirectory(prefix="dtrain-") as folder:
            dockerfile = _write_context(Path(folder), bundle, packages)
            try:
                return self._build_once(Dockerfile.read(dockerfile, base), "Installing the packages")
            except NoEngine as error:
                self._progress(f"{LEFT_TO_THE_NODE}, since no container engine works here: {error}.")
                return base

    def _build_once(self, dockerfile: Dockerfile, activity: str) -> Reference:
        """Returns the image that a Dockerfile gives, and builds and pushes it if the registry lacks it."""
        if base := dockerfile.base:  # pin the base, so that a tag that has moved causes a new build
            with closing(Repository(base, self._credentials)) as source:
                dockerfile = replace(dockerfile, base=base.at(source.digest(base.version)))
        built = self._target.name.tagged(f"base-{dockerfile.digest()[:32]}")
        if not self._target.has_image(built.tag):
            engine = find_engine(self._progress)
            self._progress(f"{activity} with {engine.name}")
            with engine.logged_in(dockerfile.images(), self._credentials) as builder:
                builder.build(dockerfile, str(built), PLATFORM)
            with engine.logged_in([built], self._credentials) as pusher:  # the token may have expired
                pusher.push(built)
        return built


def _write_context(folder: Path, bundle: Path, packages: Packages) -> Path:
    top = folder / "dtrain"
    write_environment(bundle, Launch("", "none", (), packages=packages), top / "environment")
    # The base image's user, who may be anyone, must be able to read these files and write the cache.
    for path in (top, *top.rglob("*")):
        path.chmod(0o755 if path.stat().st_mode & 0o100 else 0o644)
    (top / "cache").mkdir()
    (top / "cache").chmod(0o777)
    (folder / "Dockerfile").write_text(_INSTALLS_PACKAGES)
    return folder / "Dockerfile"
