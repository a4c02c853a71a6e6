"""Reads the .env files that a notebook or a job's code loads."""

from __future__ import annotations

import ast
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ...errors import Refused
from ...runtime.graph.source import parse
from ...spec.files import read_dotenv
from ..code.ast_helpers import called_name, dotted_callee
from ..code.paths import names_for_paths, text_of

_DEFAULT = ".env"


class DotenvLoad(NamedTuple):
    """Describes one call of `load_dotenv`, or of `%dotenv`."""

    file: Path | None
    overrides: bool


def loads_in(tree: ast.AST, folder: Path) -> Iterator[DotenvLoad]:
    """Yields each `load_dotenv` or `%dotenv` call in `tree`. `folder` holds the code's file."""
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        keywords = {each.arg: each.value for each in call.keywords}
        if called_name(call) == "load_dotenv":
            path = call.args[0] if call.args else keywords.get("dotenv_path")
            if isinstance(path, ast.Call) and dotted_callee(path).endswith("find_dotenv"):
                path = path.args[0] if path.args else None
            name = text_of(path, names_for_paths(tree)) if path else None
            overrides = getattr(keywords.get("override"), "value", False) is True
            yield DotenvLoad(_find(name or _DEFAULT, folder), overrides)
        elif len(call.args) == 2 and getattr(call.args[0], "value", None) == "dotenv":
            words = str(getattr(call.args[1], "value", "")).split()
            name = next((word for word in words if word[0] != "-"), _DEFAULT)
            yield DotenvLoad(_find(name, folder), "-o" in words)


def loads_named_by(texts: Iterable[str]) -> list[DotenvLoad]:
    """Returns a load for each string that names a .env file, as a settings class's `env_file` does."""
    names = {text for text in texts if text.endswith(_DEFAULT) or text.rpartition("/")[2].startswith(".env.")}
    return [DotenvLoad(_find(name, Path.cwd()), False) for name in sorted(names)]


def entries_near(texts: Iterable[str]) -> set[tuple[str, str]]:
    """Returns the names and values in the nearest .env file, and in any other that `texts` load."""
    here = Path.cwd()
    trees = (parse(text) for text in texts if "dotenv" in text)
    files = {_find(_DEFAULT, here), *(load.file for tree in trees for load in loads_in(tree, here))}
    return {entry for file in files for entry in entries_of(file).items()}


def entries_at(folder: Path) -> dict[str, str]:
    """Returns what a plain `load_dotenv()` would set in this folder."""
    files = (each / _DEFAULT for each in (folder, *folder.parents))
    return entries_of(next(filter(os.path.isfile, files), None))


def entries_of(file: Path | None, problems: list[str] | None = None) -> dict[str, str]:
    """Returns what `load_dotenv` would set. A file that can't be read gives nothing, and adds a problem."""
    if file is None:
        return {}
    from dotenv.main import resolve_variables

    try:
        pairs = [(each.key, each.value) for each in read_dotenv(file) if each.key]
    except Refused as error:
        if problems is not None and str(error) not in problems:
            problems.append(str(error))
        return {}
    return {name: value for name, value in resolve_variables(pairs, True).items() if value is not None}


def _find(name: str, folder: Path) -> Path | None:
    places = (start / os.path.expanduser(name) for start in (folder, Path.cwd(), *folder.parents))
    return next(filter(os.path.isfile, places), None)
