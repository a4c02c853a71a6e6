"""Absolute paths into the sender's working folder, which arrive as paths into the receiver's."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping
from types import CodeType
from typing import Any

from .reduction import Receiver
from .urls import split_url

NO_WORKDIR = "\0"  # the home of a sender whose paths stay as they are

literals: dict[str, str] = {}  # such paths that are written out in the code, and where each leads here


def rebasable(folder: str) -> str:
    return NO_WORKDIR if folder == os.path.dirname(folder) else folder


def path_under(text: str, workdir: str) -> str | None:
    """What follows `workdir` in a path. Caches and environments belong to the machine, wherever they are."""
    rest = text[len(workdir) :]
    if not text.startswith(workdir) or rest[:1] not in ("", "/") or "\n" in rest:
        return None
    is_hidden = any(part.startswith(".") and part not in (".", "..") for part in rest.split("/")[:-1])
    is_installed = sys.prefix.startswith(workdir + "/") and text.startswith(sys.prefix + "/")
    return None if is_hidden or is_installed else rest


def at_home(receiver: Receiver, rest: str, before: str = "") -> str:
    return before + receiver.workdir + rest


def with_paths(content: bytes, places: Mapping[str, str]) -> bytes:
    """Returns a file's content with each of these paths, and those under it, leading to its new place."""
    new = {os.fsencode(old): os.fsencode(place) for old, place in places.items()}
    choices = b"|".join(map(re.escape, sorted(new, key=len, reverse=True)))
    pattern = rb"(?:(?<![\w./-])|(?<=://)|(?<=:///))(%b)(?:(?<=/)|(?![\w.-]))" % choices
    return re.sub(pattern, lambda found: new[found[1]], content)


def rebased(code: CodeType) -> CodeType:
    return _with_strings(code, literals) if literals else code


def as_written(code: CodeType) -> CodeType:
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
