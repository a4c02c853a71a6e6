"""Large values, stored once under the hash of their content and hard-linked into each bundle."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ..runtime.graph.archive import Pack
from ..runtime.system.files import copy_file

Advance = Callable[[float], None]  # told of each few bytes that are done


def store(pack: Pack, folder: Path, blobs: Path, advance: Advance) -> str:
    """Put the pack into a bundle's folder, and return its name. What `blobs` has is only linked."""
    digest = hashlib.sha256()
    for chunk in pack.chunks():
        digest.update(chunk)
        advance(len(chunk) / 2)
    name = f"{digest.hexdigest()[:32]}.bin"
    blob, target = blobs / name, folder / name
    if target.exists() or _reuse(blob, target, pack.size):
        advance(pack.size / 2)
        return name
    # The bundle's copy comes first, so that the blob never has a single link, which would mark it as unused.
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
        try:
            os.link(blob, target)
        except OSError:
            copy_file(blob, target)
    except FileNotFoundError:
        return False
    return True
