"""Defines `Location`, through which all other code uses an object store."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from . import schemes
from .parallel import TransferPool
from .store import ObjectInfo, Store

_SMALL_REQUESTS_AT_ONCE = 16


class Location:
    """Names an object, or all the objects under a prefix.

    Creating and joining locations needs no driver. Each method asks the store, and may raise `StorageError`.
    """

    def __init__(self, uri: str) -> None:
        scheme, self.bucket, key = schemes.split(uri)
        self.key = key.rstrip("/")
        self.uri = f"{scheme}://{self.bucket}/{self.key}".rstrip("/")

    def __truediv__(self, name: str) -> Location:
        return Location(f"{self.uri}/{name}")

    def __str__(self) -> str:
        return self.uri

    def __repr__(self) -> str:
        return f"Location({self.uri!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Location) and other.uri == self.uri

    def __hash__(self) -> int:
        return hash(self.uri)

    @property
    def name(self) -> str:
        return self.uri.rpartition("/")[2]

    def read(self) -> bytes:
        """Returns the object's content. Raises `FileNotFoundError` if there is no such object."""
        with self.connected() as store:
            try:
                return store.read(self.bucket, self.key)
            except FileNotFoundError as error:
                if store.classify(error):
                    raise
                raise FileNotFoundError(f"There is no {self}.") from None

    def write(self, content: bytes) -> None:
        with self.connected() as store:
            store.write(self.bucket, self.key, content)

    def exists(self) -> bool:
        """Returns whether there is an object of this name, or any under it."""
        if self.entry():
            return True
        with self.connected() as store:
            return any(store.entries(self.bucket, self._prefix)) or not self.key

    def has_files(self) -> bool:
        """Returns whether anything is here besides folder markers, which are empty objects."""
        with self.connected() as store:
            if any(entry.size for entry in store.entries(self.bucket, self._prefix)):
                return True
        return bool(self.entries() or self.entry())

    def is_object(self) -> bool:
        """Returns whether this is one object. An empty object with others under it is a folder marker."""
        entry = self.entry()
        return bool(entry and (entry.size or not self.entries()))

    def sizes(self) -> dict[str, int]:
        """Returns the sizes of the objects under this name, at any depth, by relative name."""
        return {name: entry.size for name, entry in self.entries().items()}

    def remove(self) -> None:
        """Deletes the object of this name and all under it, if there are any."""
        with self.connected() as store:

            def delete(entry: ObjectInfo) -> None:
                with contextlib.suppress(FileNotFoundError):
                    store.delete(entry.bucket, entry.key)

            objects = [*store.entries(self.bucket, self._prefix), *filter(None, [self.entry()])]
            TransferPool().map(delete, objects, _SMALL_REQUESTS_AT_ONCE)

    def bucket_info(self) -> dict[str, Any]:
        """Returns Google Cloud Storage's description of the bucket. Other stores have none."""
        with self.connected() as store:
            return store.bucket_info(self.bucket)

    def entry(self) -> ObjectInfo | None:
        """Returns the details of the object with exactly this name, or None."""
        if not self.key:
            return None
        with self.connected() as store:
            try:
                return store.entry(self.bucket, self.key)
            except FileNotFoundError:
                return None

    def entries(self) -> dict[str, ObjectInfo]:
        """Returns the objects under this name, by relative name, without folder markers."""
        with self.connected() as store:
            found = {each.key[len(self._prefix) :]: each for each in store.entries(self.bucket, self._prefix)}
        folders = {name.rpartition("/")[0] for name in found}
        return {
            name: entry
            for name, entry in found.items()
            if not entry.key.endswith("/") and (entry.size or name not in folders)
        }

    def has_content_of(self, file: Path, entry: ObjectInfo) -> bool:
        with self.connected() as store:
            return file.stat().st_size == entry.size and store.has_content_of(entry, file)

    @contextlib.contextmanager
    def connected(self) -> Iterator[Store]:
        """Yields the store, and turns its errors in the block into a `StorageError` about this location."""
        store = schemes.store_of(self.uri)
        with store.translating_errors(self.uri, self.bucket):
            yield store

    @property
    def _prefix(self) -> str:
        return f"{self.key}/" if self.key else ""
