"""What each kind of store provides.

Keys are literal and nothing is cached. fsspec's `find`, `get` and `rm` give neither, so the stores send
those requests themselves, through their driver's connection.
"""

from __future__ import annotations

import contextlib
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from .errors import ErrorKind, NoBucket, StorageError

CHUNK = 8 << 20  # the most that one request carries
CONNECT_SECONDS, SILENCE_SECONDS = 10, 20

Advance = Callable[[int], None]  # is told of each number of bytes that has been moved


@dataclass(frozen=True)
class ObjectInfo:
    """An object, as it was when it was listed."""

    bucket: str
    key: str
    size: int
    version: str
    checksum: str = ""  # in the store's own terms
    seekable: bool = True


class ObjectStore(ABC):
    """A missing object is a `FileNotFoundError`. Other errors are the driver's, until `explaining`."""

    advice: ClassVar[dict[str, str]]  # for the blanks in `ErrorKind`
    stale = False  # a new connection may find better credentials

    @abstractmethod
    def entries(self, bucket: str, prefix: str) -> Iterator[ObjectInfo]: ...

    @abstractmethod
    def entry(self, bucket: str, key: str) -> ObjectInfo: ...

    @abstractmethod
    def read(self, bucket: str, key: str) -> bytes: ...

    @abstractmethod
    def read_part(self, entry: ObjectInfo, start: int, end: int) -> bytes:
        """Of that version of the object and no other."""

    @abstractmethod
    def write(self, bucket: str, key: str, content: bytes) -> None: ...

    @abstractmethod
    def put(self, bucket: str, key: str, file: Path, advance: Advance) -> None:
        """The object appears whole or not at all."""

    @abstractmethod
    def delete(self, bucket: str, key: str) -> None: ...

    @abstractmethod
    def bucket_info(self, bucket: str) -> dict[str, Any]: ...

    @abstractmethod
    def has_content_of(self, entry: ObjectInfo, file: Path) -> bool:
        """Whether a checksum proves it. Their sizes are known to be equal."""

    @abstractmethod
    def trouble_behind(self, error: Exception) -> ErrorKind | None:
        """None for an error that is not the store's, such as a full disk."""

    @contextlib.contextmanager
    def explaining(self, uri: str, bucket: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if (trouble := self.trouble_behind(error)) is None:
                raise
            if trouble in (ErrorKind.NO_CREDENTIALS, ErrorKind.EXPIRED, ErrorKind.DENIED):
                self.stale = True
            advice = {blank: text.format(bucket=bucket) for blank, text in self.advice.items()}
            message = trouble.value.format(uri=uri, bucket=bucket, **advice)
            if trouble is ErrorKind.NO_BUCKET:
                raise NoBucket(message) from error
            message += f"\nThe driver says: {' '.join(str(error).split())[:400] or type(error).__name__}"
            raise StorageError(message, permanent=trouble.permanent) from error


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
    from fsspec.callbacks import Callback

    told = 0

    def tell(size: int, value: int) -> None:
        nonlocal told
        advance(value - told)
        told = value

    return Callback(hooks={"advance": tell})
