"""Foresees the paths that a job may write, and tells whether a later cell names one."""

from __future__ import annotations

import ast
import glob
import os
import re
import sys
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import PurePath
from typing import Any

from ..runtime.changes import members
from ..runtime.graph.walking import CONTAINERS
from .aliases import Aliases, Scope, called_name
from .paths import with_wildcards

_WRITES_ARGUMENT = re.compile(
    r"(\w*_)?(save|dump|export)\w*|im(write|save)|to_(csv|json|parquet|pickle|excel|feather|hdf|html|file|disk|netcdf)"
    r"|tofile|write_(csv|parquet|table|json)|\w*(Writer|Checkpoint|Logger|FileHandler|Arguments)"
    r"|makedirs|mkdir|remove|unlink|rmtree|rename|connect|make_archive|extractall|urlretrieve"
)
_WRITES_RECEIVER = {"write_text", "write_bytes", "touch", "mkdir", "unlink", "rename", "symlink_to"}
_WRITES_SECOND = {"copy", "copy2", "copyfile", "copytree", "move", "replace", "symlink"}
_OPENS = {"open", "File", "ZipFile", "memmap", "open_memmap"}
_RUNS_COMMAND = {"system", "getoutput", "run", "call", "check_call", "check_output", "Popen"}
_OUTPUT_SETTING = re.compile(
    r"_?((out|output|save|log|logging|ckpt|checkpoint|default_root)_?(dir|path|file)"
    r"|dirpath|filepath|baseFilename)"
)
_FILE_NAME = re.compile(r"[^\s:]*[\w*]\.[A-Za-z]\w{0,11}")
_FORMATS = re.compile(
    r".*\.(pt|pth|ckpt|bin|safetensors|h5|keras|onnx|pkl|joblib|np[yz]|csv|jsonl?|txt|log|png|pdf|db)"
)


def paths_written(aliases: Aliases, named: Iterable[str]) -> Iterator[str]:
    """Yields those that the code writes to, and those of its `named` files that don't exist yet."""
    for node, scope in aliases.nodes:
        if isinstance(node, ast.Call):
            yield from filter(_is_telling, _written_by(node, aliases, scope))
    missing = (
        text for text in named if text[0] != "/" and _FORMATS.fullmatch(text) and _FILE_NAME.fullmatch(text)
    )
    yield from (text for text in missing if _is_telling(text) and not next(glob.iglob(text), None))


def paths_in_settings(objects: Iterable[Any]) -> Iterator[str]:
    """Yields what a callback or a trainer's arguments were told to write to."""
    for attributes in (members.read(each).attributes for each in objects if type(each) not in CONTAINERS):
        for name, value in attributes.items():
            if type(name) is str and isinstance(value, str | PurePath) and _OUTPUT_SETTING.fullmatch(name):
                yield from filter(_is_telling, [with_wildcards(str(value))])


def log_files() -> Iterator[str]:
    handlers = (reference() for reference in sys.modules["logging"]._handlerList)
    return (os.path.relpath(each.baseFilename) for each in handlers if hasattr(each, "baseFilename"))


def overlap(written: str, named: str, home: str) -> bool:
    """Whether two paths, which may have wildcards and may be relative to `home`, can lead to one file."""
    if not _is_telling(named):
        return False
    one, other = (
        os.path.relpath(os.path.join(home, os.path.expanduser(each)), home).split("/")
        for each in (written, named)
    )
    # A path whose folder is unknown has only its last part.
    has_same_name = min(len(one), len(other)) == 1 and _may_be_equal(one[-1], other[-1])
    return has_same_name or all(map(_may_be_equal, one, other))


def _may_be_equal(one: str, other: str) -> bool:
    return fnmatchcase(one, other) or fnmatchcase(other, one)


def _is_telling(text: str) -> bool:
    return len(text) < 1024 and "\n" not in text and "\0" not in text and bool(re.search(r"\w", text))


def _written_by(call: ast.Call, aliases: Aliases, scope: Scope) -> Iterator[str]:
    name, receiver = called_name(call), getattr(call.func, "value", None)
    keywords = {each.arg or "": each.value for each in call.keywords}
    places: list[Any] = [value for key, value in keywords.items() if _OUTPUT_SETTING.fullmatch(key)]
    arguments = [
        each for each in (*call.args, *keywords.values()) if not isinstance(each, ast.Dict | ast.List)
    ]
    if name in _OPENS:
        modes = (text for each in arguments for text in aliases.texts(each, scope))
        if any(re.fullmatch(r"[bt]?([wax]|r[bt]?\+)[bt+]*(:\w+)?", mode) for mode in modes):
            places += [receiver] if aliases.texts(receiver, scope) else arguments[:1]
    elif name in _RUNS_COMMAND:
        words = (word for text in aliases.all_of(call.args[:1], scope).values() for word in str(text).split())
        yield from (word.strip("'\"") for word in words if "/" in word or _FILE_NAME.fullmatch(word))
    elif name in _WRITES_SECOND and not (name == "replace" and ast.unparse(call.func) != "os.replace"):
        places += call.args[1:2]
    places += arguments if _WRITES_ARGUMENT.fullmatch(name) else []
    places += [receiver] if name in _WRITES_RECEIVER else []
    texts = (text for place in places for text in aliases.texts(place, scope))
    for text in texts:
        if name not in ("makedirs", "mkdir") or not os.path.isdir(text):
            yield text
        if name.startswith("save") and not os.path.splitext(text)[1]:  # NumPy and Matplotlib add one
            yield from (f"{text}.{extension}" for extension in ("npy", "npz", "png"))
