"""Finds a working container engine (Docker, Podman or Buildah), and pulls, builds and pushes with it."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import subprocess
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from ..storage.hosts import is_loopback
from .dockerfiles import Dockerfile
from .errors import ImageError
from .logins import Credentials, docker_folder, find_login, read_settings, server_name
from .reference import Reference

ENGINE_VARIABLE = "DTRAIN_ENGINE"
ENGINES = ("docker", "podman", "buildah")

_PROXY_VARIABLES = [
    spelling(f"{kind}_proxy")
    for kind in ("http", "https", "ftp", "all", "no")
    for spelling in (str, str.upper)
]
_PROBE_SECONDS = 20
_LINES_QUOTED = 12


class NoEngine(ImageError):
    """Raised when no container engine works. The message says what is wrong with each."""


@dataclass(frozen=True)
class ContainerEngine:
    name: str
    env: dict[str, str] = field(default_factory=dict)
    progress: Callable[[str], object] = id  # called with each line that the engine prints

    @property
    def isolation(self) -> list[str]:
        """Returns Buildah's isolation flag. It defaults to chroot, which works even inside a container."""
        chosen = os.environ.get("BUILDAH_ISOLATION") or "chroot"
        return [f"--isolation={chosen}"] if self.name == "buildah" else []

    def id_of(self, image: str) -> str | None:
        """Returns an image's id, or None if the image is not on this machine."""
        key = "FromImageID" if self.name == "buildah" else "Id"
        found = self.ask("inspect", "--type=image", f"--format={{{{.{key}}}}}", image)
        return found and found.removeprefix("sha256:")

    def pull(self, image: Reference, *options: str) -> None:
        self._run(f"pull {image}", "pull", *options, *self._plain_http(image), str(image))

    def build(self, dockerfile: Dockerfile, tag: str, platform: str | None = None) -> None:
        options = [f"--platform={platform}"] if platform else []
        # Pull plain-HTTP images first, since --tls-verify=false on the build would apply to every registry.
        for image in filter(self._plain_http, dockerfile.images()):
            self.pull(image, *options)
        if self.name == "docker":  # other engines pass proxies on. Names only: a value may hold a password.
            options += [f"--build-arg={name}" for name in _PROXY_VARIABLES if name in os.environ]
        if dockerfile.base:
            options.append(f"--build-arg=BASE={dockerfile.base}")
        options += [*self.isolation, "--network=host", f"--file={dockerfile.path}", f"--tag={tag}"]
        self._run("build the image", "build", *options, str(dockerfile.path.parent))

    def push(self, image: Reference) -> None:
        self._run(f"push {image}", "push", *self._plain_http(image), str(image))

    def ask(self, *arguments: str) -> str | None:
        """Runs a quick engine command and returns its output, or None if it fails."""
        done = subprocess.run(
            [self.name, *arguments], stdin=subprocess.DEVNULL, capture_output=True, env=os.environ | self.env
        )
        return None if done.returncode else done.stdout.decode(errors="replace").strip()

    @contextlib.contextmanager
    def logged_in(self, images: Iterable[Reference], credentials: Credentials | None) -> Iterator[Self]:
        """Yields an engine that has our logins for these images, without changing the user's files."""
        logins = {image.host: login for image in images if (login := find_login(image, credentials))}
        if not logins:
            yield self
            return
        own = docker_folder()
        settings = read_settings(own / "config.json")
        settings.pop("credsStore", None)  # a credential store would override the logins in the file
        helpers = settings.get("credHelpers") or {}
        settings["credHelpers"] = {host: helper for host, helper in helpers.items() if host not in logins}
        entries = {server_name(host): login.as_entry() for host, login in logins.items()}
        settings["auths"] = (settings.get("auths") or {}) | entries
        with tempfile.TemporaryDirectory(prefix="dtrain-") as folder:
            file = Path(folder, "config.json")
            file.write_text(json.dumps(settings))
            for entry in own.glob("*"):  # contexts and plug-ins
                if entry.name != file.name:
                    Path(folder, entry.name).symlink_to(entry.absolute())
            yield replace(self, env={"DOCKER_CONFIG": folder, "REGISTRY_AUTH_FILE": str(file)})

    def _plain_http(self, image: Reference) -> list[str]:
        """Returns the flag that allows plain HTTP to a loopback registry. Docker needs none."""
        return ["--tls-verify=false"] if self.name != "docker" and is_loopback(image.host) else []

    def _run(self, purpose: str, *arguments: str) -> None:
        last: deque[str] = deque(maxlen=_LINES_QUOTED)
        with subprocess.Popen(
            [self.name, *arguments],
            env=os.environ | self.env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        ) as process:
            for line in filter(None, map(str.rstrip, process.stdout or ())):
                last.append(f"  {line}")
                self.progress(line)
        if process.returncode:
            raise ImageError("\n".join([f"{self.name} could not {purpose}. It ended with:", *last]))


def find_engine(progress: Callable[[str], object] = id) -> ContainerEngine:
    chosen = os.environ.get(ENGINE_VARIABLE)
    if chosen and chosen not in ENGINES:
        raise NoEngine(f"{ENGINE_VARIABLE} is `{chosen}`, and not one of {', '.join(ENGINES)}")
    problems = []
    for name in [chosen] if chosen else ENGINES:
        if not (problem := _problem_with(name)):
            return ContainerEngine(name, progress=progress)
        problems.append(f"{name} {problem}")
    raise NoEngine("; ".join(problems))


def _problem_with(name: str) -> str | None:
    if not shutil.which(name):
        return "is not installed"
    try:
        done = subprocess.run(
            [name, "info"], stdin=subprocess.DEVNULL, capture_output=True, timeout=_PROBE_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired):
        return "does not answer"
    first_line = done.stderr.decode(errors="replace").strip().partition("\n")[0]
    return f"says `{first_line[:200]}`" if done.returncode else None
