"""Works out what a Dockerfile's build depends on, so that its image can be named by content."""

from __future__ import annotations

import fnmatch
import glob
import hashlib
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..spec.precedence import TAKES_BASE
from .errors import ImageError
from .layers import fingerprint
from .reference import Reference, problem_with

_EVERYTHING = "."


@dataclass(frozen=True)
class Dockerfile:
    """Holds a Dockerfile. Its build context is the folder that contains it."""

    path: Path
    text: str
    base: Reference | None  # the value for `ARG BASE`, if the file declares it with no default

    @classmethod
    def read(cls, path: Path, base: Reference | None) -> Dockerfile:
        try:
            text = path.read_text(encoding="utf-8-sig", errors="replace")
        except OSError as error:
            raise ImageError(f"--dockerfile {path}: {error.strerror}. Check the path.") from None
        return cls(path.absolute(), text, base if TAKES_BASE.search(text) else None)

    def images(self) -> list[Reference]:
        """Returns the images that the build starts from or copies from."""
        stages = {"scratch", *re.findall(r"(?im)^\s*FROM\s.*\sAS\s+(\S+)", self.text)}
        names = re.findall(r"(?im)(?:^\s*FROM\s+(?:--\S+\s+)*|--from=)(\S+)", self.text)
        named = [
            name for name in names if name not in stages and not name.isdigit() and not problem_with(name)
        ]
        return [*map(Reference.parse, named), *([self.base] if self.base else [])]

    def digest(self) -> str:
        """Hashes the Dockerfile and the files that it copies, but no others, such as the notebook."""
        ignored = self._ignore_patterns()
        files = {
            name: os.readlink(path) if (path := self.path.parent / name).is_symlink() else fingerprint(path)
            for source in self._sources()
            for match in glob.glob(source.lstrip("/") or ".", root_dir=self.path.parent, include_hidden=True)
            for name in self._walk(os.path.normpath(match), ignored)
        }
        described = [self.text, str(self.base), ignored, files]
        return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()

    def _sources(self) -> Iterator[str]:
        uncommented = re.sub(r"(?m)^\s*#.*\n?", "", self.text)
        for line in re.sub(r"\\[ \t]*\r?\n", " ", uncommented).splitlines():
            verb, *words = line.split() or [""]
            mounts = [word for word in words if word.startswith("--mount=")]
            if any(not re.search(r"from=|type=(cache|tmpfs|secret|ssh)", mount) for mount in mounts):
                yield _EVERYTHING
            if verb.upper() in ("COPY", "ADD") and not any(word.startswith("--from=") for word in words):
                paths = " ".join(word for word in words if not word.startswith("--"))
                try:
                    sources = [str(each) for each in json.loads(paths)[:-1]]
                except (ValueError, TypeError, KeyError):
                    sources = paths.split()[:-1]
                yield from (
                    _EVERYTHING if re.search(r"[$'\"\\]|\*\*|\.\.", each) else each for each in sources
                )

    def _ignore_patterns(self) -> list[str]:
        file = self.path.with_name(".dockerignore")
        lines = file.read_text(errors="replace").splitlines() if file.is_file() else []
        return [os.path.normpath(line.strip()).lstrip("/") for line in lines if line.strip()]

    def _walk(self, name: str, ignored: list[str]) -> Iterator[str]:
        """Yields a path and all below it, unless surely ignored. An extra file at worst causes a rebuild."""
        same_depth = (pattern for pattern in ignored if pattern.count("/") == name.count("/"))
        has_exceptions = any(pattern.startswith("!") for pattern in ignored)
        if name != "." and not has_exceptions and any(fnmatch.fnmatchcase(name, each) for each in same_depth):
            return
        yield name
        path = self.path.parent / name
        if path.is_dir() and not path.is_symlink():
            for child in os.listdir(path):
                yield from self._walk(os.path.normpath(f"{name}/{child}"), ignored)
