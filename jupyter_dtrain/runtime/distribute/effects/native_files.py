"""Does what `files` does, for the libraries that open files in native code.

Most of their writes need nothing, since each rank has its own folder. The exceptions are shared paths, hard
links and large files.
"""

from __future__ import annotations

import functools
import itertools
import os
import sys
import urllib.parse
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ...protocol.rank_channel import is_repeating
from ...system import databases
from ...system.import_hooks import when_imported
from .. import callers, state
from ..patching import Call, wrap
from . import files, places, turns

# A module, its function that writes whole files, and the index and name of the argument that is the path.
_SAVERS = (
    ("torch.jit", "save", 1, "f"),
    ("safetensors.torch", "save_file", 1, "filename"),
    ("safetensors.numpy", "save_file", 1, "filename"),
    ("pyarrow.parquet", "write_table", 1, "where"),
    ("pandas", "DataFrame.to_parquet", 1, "path"),
    ("pandas", "DataFrame.to_feather", 1, "path"),
    ("polars", "DataFrame.write_parquet", 1, "file"),
    ("polars", "DataFrame.write_csv", 1, "file"),
    ("transformers.tokenization_utils_base", "PreTrainedTokenizerBase.save_pretrained", 1, "save_directory"),
    ("cv2", "imwrite", 0, "filename"),
)
_LARGE = 256 << 20  # bytes; a file of this size is shared, and not copied for each rank

_databases: dict[str, str] = {}  # this rank's copy of each shared database
_numbers = itertools.count()


def start() -> None:
    when_imported("torch", lambda torch: wrap(torch, "save", _save_with_torch))
    for module, function, index, name in _SAVERS:
        when_imported(module, functools.partial(_wrap_saver, function, index, name))
    when_imported("h5py", lambda h5py: wrap(h5py.File, "__init__", _open_hdf5))
    when_imported("sqlite3", lambda sqlite3: wrap(sqlite3, "connect", _connect, sqlite3.dbapi2))
    when_imported("numpy", _wrap_memmap)


# Whole files


def _wrap_saver(function: str, index: int, name: str, module: Any) -> None:
    def handler(call: Call) -> Any:
        return _save(call.with_whole_tensors(), index, name)

    owner, _, last = function.rpartition(".")
    wrap(getattr(module, owner, None) if owner else module, last, handler)


def _save_with_torch(call: Call) -> Any:
    def pickle_only() -> None:  # reading a lazy tensor gathers it, which takes all ranks
        with open(os.devnull, "wb") as nowhere:
            call.replacing(1, "f", nowhere)()

    return _save(call, 1, "f", pickle_only)


def _save(call: Call, index: int, name: str, instead: Callable[[], None] | None = None) -> Any:
    """Handles a call that writes a whole file, whose path is the argument with this index or name."""
    call, place = files.located(call, index, name)
    if turn := files.turn_at(place):
        return turn.take(call, instead)
    files.separate(place, keeps_content=False)
    is_large = places.is_own(place) and _bytes_in(call.args[:1]) >= _LARGE
    if is_large and callers.is_asked_for(place) and not callers.is_interrupt():
        return turns.once_on_machine(place, "saves tensors", call, instead)
    return call()


def _bytes_in(value: Any, depth: int = 0) -> int:
    """Returns the size of the tensors and arrays in a value that is nested as checkpoints are."""
    if isinstance(value, (Mapping, list, tuple)):
        members = value.values() if isinstance(value, Mapping) else value
        return sum(_bytes_in(each, depth + 1) for each in members) if depth < 6 else 0
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.nn.Module):
        return _bytes_in(list(value.parameters()))
    if torch and type(value) in (torch.Tensor, torch.nn.Parameter):
        return int(value.numel() * value.element_size())
    return int(value.nbytes) if type(value).__name__ == "ndarray" else 0


# Files that stay open


def _open_hdf5(call: Call) -> Any:
    """Handles `h5py.File`. One rank opens a shared file for writing, and the others get a private file."""
    mode = call.argument(2, "mode", "r")
    if mode in ("r", None):
        return files.before_read(call, 1, "name")()
    call, place = files.located(call, 1, "name")
    is_kept = mode in ("a", "r+")
    if not (turn := files.turn_at(place)):
        if is_kept or mode == "w":
            files.separate(place, keeps_content=is_kept)
        return call()
    with files.private_path(turn, place, is_read=is_kept) as path:
        turn.take(call, call.replacing(1, "name", path))
    turns.note_open(place, call.args[0])
    return None


def _wrap_memmap(numpy: Any) -> None:
    def new(call: Call) -> Any:
        """Maps a large shared file privately on the other ranks. The default mode would copy it."""
        call, place = files.located(call, 1, "filename")
        is_updated = call.argument(3, "mode", "r+") in ("r+", "readwrite")
        if is_updated and _is_large(place) and (turn := files.turn_at(place)):
            return turn.take(call, call.replacing(3, "mode", "c"))
        return call()

    wrap(numpy.memmap, "__new__", new)


def _connect(call: Call) -> Any:
    """Handles `sqlite3.connect`. One rank writes to a shared database, and the others to copies of it.

    A large database is not copied, so the other ranks open it read-only.
    """
    given = call.argument(0, "database")
    path, query = os.fsdecode(given) if isinstance(given, (str, bytes, os.PathLike)) else "", ""
    if path.startswith("file:") and call.argument(7, "uri"):
        _, _, path, query, _ = urllib.parse.urlsplit(path)
        path = urllib.parse.unquote(path)
    if path in ("", ":memory:") or any(each in query for each in ("mode=ro", "mode=memory", "immutable=1")):
        return call()
    place = os.path.realpath(places.redirected(path))
    read_only = _at(call, place, "mode=ro")
    if places.is_own(place):
        if _is_large(place) and os.stat(place).st_nlink > 1 and is_repeating():
            return read_only()
        if not _is_large(place):
            files.separate(place, keeps_content=True)
        return _at(call, place, query)() if places.redirected(path) is not path else call()
    is_cache = "/." in place and not callers.is_asked_for(place)  # a library's own, in a hidden folder
    if is_cache or not (turn := files.turn_at(place, by_any_library=True)):
        return _at(call, _databases[place], query)() if place in _databases and is_repeating() else call()
    if not (turn.is_mine or _is_large(place) or (place in _databases and os.path.exists(place))):
        _copy_database(place)
    turn.exchange()  # the database must not change while it is copied
    return turn.take(call, _at(call, _databases[place], query) if place in _databases else read_only)


def _copy_database(place: str) -> None:
    """Makes this rank's copy of a shared database. Its own connections keep that up to date."""
    copy = files.scratch_path(f"database-{next(_numbers)}")
    if os.path.isfile(place):
        with state.local_work():
            databases.back_up(Path(place), Path(copy))
    _databases[place] = copy


def _at(call: Call, path: str, query: str) -> Call:
    """Returns the call of `connect`, changed to open `path` with the URI parameters in `query`."""
    return call.replacing(0, "database", f"file:{urllib.parse.quote(path)}?{query}").replacing(7, "uri", True)


def _is_large(place: str) -> bool:
    return os.path.isfile(place) and os.path.getsize(place) >= _LARGE
