"""Finds the user's login for a registry where Docker and Podman keep it: in files, or in a helper program."""

from __future__ import annotations

import base64
import json
import os
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .errors import ImageError
from .reference import DOCKER_HUB, Reference, registry_named

Credentials = Callable[[str], tuple[str, str] | None]  # returns a host's user name and password

_TOKEN_USER = "<token>"  # how a helper says that its secret is a refresh token
_HELPER_SECONDS = 60


@dataclass(frozen=True)
class RegistryLogin:
    user: str
    secret: str = field(repr=False)
    origin: str  # where the login was found, for messages

    @property
    def is_refresh_token(self) -> bool:
        return self.user == _TOKEN_USER

    def encoded(self) -> str:
        return base64.b64encode(f"{self.user}:{self.secret}".encode()).decode()

    def as_entry(self) -> dict[str, str]:
        """Returns the login as an entry of a credential file's `auths`."""
        return {"identitytoken": self.secret} if self.is_refresh_token else {"auth": self.encoded()}


def find_login(image: Reference, credentials: Credentials | None = None) -> RegistryLogin | None:
    if given := credentials and credentials(image.host):
        return RegistryLogin(*given, origin="the backend's account")
    for file in _files():
        try:
            if login := _login_in(file, image):
                return login
        except (ValueError, TypeError, AttributeError):
            raise _damaged(file) from None
    return None


def docker_folder() -> Path:
    return Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker")


def server_name(host: str) -> str:
    """Returns the key under which Docker stores a host's login."""
    return "https://index.docker.io/v1/" if host == DOCKER_HUB else host


def read_settings(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes().strip() or b"{}"))
    except OSError:
        return {}
    except (ValueError, TypeError):
        raise _damaged(file) from None


def _files() -> list[Path]:
    docker = docker_folder() / "config.json"
    if chosen := os.environ.get("REGISTRY_AUTH_FILE"):
        return [Path(chosen), docker]
    runtime = os.environ.get("XDG_RUNTIME_DIR")
    return [
        docker,
        Path(f"{runtime}/containers" if runtime else f"/run/containers/{os.getuid()}", "auth.json"),
        Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "containers", "auth.json"),
    ]


def _login_in(file: Path, image: Reference) -> RegistryLogin | None:
    settings = read_settings(file)
    helpers = {registry_named(name): helper for name, helper in (settings.get("credHelpers") or {}).items()}
    helper = helpers.get(image.host, settings.get("credsStore"))
    if helper and (login := _ask_helper(f"docker-credential-{helper}", image.host)):
        return login
    entries = settings.get("auths") or {}
    # Podman can keep a login for a part of a registry, and the longest match wins.
    for name in sorted((name for name in entries if _covers(name, image)), key=len, reverse=True):
        entry = entries[name]
        user, _, password = base64.b64decode(entry.get("auth", "")).decode().partition(":")
        if token := entry.get("identitytoken"):
            return RegistryLogin(_TOKEN_USER, token, str(file))
        if password := password or entry.get("password"):
            return RegistryLogin(user or entry.get("username", ""), password, str(file))
    return None


def _covers(name: str, image: Reference) -> bool:
    namespace = "" if "://" in name else name.partition("/")[2].strip("/")
    in_namespace = not namespace or f"{image.path}/".startswith(f"{namespace}/")
    return registry_named(name) == image.host and in_namespace


def _ask_helper(program: str, host: str) -> RegistryLogin | None:
    """Asks a credential helper for a login. Any failure gives None, since a public image needs no login."""
    try:
        done = subprocess.run(
            [program, "get"], input=server_name(host).encode(), capture_output=True, timeout=_HELPER_SECONDS
        )
        answer = json.loads(done.stdout)
        return RegistryLogin(answer["Username"], answer["Secret"], program) if answer["Secret"] else None
    except (OSError, subprocess.TimeoutExpired, ValueError, TypeError, KeyError):
        return None


def _damaged(file: Path) -> ImageError:
    return ImageError(f"{file} is not a valid credential file. Fix it, or remove it and log in again.")
