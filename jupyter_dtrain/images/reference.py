"""Parses and checks image names: [HOST/]PATH[:TAG][@DIGEST]."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from .errors import ImageError

DOCKER_HUB = "docker.io"
DIGEST = re.compile(r"sha256:[0-9a-f]{64}")

_HUB_ALIASES = ("index.docker.io", "registry-1.docker.io")
_LABEL = r"[a-z0-9]([a-z0-9-]*[a-z0-9])?"
_HOST = re.compile(rf"({_LABEL}(\.{_LABEL})*|\[[0-9a-f:]+\])(:(?P<port>[0-9]{{1,5}}))?")
_PART = re.compile(r"[a-z0-9]+((\.|__?|-+)[a-z0-9]+)*")
_TAG = re.compile(r"\w[\w.-]{0,127}", re.ASCII)
_LONGEST_PATH = 255


@dataclass(frozen=True)
class Reference:
    host: str
    path: str
    tag: str = ""
    digest: str = ""

    @classmethod
    def parse(cls, text: str, *, repository: bool = False) -> Reference:
        if problem := problem_with(text, repository=repository):
            raise ImageError(f"{text}: {problem}")
        return _split(text)

    @property
    def repository(self) -> str:
        return f"{self.host}/{self.path}"

    @property
    def version(self) -> str:
        return self.digest or self.tag or "latest"

    def at(self, digest: str) -> Reference:
        return replace(self, tag="", digest=digest)

    def tagged(self, tag: str) -> Reference:
        return replace(self, tag=tag, digest="")

    def __str__(self) -> str:
        return f"{self.repository}{'@' if self.digest else ':'}{self.version}"


def problem_with(reference: str, *, repository: bool = False) -> str | None:
    """Returns what is wrong with an image's name, or None. A `repository` may have no tag or digest."""
    if "://" in reference:
        return f"an image's name has no scheme. Write {reference.partition('://')[2]}"
    parsed = _split(reference)
    host = _HOST.fullmatch(parsed.host)
    if not host or int(host["port"] or 0) > 65535:
        return f"`{parsed.host}` is not a registry's host. Write HOST[:PORT]/PATH."
    if len(parsed.path) > _LONGEST_PATH or not all(map(_PART.fullmatch, parsed.path.split("/"))):
        return (
            "a repository's path has lower-case letters and digits, joined by `/`, `.`, `_` or `-`, "
            "as in ghcr.io/team/trainer."
        )
    has_tag = ":" in reference.partition("@")[0].rpartition("/")[2]
    if has_tag and not _TAG.fullmatch(parsed.tag):
        return "a tag has 1 to 128 letters, digits, `_`, `.` or `-`, as in trainer:v1."
    if "@" in reference and not DIGEST.fullmatch(parsed.digest):
        return "a digest is `sha256:` and 64 hexadecimal digits."
    if repository and (parsed.tag or parsed.digest):
        return f"give the repository alone, {parsed.repository}. Each image is named after its content."
    return None


def registry_named(text: str) -> str:
    """Normalises a registry's host from a credential file, which may have https://index.docker.io/v1/."""
    host = text.rpartition("://")[2].partition("/")[0].lower()
    return DOCKER_HUB if host in _HUB_ALIASES else host


def _split(text: str) -> Reference:
    name, _, digest = text.partition("@")
    first, slash, rest = name.partition("/")
    names_host = slash and (first == "localhost" or "." in first or ":" in first)
    host, name = (registry_named(first), rest) if names_host else (DOCKER_HUB, name)
    path, _, tag = name.partition(":")
    return Reference(host, f"library/{path}" if host == DOCKER_HUB and "/" not in path else path, tag, digest)
