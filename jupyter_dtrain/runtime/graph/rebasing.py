"""Rewrites absolute paths into the sender's working folder as paths into the receiver's, also in URLs."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping
from types import CodeType
from typing import Any

from .reduction import Receiver

NO_WORKDIR = "\0"  # as a sender's `workdir`, leaves all paths unchanged

literals: dict[str, str] = {}  # maps each path written in the code to its replacement in this process
_DATABASE = r"(?:sqlite|duckdb)(?:\+\w+)?:///(?:file:)?"
_FILE = r"(?:file|local):(?://(?:localhost(?=/))?)?"
_CHAINED = r"(?:\w+(?:://[^\s:]*)?::)"  # fsspec's prefix for a cache or an archive
_URL = re.compile(rf"({_CHAINED}*(?:{_DATABASE}|{_FILE})|{_CHAINED}+)([^?\n]*)(\?.*)?")

URL_IN_TEXT = re.compile(rf"""\b(?:{_DATABASE}|{_FILE})[^\s'",]+""")


def split_url(text: str) -> tuple[str, str, str]:
    """Returns what comes before the path in a URL, the path, and what follows it.

    It knows URLs such as `sqlite:///tuning.db`, `file:./mlruns` or `zip://*::data.zip`. Other text is a path.
    """
    found = _URL.fullmatch(text) if ":" in text[:32] and len(text) < 1024 else None
    return (found[1], found[2], found[3] or "") if found else ("", text, "")


def is_database_url(text: str) -> bool:
    return bool(re.match(rf"{_DATABASE}[^:?]", text))


def rebasable(folder: str) -> str:
    """Returns the folder, or `NO_WORKDIR` for the root, which contains every absolute path."""
    return NO_WORKDIR if folder == os.path.dirname(folder) else folder


def path_under(text: str, workdir: str) -> str | None:
    """Returns what follows `workdir` in a path, or None. Caches and environments are never rebased."""
    rest = text[len(workdir) :]
    if not text.startswith(workdir) or rest[:1] not in ("", "/") or "\n" in rest:
        return None
    is_hidden = any(part.startswith(".") and part not in (".", "..") for part in rest.split("/")[:-1])
    is_installed = sys.prefix.startswith(workdir + "/") and text.startswith(sys.prefix + "/")
    return None if is_hidden or is_installed else rest


def at_home(receiver: Receiver, rest: str, before: str = "") -> str:
    """Returns a path under the receiver's working folder. Stored pickles call it by this name."""
    return before + receiver.workdir + rest


def replace_paths(content: bytes, places: Mapping[str, str]) -> bytes:
    """Returns a file's content with each of these paths, and those under it, replaced by its new place."""
    new = {os.fsencode(old): os.fsencode(place) for old, place in places.items()}
    choices = b"|".join(map(re.escape, sorted(new, key=len, reverse=True)))
    pattern = rb"(?:(?<![\w./-])|(?<=://)|(?<=:///))(%b)(?:(?<=/)|(?![\w.-]))" % choices
    return re.sub(pattern, lambda found: new[found[1]], content)


def rebased(code: CodeType) -> CodeType:
    """Returns the code with the paths in its string constants replaced according to `literals`."""
    return _with_strings(code, literals) if literals else code


def as_written(code: CodeType) -> CodeType:
    """Undoes `rebased`, so that the code matches its source again."""
    written = {here: there for there, here in literals.items()}
    return _with_strings(code, written) if literals else code


def _with_strings(constant: Any, replacements: Mapping[str, str]) -> Any:
    if isinstance(constant, CodeType):
        return constant.replace(co_consts=_with_strings(constant.co_consts, replacements))
    if isinstance(constant, (tuple, frozenset)):
        return type(constant)(_with_strings(each, replacements) for each in constant)
    if not isinstance(constant, str):
        return constant
    before, path, after = split_url(constant)
    return before + replacements[path] + after if path in replacements else constant
