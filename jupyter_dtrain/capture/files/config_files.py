"""Finds the paths and names in a configuration file, whatever its format."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ...runtime.graph.rebasing import URL_IN_TEXT

SUFFIXES = (".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".gin")
_MAX_SIZE = 1 << 20
_MAX_FILES = 500  # a folder with more configuration files is treated as data

_BARE_VALUE = re.compile(r"""[:=,\[-]\s*["']?([\w-]+)["']?[ \t]*(?=[,\]}#\r\n]|$)""")
_ENTRY_POINT = re.compile(r"(?<![\w./])[\w.]+:[^\W\d][\w.-]*")
_DEFAULTS = re.compile(r"^defaults:.*\n((?:[ \t#-].*\n?|\n)*)", re.MULTILINE)
_FORMULA = re.compile(r"""[:=]\s*["']?([^"'\n]*~[^"'\n]*)""")


class ConfigStrings(NamedTuple):
    paths: list[str]  # including dotted names
    words: list[str]
    included: list[str]  # other configuration files or their folders, relative to this file's folder
    formulas: list[str]


def files_to_read(sizes: Mapping[Path, int]) -> list[Path]:
    """Returns the configuration files in `sizes`. JSON in a folder is skipped unless named like settings."""
    found = [
        file
        for file, size in sizes.items()
        if file.suffix in SUFFIXES and size < _MAX_SIZE
        if len(sizes) == 1
        or file.suffix != ".json"
        or re.search("conf|cfg", f"{file.parent.name}/{file.name}")
    ]
    return found if len(found) <= _MAX_FILES else []


def strings_in(text: str, cwd: str) -> ConfigStrings:
    paths = re.findall(rf"{re.escape(cwd)}[\w./*-]*|[\w.*~-]*[./][\w./*-]*", URL_IN_TEXT.sub("", text))
    defaults = re.findall(r"[\w-][\w/-]*", " ".join(_DEFAULTS.findall(text)))  # Hydra's list of other files
    return ConfigStrings(
        paths=[*URL_IN_TEXT.findall(text), *paths, *_ENTRY_POINT.findall(text)],
        words=sorted(set(_BARE_VALUE.findall(text))),
        included=[
            *(path for path in paths if path.endswith(SUFFIXES) and not path.startswith(("/", "~"))),
            *(each for name in defaults for each in (name, f"{name}.yaml")),
        ],
        formulas=[each for line in text.split("\n") if "~" in line for each in _FORMULA.findall(line)[:1]],
    )
