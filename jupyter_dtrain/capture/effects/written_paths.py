"""Predicts the paths that a job may write, and tells whether a later cell names one of them."""

from __future__ import annotations

import ast
import glob
import os
import re
import sys
from collections.abc import Container, Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import PurePath
from typing import Any

from ...runtime.changes.in_place import members
from ...runtime.graph.rebasing import is_database_url, split_url
from ...runtime.graph.reducers.mapped_files import file_of
from ...runtime.graph.walking import CONTAINERS
from ..code.ast_helpers import arguments_of, called_name, dotted_callee, dotted_name
from ..code.mentions import HERE, commands_in, may_use_any_file
from ..code.paths import with_wildcards
from .aliases import Aliases, CodeScope

_WRITES_ARGUMENT = re.compile(
    r"(\w*_)?(save|dump|export)\w*|im(write|save)|to_(csv|json|parquet|pickle|excel|feather|hdf|html|file|disk|netcdf)"
    r"|tofile|write_(csv|parquet|table|json)|\w*(Writer|Checkpoint|Logger|FileHandler|Arguments)"
    r"|makedirs|mkdir|remove|unlink|rmtree|rename|connect|make_archive|extractall|urlretrieve"
)
_WRITES_RECEIVER = {"write_text", "write_bytes", "touch", "mkdir", "unlink", "rename", "symlink_to"}
_WRITES_SECOND = {"copy", "copy2", "copyfile", "copytree", "move", "replace", "symlink"}
_OPENS = {"open", "File", "ZipFile", "memmap", "open_memmap"}
_SURELY_WRITES_FIRST = re.compile(
    r"(.*\.)?(save(z\w*|txt|fig|_pretrained|_model|_weights|_to_disk|_checkpoint)?|im(write|save)|tofile"
    r"|to_(csv|json|parquet|pickle|excel|feather|hdf))"
)
_SURELY_WRITES_SECOND = re.compile(
    r"torch\.(jit\.)?save|joblib\.dump|(.*\.)?save_(file|image)|shutil\.(copy\w*|move)"
)
_NOT_IN_THE_FOLDER = re.compile(r"output_dir|checkpoint_dir|(Bytes|String)IO|tempfile\.|Temporary")
_WRITE_MODE = re.compile(r"[bt]?([wax]|r[bt]?\+)[bt+]*(:\w+)?")
_READS_FIRST = re.compile(r"(read_|load)\w*|genfromtxt|imread|ImageFolder")
_OUTPUT_SETTING = re.compile(
    r"_?((out|output|save|log|logging|ckpt|checkpoint|default_root)_?(dir|path|file)"
    r"|dirpath|filepath|baseFilename)"
)
_READS_NO_DATA = {
    *("join", "joinpath", "Path", "PurePath", "str", "fspath", "abspath", "realpath", "normpath", "resolve"),
    *("absolute", "expanduser", "with_suffix", "with_name", "dirname", "basename", "format", "print", "info"),
    *("exists", "isfile", "is_file", "isdir", "is_dir", "mkdir", "makedirs"),
}
_FILE_NAME = re.compile(r"[^\s:]*[\w*]\.[A-Za-z]\w{0,11}")
_FORMATS = re.compile(
    r".*\.(pt|pth|ckpt|bin|safetensors|h5|keras|onnx|pkl|joblib|np[yz]|csv|jsonl?|txt|log|png|pdf|db)"
)
_DATA_FILE = re.compile(r".*\.(csv|tsv|parquet|feather|xlsx?|jsonl|npy|npz|jpe?g|png)(\.gz)?")


def paths_written(aliases: Aliases, named: Iterable[str]) -> Iterator[str]:
    """Yields the paths that the code writes to, and the `named` files that don't exist yet.

    `HERE` stands for a file whose name the code does not show.
    """
    elsewhere = set(_names_for_other_places(aliases))
    for node, scope in aliases.nodes:
        if isinstance(node, ast.Call):
            yield from filter(_is_specific, _written_by(node, aliases, scope))
            place = _surely_written(node, aliases, scope)
            is_named = place and any(map(_is_specific, aliases.texts(place, scope)))
            if place and not is_named and not _is_elsewhere(place, elsewhere):
                yield HERE
            if any(map(may_use_any_file, commands_in(node))):
                yield HERE
    named = list(named)
    yield from (split_url(text)[1] for text in named if is_database_url(text))
    missing = (
        text for text in named if text[0] != "/" and _FORMATS.fullmatch(text) and _FILE_NAME.fullmatch(text)
    )
    yield from (text for text in missing if _is_specific(text) and not next(glob.iglob(text), None))


def paths_read(aliases: Aliases) -> Iterator[str]:
    """Yields the data files that the code reads. Checkpoints are left out, since they may be saved again."""
    for node, scope in aliases.nodes:
        if isinstance(node, ast.Call) and _READS_FIRST.fullmatch(called_name(node)) and node.args:
            yield from filter(_DATA_FILE.fullmatch, aliases.texts(node.args[0], scope))


def looks_like_path(text: str) -> bool:
    """Returns whether a string is more likely a path than a word."""
    text = split_url(text)[1]
    return _is_specific(text) and bool(
        os.path.lexists(text) or (_FILE_NAME.fullmatch(text) and (_FORMATS.fullmatch(text) or "/" in text))
    )


def paths_in_settings(objects: Iterable[Any]) -> Iterator[str]:
    """Yields the output paths in the attributes of objects such as callbacks and a trainer's arguments."""
    for attributes in (members.read(each).attributes for each in objects if type(each) not in CONTAINERS):
        for name, value in attributes.items():
            is_path = issubclass(type(value), str | PurePath)  # `isinstance` would follow a weak proxy
            if is_path and type(name) is str and _OUTPUT_SETTING.fullmatch(name):
                yield from filter(_is_specific, [with_wildcards(str(value))])


def mapped_files(objects: Iterable[Any]) -> Iterator[str]:
    """Yields the files that a write to one of these arrays changes."""
    return map(os.path.relpath, filter(None, map(file_of, objects)))


def log_files() -> Iterator[str]:
    handlers = (reference() for reference in sys.modules["logging"]._handlerList)
    return (os.path.relpath(each.baseFilename) for each in handlers if hasattr(each, "baseFilename"))


def may_overlap(written: str, named: str, workdir: str) -> bool:
    """Returns whether two paths, which may have wildcards or be relative to `workdir`, can be one file."""
    if not _is_specific(named):
        return False
    one, other = (
        os.path.relpath(os.path.join(workdir, os.path.expanduser(split_url(each)[1])), workdir).split("/")
        for each in (written, named)
    )
    # A path whose folder is unknown has only its last part.
    has_same_name = (
        min(len(one), len(other)) == 1
        and all(re.search(r"\w", each[-1]) for each in (one, other))
        and _may_be_equal(one[-1], other[-1])
    )
    return has_same_name or all(map(_may_be_equal, one, other))


def _may_be_equal(one: str, other: str) -> bool:
    return fnmatchcase(one, other) or fnmatchcase(other, one)


def _is_specific(text: str) -> bool:
    return len(text) < 1024 and "\n" not in text and "\0" not in text and bool(re.search(r"\w", text))


def _written_by(call: ast.Call, aliases: Aliases, scope: CodeScope) -> Iterator[str]:
    name, receiver = called_name(call), getattr(call.func, "value", None)
    keywords = {each.arg or "": each.value for each in call.keywords}
    places: list[Any] = [value for key, value in keywords.items() if _OUTPUT_SETTING.fullmatch(key)]
    arguments = [each for each in arguments_of(call) if not isinstance(each, ast.Dict | ast.List)]
    if name in _OPENS:
        places.append(_opened_to_write(call, aliases, scope))
    elif commands_in(call):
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
        if name.startswith("save") and not os.path.splitext(text)[1]:  # libraries add an extension
            yield from (f"{text}.{extension}" for extension in ("npy", "npz", "png"))


def _opened_to_write(call: ast.Call, aliases: Aliases, scope: CodeScope) -> ast.expr | None:
    arguments = arguments_of(call)
    for index, argument in enumerate(arguments):
        if any(map(_WRITE_MODE.fullmatch, aliases.texts(argument, scope))):
            return arguments[0] if index else getattr(call.func, "value", None)  # as in `path.open("w")`
    return None


def _surely_written(call: ast.Call, aliases: Aliases, scope: CodeScope) -> ast.expr | None:
    """Returns the expression for the file that a library call certainly writes, or None."""
    name = dotted_callee(call)
    if called_name(call) in _OPENS:
        return _opened_to_write(call, aliases, scope)
    if called_name(call) in ("write_text", "write_bytes"):
        return getattr(call.func, "value", None)
    if _SURELY_WRITES_SECOND.fullmatch(name):
        return next(iter([*call.args[1:], *(each.value for each in call.keywords)]), None)
    if _SURELY_WRITES_FIRST.fullmatch(name) and not aliases.defines(called_name(call)):
        return next(iter(call.args), None)
    return None


def _names_for_other_places(aliases: Aliases) -> Iterator[str]:
    """Yields the variables that stand for an open file, a buffer, or a folder that does not come back."""
    for node, _ in aliases.nodes:
        match node:
            case ast.Assign([ast.Name(name)], value) | ast.withitem(value, ast.Name(name)):
                if _is_elsewhere(value, ()) or (isinstance(value, ast.Call) and called_name(value) in _OPENS):
                    yield name


def _is_elsewhere(place: ast.expr, names: Container[str]) -> bool:
    parts = (dotted_name(each) or "" for each in ast.walk(place))
    return any(each in names or _NOT_IN_THE_FOLDER.search(each) for each in parts)


def output_folders(aliases: Aliases, folders: Iterable[str | os.PathLike[str]]) -> frozenset[str]:
    """Returns the `folders` that need not exist, because the code reads only its own output from them."""
    if not (folders := list(folders)):
        return frozenset()
    written: set[str] = set()
    used: set[str] = set()
    for node, scope in aliases.nodes:
        if isinstance(node, ast.Call):
            written.update(own := set(map(os.path.abspath, _written_by(node, aliases, scope))))
            used.update(set(map(os.path.abspath, _given_to(node, aliases, scope))) - own)

    def is_output(folder: str) -> bool:
        own_files = _within(folder, written) - {folder}
        return bool(_within(folder, written)) and _within(folder, used) <= own_files

    return frozenset(os.fspath(each) for each in folders if is_output(os.path.abspath(each)))


def _given_to(call: ast.Call, aliases: Aliases, scope: CodeScope) -> Iterator[str]:
    """Yields the paths that a call passes to a library function, which may read them."""
    if (name := called_name(call)) in _READS_NO_DATA or aliases.defines(name):
        return
    parts = arguments_of(call)
    if isinstance(call.func, ast.Attribute) and name not in ("write", "close"):
        parts.append(call.func.value)
    for part in parts:
        yield from (text for text in aliases.texts(part, scope) if "\0" not in text)


def _within(folder: str, paths: Iterable[str]) -> set[str]:
    return {path for path in paths if path == folder or path.startswith(f"{folder}/")}
