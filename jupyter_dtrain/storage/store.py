"""Defines the interface that each kind of object store implements.

Keys must be taken literally, and nothing may be cached. fsspec's `find`, `get` and `rm` break both rules, so
the stores send those requests themselves, through their driver's connection.
"""

from __future__ import annotations

import contextlib
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from .errors import Classified, ErrorKind, NoBucket, StorageError

CHUNK = 8 << 20  # the most bytes that one request carries
CONNECT_SECONDS, SILENCE_SECONDS = 10, 20

Advance = Callable[[int], None]  # called with each number of bytes that has been transferred


@dataclass(frozen=True)
class ObjectInfo:
    """Describes an object as it was when it was listed."""

    bucket: str
    key: str
    size: int
    version: str
    checksum: str = ""  # the format depends on the store
    seekable: bool = True


class Store(ABC):
    """Wraps a driver. A missing object raises `FileNotFoundError`, and other errors are the driver's own."""

    advice: ClassVar[dict[str, str]]  # fills the placeholders in `ErrorKind`'s messages
    stale = False  # set after a credentials error, since a new connection may find better ones

    @abstractmethod
    def entries(self, bucket: str, prefix: str) -> Iterator[ObjectInfo]: ...

    @abstractmethod
    def entry(self, bucket: str, key: str) -> ObjectInfo: ...

    @abstractmethod
    def read(self, bucket: str, key: str) -> bytes: ...

    @abstractmethod
    def read_part(self, entry: ObjectInfo, start: int, end: int) -> bytes:
        """Returns a byte range of exactly this version of the object."""

    @abstractmethod
    def write(self, bucket: str, key: str, content: bytes) -> None: ...

    @abstractmethod
    def put(self, bucket: str, key: str, file: Path, advance: Advance) -> None:
        """Uploads a file. The object appears whole or not at all."""

    @abstractmethod
    def delete(self, bucket: str, key: str) -> None: ...

    def bucket_info(self, bucket: str) -> dict[str, Any]:
        raise NotImplementedError  # only Vertex asks, and only about Google Cloud Storage

    @abstractmethod
    def has_content_of(self, entry: ObjectInfo, file: Path) -> bool:
        """Returns whether a checksum proves the object equal to a file of the same size."""

    @abstractmethod
    def classify(self, error: Exception) -> ErrorKind | None:
        """Returns the kind of a driver's error, or None for another error, such as a full disk."""

    @contextlib.contextmanager
    def translating_errors(self, uri: str, bucket: str) -> Iterator[None]:
        """Turns a driver's error in the block into a `StorageError` that gives advice."""
        try:
            yield
        except Exception as error:
            if (kind := error.kind if isinstance(error, Classified) else self.classify(error)) is None:
                raise
            if kind in (ErrorKind.NO_CREDENTIALS, ErrorKind.EXPIRED, ErrorKind.DENIED):
                self.stale = True
            advice = {name: text.format(bucket=bucket) for name, text in self.advice.items()}
            message = kind.value.format(uri=uri, bucket=bucket, **advice)
            if kind is ErrorKind.NO_BUCKET:
                raise NoBucket(message) from error
            message += f"\nThe driver says: {' '.join(str(error).split())[:400] or type(error).__name__}"
            raise StorageError(message, permanent=kind.permanent) from error


def chunks_of(file: Path, start: int = 0, size: int | None = None) -> Iterator[bytes]:
    left = file.stat().st_size if size is None else size
    with file.open("rb") as stream:
        stream.seek(start)
        while chunk := stream.read(min(left, 1 << 20)):
            left -= len(chunk)
            yield chunk


def md5_of(file: Path, start: int = 0, size: int | None = None) -> bytes:
    digest = hashlib.md5(usedforsecurity=False)
    for chunk in chunks_of(file, start, size):
        digest.update(chunk)
    return digest.digest()


def as_callback(advance: Advance) -> Any:
    """Adapts `advance` to an fsspec callback, which reports running totals."""
    from fsspec.callbacks import Callback

    reported = 0

    def report(size: int, value: int) -> None:
        nonlocal reported
        advance(value - reported)
        reported = value

    return Callback(hooks={"advance": report})
