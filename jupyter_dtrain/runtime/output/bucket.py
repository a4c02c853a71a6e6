"""Implements `OutputStore` for a bucket, through the bucket's driver."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

from ... import storage
from ...storage.downloads import Download
from .store import OutputStore, PathStore, Progress, remove_drafts


class BucketStore(storage.Location, OutputStore):
    """A store in a bucket. Transfers skip files already in place. Every call may raise `StorageError`."""

    def __truediv__(self, name: str) -> BucketStore:
        return BucketStore(f"{self.uri}/{name}")

    def upload(self, path: Path, progress: Progress | None = None) -> None:
        storage.upload(path, self, progress)

    def download(self, file: Path) -> None:
        storage.download(self, file)

    def download_all(self, folder: Path, names: Collection[str] | None = None) -> None:
        remove_drafts(folder)
        if (entries := self.entries()) and names is None:
            storage.download(self, folder)
        elif names:
            Download(self, {folder / name: entries[name] for name in names}, None, overwrite=True).run()


def open_store(name: str) -> OutputStore:
    """Returns the store that a bucket's URI or an absolute path names."""
    return BucketStore(name) if storage.is_uri(name) else PathStore(Path(name))
