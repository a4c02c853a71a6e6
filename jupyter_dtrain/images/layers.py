"""Splits a bundle into image layers by what changes together, packs them, and caches their digests."""

from __future__ import annotations

import contextlib
import dataclasses
import gzip
import hashlib
import json
import os
import re
import tempfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import IO, cast

from ..bundle import archives
from ..runtime.protocol.launch import SHIPPED_PACKAGES
from .manifests import JOB_FOLDER, PackedLayer

_LARGE = 1 << 20
# Layers for large files. An image can have about 125 layers, and a framework's base takes half of them.
_OWN_LAYERS, _SHARED_LAYERS = 16, 8
_NAMED_BY_CONTENT = re.compile(r"values/[0-9a-f]{32}\.bin")
_MIN_BYTES_TO_CACHE = 16 << 10
_SAMPLE = 64 << 10


class LayerContent:
    """Holds the files and folders of a bundle that go into one layer."""

    def __init__(self, bundle: Path, names: list[str], cache: Path) -> None:
        self._bundle, self._names, self._cache = bundle, sorted(names), cache / "layers"

    def cached(self) -> PackedLayer | None:
        """Returns the layer's digests if the same content was packed before."""
        try:
            return PackedLayer(**json.loads(self._cache_file.read_bytes()))
        except (OSError, ValueError, TypeError):
            return None

    @contextlib.contextmanager
    def packed(self) -> Iterator[tuple[PackedLayer, IO[bytes]]]:
        self._cache.mkdir(parents=True, exist_ok=True)
        with tempfile.SpooledTemporaryFile(_LARGE, dir=str(self._cache)) as file:  # /tmp may be in memory
            outer = _HashingWriter(file)
            with gzip.GzipFile("", "wb", self._compression(), cast("IO[bytes]", outer), mtime=0) as zipped:
                inner = _HashingWriter(zipped)
                archives.write_tar(self._members(), cast("IO[bytes]", inner))
            layer = PackedLayer(outer.digest(), file.tell(), inner.digest())
            if layer.size >= _MIN_BYTES_TO_CACHE:
                self._cache_file.write_text(json.dumps(dataclasses.asdict(layer)))
            yield layer, file

    def _members(self) -> Iterator[tuple[str, Path]]:
        """Yields the layer's archive entries. /opt is not among them, so it stays as the base has it."""
        top = JOB_FOLDER.lstrip("/")
        yield os.path.dirname(top), self._bundle
        for path in sorted({each for name in map(Path, self._names) for each in (name, *name.parents)}):
            yield str(top / path), self._bundle / path

    def _compression(self) -> int:
        """Chooses the gzip level. It is 0 for weights, where compressing costs more time than it saves."""
        largest = max((self._bundle / name for name in self._names), key=os.path.getsize)
        size = largest.stat().st_size
        if size < _LARGE or largest.is_dir():
            return 6
        with largest.open("rb") as file:
            sample = b"".join(os.pread(file.fileno(), _SAMPLE, size * step // 8) for step in range(8))
        return 1 if len(zlib.compress(sample, 1)) < 0.75 * len(sample) else 0

    @cached_property
    def _cache_file(self) -> Path:
        described = [
            name if _NAMED_BY_CONTENT.fullmatch(name) else (name, fingerprint(self._bundle / name))
            for name in self._names
        ]
        return self._cache / hashlib.sha256(json.dumps([JOB_FOLDER, described]).encode()).hexdigest()


class _HashingWriter:
    def __init__(self, output: IO[bytes] | gzip.GzipFile) -> None:
        self._output, self._hash = output, hashlib.sha256()

    def write(self, data: bytes) -> int:
        self._hash.update(data)
        return self._output.write(data)

    def digest(self) -> str:
        return f"sha256:{self._hash.hexdigest()}"


def split(bundle: Path, cache: Path) -> list[LayerContent]:
    """Returns the layers, most stable first. A node reuses only those below the first that changed."""
    sizes = {str(path.relative_to(bundle)): path.stat().st_size for path in bundle.rglob("*")}
    large = sorted((name for name in sizes if sizes[name] >= _LARGE), key=lambda name: (-sizes[name], name))
    shared, small = defaultdict(list), defaultdict(list)
    for name in large[_OWN_LAYERS:]:
        shared[zlib.crc32(os.fsencode(name)) % _SHARED_LAYERS].append(name)
    for name in sizes.keys() - large:
        small[_volatility(name)].append(name)
    groups = [[name] for name in large[:_OWN_LAYERS]]
    groups += [names for kind in (shared, small) for _, names in sorted(kind.items())]
    return [LayerContent(bundle, names, cache) for names in groups]


def fingerprint(path: Path) -> str:
    """Returns a file's executable bit and content hash. Apart from its name, a layer keeps nothing else."""
    if not path.is_file():
        return ""
    with path.open("rb") as file:
        return f"{path.stat().st_mode & 0o100} {hashlib.file_digest(file, 'sha256').hexdigest()}"


def _volatility(name: str) -> int:
    top = name.partition("/")[0]
    kind = "modules" if top == "files" and name.endswith(".py") else top
    most_stable_first = ("lib", SHIPPED_PACKAGES, "files", "values", "modules")
    return most_stable_first.index(kind) if kind in most_stable_first else len(most_stable_first)
