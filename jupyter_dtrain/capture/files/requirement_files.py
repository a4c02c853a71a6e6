"""Reads --pip and --requirements into lines that work on any node, by shipping the local paths in them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from ...errors import Refused
from ...spec.files import read_text
from .requirements import Requirements

_OPTION = re.compile(r"(--[\w-]+|-\w)[=\s]*(.*)")
_URL = re.compile(r"[\w+]+://")
_PASSWORD = re.compile(r"https?://(?![^/@\s]*\$\{)[^/@\s]*:[^/@\s]+@|https?://(?!\$\{)[\w-]{20,}@")
_ARCHIVES = (".whl", ".tar.gz", ".zip")
_MAX_FILES = 100


def read_requirements(pip: Sequence[str], file: str | None, problems: list[str]) -> Requirements:
    found = Requirements()
    reader = _Reader(found, problems)
    if file:
        reader.read(Path(file), "--requirements")
    for line in pip:
        reader.add(line.strip(), Path(), "--pip")
    return found


class _Reader:
    def __init__(self, found: Requirements, problems: list[str]) -> None:
        self._found, self._problems = found, problems
        self._files: set[str] = set()

    def read(self, path: Path, where: str) -> None:
        if os.path.realpath(path) in self._files:
            return
        self._files.add(os.path.realpath(path))
        try:
            if len(self._files) > _MAX_FILES:
                raise Refused(f"over {_MAX_FILES} files include one another. Put the requirements in fewer.")
            text = read_text(path)
        except Refused as error:
            self._problems.append(f"{where}: {error}")
            return
        for number, line in _logical_lines(text):
            self.add(line, path.parent, f"{path}, line {number}")

    def add(self, line: str, folder: Path, where: str) -> None:
        option, value = found.groups() if (found := _OPTION.fullmatch(line)) else ("", line)
        try:
            if _PASSWORD.search(line):
                raise ValueError(
                    "the URL holds a password. Write ${TOKEN} in its place, and pass --secret TOKEN."
                )
            if option in ("-r", "--requirement") and not _URL.match(value):
                self.read(folder / value, where)
            elif option in ("-c", "--constraint", "-f", "--find-links") and not _URL.match(value):
                self._found.lines.append(f"{option} {self._ship(value, folder)}")
            elif option in ("", "-e", "--editable"):
                self._found.lines.append(self._requirement(value, folder))
            else:
                self._found.lines.append(line)
        except ValueError as error:
            self._problems.append(f"{where}: {error}")

    def _requirement(self, text: str, folder: Path) -> str:
        path, extras = re.split(r"(?=\[)|$", re.sub(r"^([\w.-]+ *@ *)?file://", "", text), maxsplit=1)
        if not _URL.search(path) and (path[:1] in "./~" or "/" in path or path.endswith(_ARCHIVES)):
            return self._ship(path, folder) + extras
        try:
            if not _URL.match(text):
                Requirement(re.split(r"\s--", text)[0])
        except InvalidRequirement:
            raise ValueError(
                f"`{text[:80]}` is not a requirement. "
                "Write one such as numpy>=2, a URL, or a path such as ./pkg."
            ) from None
        return text

    def _ship(self, path: str, folder: Path) -> str:
        source = Path(os.path.abspath(folder / os.path.expanduser(path)))
        if not os.path.exists(source):
            raise ValueError(f"there is no {source}. Check the path.")
        return self._found.ship(source, re.sub(r"[^\w.+!-]", "_", source.name))


def _logical_lines(text: str) -> Iterator[tuple[int, str]]:
    start, joined = 1, ""
    for number, line in enumerate([*text.split("\n"), ""], 1):
        joined += re.sub(r"(^|\s)#.*", "", line).strip()
        if joined.endswith("\\"):
            joined = joined[:-1] + " "
            continue
        if joined.strip():
            yield start, joined.strip()
        start, joined = number + 1, ""
