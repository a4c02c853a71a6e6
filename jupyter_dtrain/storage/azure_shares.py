"""Implements the store for Azure file shares. Unlike buckets, shares need their folders created."""

from __future__ import annotations

import contextlib
import hashlib
import io
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, ClassVar

from azure.core.exceptions import AzureError, ResourceExistsError
from azure.storage.fileshare import ContentSettings, ShareClient

from .azure import AzureStore, object_info
from .azure_access import Container
from .errors import Classified, ErrorKind, not_found_means
from .store import Advance, ObjectInfo, md5_of

_RANGE = 4 << 20  # the most bytes that one request may write
_PARTIAL = re.compile(r"\.dtrain-[0-9a-f]{16}\.part")


class ShareStore(AzureStore):
    scheme = "azfile"
    advice: ClassVar = AzureStore.advice | {
        "grant": "Check the key or signature, or get Storage File Data Privileged Contributor on {bucket}."
    }

    def client_for(self, container: Container, credential: Any, **settings: Any) -> Any:
        if credential is None:
            raise Classified(ErrorKind.NO_CREDENTIALS, "a share is never public")
        settings["token_intent"] = "backup" if hasattr(credential, "get_token") else None
        return ShareClient(container.endpoint, container.name, credential=credential, **settings)

    def entries(self, bucket: str, prefix: str) -> Iterator[ObjectInfo]:
        folder, _, start = prefix.rpartition("/")
        try:
            items = list(
                self.listed(
                    bucket,
                    lambda share: share.list_directories_and_files(folder, start or None, include=["Etag"]),
                )
            )
        except FileNotFoundError:
            return
        for item in items:
            key = f"{folder}/{item.name}" if folder else item.name
            if item.is_directory:
                yield from self.entries(bucket, f"{key}/")
            elif not _PARTIAL.fullmatch(item.name):
                yield ObjectInfo(bucket, key, item.size, version=(item.etag or "").strip('"'))

    def entry(self, bucket: str, key: str) -> ObjectInfo:
        file = self.call(bucket, lambda share: share.get_file_client(key).get_file_properties())
        return object_info(bucket, key, file)

    def read(self, bucket: str, key: str) -> bytes:
        return self._get(bucket, key)[0]

    def read_part(self, entry: ObjectInfo, start: int, end: int) -> bytes:
        with not_found_means(ErrorKind.CHANGED, "it is gone"):
            content, version = self._get(entry.bucket, entry.key, offset=start, length=end - start)
        if entry.version not in ("", version):  # a share takes no If-Match
            raise Classified(ErrorKind.CHANGED, f"version {entry.version} is gone")
        return content

    def write(self, bucket: str, key: str, content: bytes) -> None:
        checksum = hashlib.md5(content, usedforsecurity=False).digest()
        self._send(bucket, key, io.BytesIO(content), len(content), checksum, lambda _: None)

    def put(self, bucket: str, key: str, file: Path, advance: Advance) -> None:
        with file.open("rb") as stream:
            self._send(bucket, key, stream, file.stat().st_size, md5_of(file), advance)

    def delete(self, bucket: str, key: str) -> None:
        self.call(bucket, lambda share: share.get_file_client(key).delete_file())

    def has_content_of(self, entry: ObjectInfo, file: Path) -> bool:
        """Compares the MD5 checksums. An `entry` from a listing has none, so its checksum is fetched."""
        return (entry.checksum or self.entry(entry.bucket, entry.key).checksum) == md5_of(file).hex()

    def _get(self, bucket: str, key: str, **part: int) -> tuple[bytes, str]:
        def download(share: Any) -> tuple[bytes, str]:
            reply = share.get_file_client(key).download_file(decompress=False, **part)
            return reply.readall(), reply.properties.etag.strip('"')

        return self.call(bucket, download)

    def _send(
        self, bucket: str, key: str, stream: IO[bytes], size: int, checksum: bytes, advance: Advance
    ) -> None:
        """Uploads under a temporary name and renames, since a new file has its full size from the start."""
        folder = key.rpartition("/")[0]
        partial = f"{folder}/.dtrain-{os.urandom(8).hex()}.part".lstrip("/")

        def ask(method: str, *arguments: Any, **keywords: Any) -> None:
            self.call(
                bucket, lambda share: getattr(share.get_file_client(partial), method)(*arguments, **keywords)
            )

        settings = ContentSettings(content_md5=bytearray(checksum))
        try:
            ask("create_file", size, content_settings=settings)
        except FileNotFoundError:
            self._make_folder(bucket, folder)
            ask("create_file", size, content_settings=settings)
        try:
            for offset in range(0, size, _RANGE):
                content = stream.read(min(_RANGE, size - offset))
                ask("upload_range", content, offset, len(content))
                advance(len(content))
            ask("rename_file", key, overwrite=True)
        except BaseException:
            with contextlib.suppress(AzureError, FileNotFoundError):
                ask("delete_file")
            raise

    def _make_folder(self, bucket: str, folder: str) -> None:
        if parent := folder.rpartition("/")[0]:
            self._make_folder(bucket, parent)
        with contextlib.suppress(ResourceExistsError):
            self.call(bucket, lambda share: share.create_directory(folder))
