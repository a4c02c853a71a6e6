"""Stores each large value once, under the hash of its content, and hard-links it into bundles."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ..runtime.graph.archive import Pack
from ..runtime.system.files import link_or_copy

Advance = Callable[[float], None]  # called with each number of bytes that is done


def store(pack: Pack, folder: Path, blobs: Path, advance: Advance) -> str:
    """Writes a pack into a bundle's folder, or links it if `blobs` has it already. Returns its file name."""
    digest = hashlib.sha256()
    for chunk in pack.chunks():
        digest.update(chunk)
        advance(len(chunk) / 2)
    name = f"{digest.hexdigest()[:32]}.bin"
    blob, target = blobs / name, folder / name
    if target.exists() or _reuse(blob, target, pack.size):
        advance(pack.size / 2)
        return name
    # Write the bundle's copy first. A blob with only one link counts as unused, and may be deleted.
    with target.open("wb") as file:
        for chunk in pack.chunks():
            file.write(chunk)
            advance(len(chunk) / 2)
    target.chmod(0o444)
    with suppress(OSError):  # another job was quicker, or this disk has no links
        blobs.mkdir(mode=0o700, parents=True, exist_ok=True)
        os.link(target, blob)
    return name


def _reuse(blob: Path, target: Path, size: int) -> bool:
    try:
        if blob.stat().st_size != size:  # damaged
            blob.unlink()
            return False
        link_or_copy(blob, target)
    except FileNotFoundError:
        return False
    return True
