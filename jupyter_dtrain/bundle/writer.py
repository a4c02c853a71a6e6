"""Writes a bundle.

manifest.json   the program, its folder, path, arguments, environment and settings
entropy.json    the state of unseeded random generators, for rank 0
cells/          the cell, and each function and class that it needs, as source
values/         the variables: an index, the small values, a file for each large one, and the objects' tokens
files/          local modules and data, laid out as around the notebook
lib/            the runtime
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import Refused
from ..runtime.changes.reader import remember_definitions
from ..runtime.changes.shipped import OBJECTS
from ..runtime.graph.archive import INDEX, SMALL_VALUES
from ..runtime.graph.sets import ORDERS
from ..runtime.protocol.manifest import ENTROPY, MANIFEST, VALUES
from ..runtime.system.databases import copy_with_log, is_in_use
from . import blobs as blob_store
from . import library

if TYPE_CHECKING:
    from ..capture import Captured

FORMAT = 1
Progress = Callable[[int, int], object]  # called with the bytes done and the total

_MIN_BYTES_FOR_PROGRESS = 1 << 20


def write_bundle(
    captured: Captured,
    folder: Path,
    blobs: Path,
    progress: Progress | None = None,
    *,
    compiled: bool = True,
    entropy: bool = True,
) -> str:
    """Writes a bundle into a new folder, and returns a digest of what decides the job's behaviour.

    The digest leaves out cell numbers, unseeded generators and the order of sets. Without `compiled` and
    `entropy`, the same notebook gives the same folder, byte for byte apart from that order.
    """
    large = captured.values.packs[1:] if captured.values else []
    advance = _counter(progress, sum(pack.size for pack in large) + sum(map(_size, captured.files.values())))
    contents = {name: text.encode() for name, text in captured.cells.items()}
    if captured.values:
        (folder / VALUES).mkdir(parents=True)
        names = [blob_store.store(pack, folder / VALUES, blobs, advance) for pack in large]
        contents[f"{VALUES}/{INDEX}"] = captured.values.index([SMALL_VALUES, *names])
        contents[f"{VALUES}/{SMALL_VALUES}"] = b"".join(captured.values.packs[0].chunks())
    if captured.shipped:
        contents[f"{VALUES}/{OBJECTS}"] = captured.shipped.to_json()

    manifest = {"format": FORMAT, **captured.manifest, "folders": captured.folders}
    hashes = {name: hashlib.sha256(data).hexdigest() for name, data in contents.items()}
    hashes |= _copy_files(captured, folder / "files", advance)
    digest = hashlib.sha256(_as_json([manifest | {"labels": None}, hashes])).hexdigest()

    contents[MANIFEST] = _as_json(manifest | {"digest": digest})
    if captured.set_orders:
        contents[ORDERS] = _as_json(captured.set_orders)
    if entropy and captured.entropy:
        contents[ENTROPY] = _as_json(captured.entropy)
    _write(folder, contents | library.sources() | (library.caches() if compiled else {}))
    remember_definitions(digest, captured.definitions)
    return digest


def _size(file: Path) -> int:
    try:
        return file.stat().st_size
    except FileNotFoundError:  # `_copy_files` reports it
        return 0


def _copy_files(captured: Captured, root: Path, advance: blob_store.Advance) -> dict[str, str]:
    for name in {*captured.folders, *map(os.path.dirname, captured.files)}:
        (root / name).mkdir(parents=True, exist_ok=True)
    hashes = {}
    for name, original in captured.files.items():
        try:
            copy_with_log(original, root / name)
        except FileNotFoundError:
            raise Refused(f"{original} vanished while the job was being packed. Submit again.") from None
        except OSError as error:
            if not is_in_use(original):
                raise
            raise Refused(f"{original} can't be copied ({error}). Commit or close its connections.") from None
        with (root / name).open("rb") as copy:
            hashes[f"files/{name}"] = hashlib.file_digest(copy, "sha256").hexdigest()
            advance(copy.tell())
    return hashes


def _write(folder: Path, contents: Mapping[str, bytes]) -> None:
    for parent in set(map(os.path.dirname, contents)):
        os.makedirs(os.path.join(folder, parent), exist_ok=True)
    for name, data in contents.items():
        with open(os.path.join(folder, name), "wb") as file:
            file.write(data)


def _counter(progress: Progress | None, total: int) -> blob_store.Advance:
    done = 0.0

    def advance(amount: float) -> None:
        nonlocal done
        done += amount
        if progress and amount and total >= _MIN_BYTES_FOR_PROGRESS:
            progress(min(int(done), total), total)

    return advance


def _as_json(value: object) -> bytes:
    """Encodes JSON with one top-level item a line, which stays readable beside a generator's long state."""
    if not isinstance(value, dict):
        return json.dumps(value, sort_keys=True).encode()
    lines = (f"  {json.dumps(key)}: {json.dumps(item, sort_keys=True)}" for key, item in value.items())
    return ("{\n" + ",\n".join(lines) + "\n}\n").encode()
