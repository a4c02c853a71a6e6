"""Writes a bundle.

manifest.json   the program, its folder, path, arguments, environment and settings
entropy.json    the state of unseeded random generators, for rank 0 or for all ranks of a distributed job
cells/          the cell, and each function and class that it needs, as source
values/         the variables: an index, the small values, a file for each large one, and the objects' tokens
files/          local modules and data, laid out as around the notebook
lib/            the runtime
"""

from __future__ import annotations

import hashlib
import importlib.util
import json
import marshal
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import Refused
from ..runtime.changes.reader import remember_definitions
from ..runtime.changes.shipped import OBJECTS
from ..runtime.graph.archive import INDEX, SMALL_VALUES, Pack
from ..runtime.graph.sets import ORDERS
from ..runtime.protocol.manifest import ENTROPY, MANIFEST, VALUES
from ..runtime.system.databases import copy_with_log, is_in_use
from ..runtime.system.files import link_or_copy

if TYPE_CHECKING:
    from ..capture import Captured

FORMAT = 1
Progress = Callable[[int, int], object]  # called with the bytes done and the total
Advance = Callable[[float], None]  # called with the number of bytes done since the last call

_MIN_BYTES_FOR_PROGRESS = 1 << 20
_PACKAGE = Path(__file__).parent.parent
_SHIPPED_MODULES = ("__init__.py", "errors.py", "wording.py")
_MAIN = b"from jupyter_dtrain.runtime.entry import main\n\nmain()\n"
_SELDOM_USED = {"storage", "engines", "cluster"}  # not precompiled: their jobs start slowly anyway
_CHECKED_BY_HASH = (0b11).to_bytes(4, "little")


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
    `entropy`, the same notebook gives the same folder, byte for byte apart from the order of sets.
    """
    large = captured.values.packs[1:] if captured.values else []
    advance = _counter(progress, sum(pack.size for pack in large) + sum(map(_size, captured.files.values())))
    contents = {name: text.encode() for name, text in captured.cells.items()}
    if captured.values:
        (folder / VALUES).mkdir(parents=True)
        names = [_store_blob(pack, folder / VALUES, blobs, advance) for pack in large]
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
    _write(folder, contents | _library_sources() | (_library_bytecode() if compiled else {}))
    remember_definitions(digest, captured.definitions)
    return digest


def _store_blob(pack: Pack, folder: Path, blobs: Path, advance: Advance) -> str:
    """Writes a large value under its content's hash, or links it if `blobs` has it. Returns its name."""
    digest = hashlib.sha256()
    for chunk in pack.chunks():
        digest.update(chunk)
        advance(len(chunk) / 2)
    name = f"{digest.hexdigest()[:32]}.bin"
    blob, target = blobs / name, folder / name
    if target.exists() or _reuse_blob(blob, target, pack.size):
        advance(pack.size / 2)
        return name
    # Write the bundle's copy first. A blob with only one link counts as unused, and may be deleted.
    with target.open("wb") as file:
        for chunk in pack.chunks():
            file.write(chunk)
            advance(len(chunk) / 2)
    target.chmod(0o444)
    with suppress(OSError):  # another job stored the blob first, or this disk has no hard links
        blobs.mkdir(mode=0o700, parents=True, exist_ok=True)
        os.link(target, blob)
    return name


def _reuse_blob(blob: Path, target: Path, size: int) -> bool:
    try:
        if blob.stat().st_size != size:  # the stored blob is damaged
            blob.unlink()
            return False
        link_or_copy(blob, target)
    except FileNotFoundError:
        return False
    return True


@cache
def _library_sources() -> dict[str, bytes]:
    """Returns the part of jupyter-dtrain that ships in every bundle, by path in the bundle."""
    parts = (file for part in ("runtime", "storage") for file in (_PACKAGE / part).rglob("*.py"))
    files = [*(_PACKAGE / name for name in _SHIPPED_MODULES), *sorted(parts)]
    return {"lib/__main__.py": _MAIN} | {
        f"lib/{file.relative_to(_PACKAGE.parent)}": file.read_bytes() for file in files
    }


@cache
def _library_bytecode() -> dict[str, bytes]:
    """Returns bytecode by path, so that no agent or rank compiles the runtime. Other Pythons ignore it."""
    found = {}
    for name, text in _library_sources().items():
        original = _PACKAGE.parent / name.removeprefix("lib/")
        if name != "lib/__main__.py" and _SELDOM_USED.isdisjoint(Path(name).parts):
            # Reuse the installation's bytecode, unless the file has changed since it was read.
            unchanged = original.exists() and original.read_bytes() == text
            code = (
                SourceFileLoader(name, str(original)).get_code(name)
                if unchanged
                else compile(text, name, "exec")
            )
            header = importlib.util.MAGIC_NUMBER + _CHECKED_BY_HASH + importlib.util.source_hash(text)
            cached = Path(importlib.util.cache_from_source(name)).name
            found[str(Path(name).parent / "__pycache__" / cached)] = header + marshal.dumps(code)
    return found


def _size(file: Path) -> int:
    try:
        return file.stat().st_size
    except FileNotFoundError:  # `_copy_files` reports the missing file
        return 0


def _copy_files(captured: Captured, root: Path, advance: Advance) -> dict[str, str]:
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


def _counter(progress: Progress | None, total: int) -> Advance:
    done = 0.0

    def advance(amount: float) -> None:
        nonlocal done
        done += amount
        if progress and amount and total >= _MIN_BYTES_FOR_PROGRESS:
            progress(min(int(done), total), total)

    return advance


def _as_json(value: object) -> bytes:
    """Encodes JSON with one top-level item per line, so that a very long item leaves the rest readable."""
    if not isinstance(value, dict):
        return json.dumps(value, sort_keys=True).encode()
    lines = (f"  {json.dumps(key)}: {json.dumps(item, sort_keys=True)}" for key, item in value.items())
    return ("{\n" + ",\n".join(lines) + "\n}\n").encode()
