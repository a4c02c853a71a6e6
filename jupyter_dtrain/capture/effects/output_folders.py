"""Tells which of a job's mounts are for its output, and so need not exist yet."""

from __future__ import annotations

import ast
import os
from collections.abc import Iterable, Iterator

from ..code.ast_helpers import arguments_of, called_name
from .aliases import Aliases, CodeScope
from .written_paths import written_by

_READS_NO_DATA = {
    *("join", "joinpath", "Path", "PurePath", "str", "fspath", "abspath", "realpath", "normpath", "resolve"),
    *("absolute", "expanduser", "with_suffix", "with_name", "dirname", "basename", "format", "print", "info"),
    *("exists", "isfile", "is_file", "isdir", "is_dir", "mkdir", "makedirs"),
}


def output_folders(aliases: Aliases, folders: Iterable[str | os.PathLike[str]]) -> frozenset[str]:
    """Returns those that the code writes into, and from which it reads only the files that it writes."""
    if not (folders := list(folders)):
        return frozenset()
    written: set[str] = set()
    used: set[str] = set()
    for node, scope in aliases.nodes:
        if isinstance(node, ast.Call):
            written.update(own := set(map(os.path.abspath, written_by(node, aliases, scope))))
            used.update(set(map(os.path.abspath, _given_to(node, aliases, scope))) - own)

    def is_output(folder: str) -> bool:
        own_files = _within(folder, written) - {folder}
        return bool(_within(folder, written)) and _within(folder, used) <= own_files

    return frozenset(os.fspath(each) for each in folders if is_output(os.path.abspath(each)))


def _given_to(call: ast.Call, aliases: Aliases, scope: CodeScope) -> Iterator[str]:
    """Yields the paths that a library's function gets, and so may read."""
    if (name := called_name(call)) in _READS_NO_DATA or aliases.defines(name):
        return
    parts = arguments_of(call)
    if isinstance(call.func, ast.Attribute) and name not in ("write", "close"):
        parts.append(call.func.value)
    for part in parts:
        yield from (text for text in aliases.texts(part, scope) if "\0" not in text)


def _within(folder: str, paths: Iterable[str]) -> set[str]:
    return {path for path in paths if path == folder or path.startswith(f"{folder}/")}
