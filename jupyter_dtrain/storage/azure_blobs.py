"""Implements the store for Azure blob containers, with azure-storage-blob."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

from azure.core import MatchConditions
from azure.core.exceptions import ResourceExistsError
from azure.storage.blob import BlobBlock, ContainerClient, ContentSettings

from .azure import AzureStore, object_info
from .azure_access import Container
from .errors import ErrorKind, not_found_means
from .store import CHUNK, Advance, ObjectInfo, md5_of

_MOST_BLOCKS = 50_000


class BlobStore(AzureStore):
    scheme = "az"
    advice: ClassVar = AzureStore.advice | {
        "grant": "Check the key or signature, or get the role Storage Blob Data Contributor on {bucket}."
    }

    def client_for(self, container: Container, credential: Any, **settings: Any) -> Any:
        return ContainerClient(container.endpoint, container.name, credential, **settings)

    def entries(self, bucket: str, prefix: str) -> Iterator[ObjectInfo]:
        for blob in self.listed(bucket, lambda client: client.list_blobs(prefix or None, ["metadata"])):
            # Mounts and Data Lake mark a folder with this metadata.
            is_folder = (blob.metadata or {}).get("hdi_isfolder") == "true"
            yield object_info(bucket, blob.name + "/" * is_folder, blob)

    def entry(self, bucket: str, key: str) -> ObjectInfo:
        blob = self.call(bucket, lambda client: client.get_blob_client(key).get_blob_properties())
        return object_info(bucket, key, blob)

    def read(self, bucket: str, key: str) -> bytes:
        return self._get(bucket, key)

    def read_part(self, entry: ObjectInfo, start: int, end: int) -> bytes:
        version = {"etag": f'"{entry.version}"', "match_condition": MatchConditions.IfNotModified}
        with not_found_means(ErrorKind.CHANGED, "it is gone"):
            return self._get(entry.bucket, entry.key, offset=start, length=end - start, **version)

    def write(self, bucket: str, key: str, content: bytes) -> None:
        self.call(bucket, lambda client: client.upload_blob(key, content, overwrite=True))

    def put(self, bucket: str, key: str, file: Path, advance: Advance) -> None:
        size, settings = file.stat().st_size, ContentSettings(content_md5=bytearray(md5_of(file)))
        if size <= CHUNK:
            content = file.read_bytes()
            self.call(
                bucket,
                lambda client: client.upload_blob(key, content, overwrite=True, content_settings=settings),
            )
            advance(size)
            return
        blocks = []
        with file.open("rb") as stream:
            while content := stream.read(max(CHUNK, math.ceil(size / _MOST_BLOCKS))):
                blocks.append(self._stage(bucket, key, content))
                advance(len(content))
        self.call(bucket, lambda client: client.get_blob_client(key).commit_block_list(blocks, settings))

    def delete(self, bucket: str, key: str) -> None:
        try:
            self.call(bucket, lambda client: client.delete_blob(key))
        except FileNotFoundError:
            if not key.endswith("/"):
                raise
            self.delete(bucket, key[:-1])  # a folder marker, to whose name `entries` added the slash
        except ResourceExistsError as error:
            if getattr(error, "error_code", None) != "DirectoryIsNotEmpty":  # the folder is being emptied
                raise

    def has_content_of(self, entry: ObjectInfo, file: Path) -> bool:
        return entry.checksum == md5_of(file).hex()

    def _get(self, bucket: str, key: str, **part: Any) -> bytes:
        return bytes(
            self.call(bucket, lambda client: client.download_blob(key, decompress=False, **part).readall())
        )

    def _stage(self, bucket: str, key: str, content: bytes) -> BlobBlock:
        name = os.urandom(16).hex()  # so that two uploads to one key never mix
        self.call(bucket, lambda client: client.get_blob_client(key).stage_block(name, content))
        return BlobBlock(name)
