"""Implements the store for OCI Object Storage, with Oracle's SDK. A bucket is written BUCKET@NAMESPACE."""

from __future__ import annotations

import base64
import contextlib
import functools
import hashlib
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

from oci.exceptions import BaseRequestException, ServiceError
from oci.object_storage import ObjectStorageClient

from . import oci_login
from .errors import ErrorKind
from .parallel import TransferPool
from .store import CHUNK, Advance, ObjectInfo, Store, chunks_of, md5_of

_MOST_PARTS = 10_000
_SMALLEST_PART = 10 << 20
_PARTS_AT_ONCE = 4
_OUR_CHECKSUM = "opc-meta-md5"  # OCI keeps no whole-object checksum for a multipart upload


class OciStore(Store):
    advice: ClassVar = {
        "sign_in": "Run `oci session authenticate`, or set OCI_CLI_CONFIG_FILE and OCI_CLI_PROFILE.",
        "grant": "Check the credentials, and that a policy lets them manage objects in {bucket}.",
        "create": "oci os bucket create --compartment-id OCID --name NAME. OCI says the same of a bucket "
        "in another region, and of one that no policy lets you see.",
        "endpoint": f"the region, any proxy or {oci_login.ENDPOINT_VARIABLE}",
    }

    def __init__(self) -> None:
        self._identity = oci_login.connect()
        self._client = self._identity.client(ObjectStorageClient, os.environ.get(oci_login.ENDPOINT_VARIABLE))

    def entries(self, bucket: str, prefix: str) -> Iterator[ObjectInfo]:
        wanted = {"fields": "name,size,etag,md5", **({"prefix": prefix} if prefix else {})}
        while True:
            page = self._call("list_objects", bucket, **wanted).data
            for item in page["objects"]:
                yield ObjectInfo(bucket, item["name"], item["size"], item["etag"], item.get("md5") or "")
            if not page.get("nextStartWith"):
                return
            wanted["start"] = page["nextStartWith"]

    def entry(self, bucket: str, key: str) -> ObjectInfo:
        head = self._call("head_object", bucket, key).headers
        return ObjectInfo(bucket, key, int(head["content-length"]), head["etag"], head.get("content-md5", ""))

    def read(self, bucket: str, key: str) -> bytes:
        return bytes(self._call("get_object", bucket, key).data.content)

    def read_part(self, entry: ObjectInfo, start: int, end: int) -> bytes:
        span = f"bytes={start}-{end - 1}"
        reply = self._call("get_object", entry.bucket, entry.key, range=span, if_match=entry.version)
        return bytes(reply.data.content)

    def write(self, bucket: str, key: str, content: bytes) -> None:
        self._call("put_object", bucket, key, content, content_md5=_checksum(content))

    def put(self, bucket: str, key: str, file: Path, advance: Advance) -> None:
        if (size := file.stat().st_size) <= CHUNK:
            self.write(bucket, key, file.read_bytes())
            advance(size)
            return
        part_size = max(_SMALLEST_PART, math.ceil(size / _MOST_PARTS))
        details = {"object": key, "metadata": {_OUR_CHECKSUM: _encoded(md5_of(file))}}
        upload = self._call("create_multipart_upload", bucket, details).data["uploadId"]

        def send(number: int) -> dict[str, Any]:
            part = b"".join(chunks_of(file, (number - 1) * part_size, part_size))
            reply = self._call("upload_part", bucket, key, upload, number, part, content_md5=_checksum(part))
            advance(len(part))
            return {"partNum": number, "etag": reply.headers["etag"]}

        try:
            parts = TransferPool().map(send, list(range(1, math.ceil(size / part_size) + 1)), _PARTS_AT_ONCE)
            self._call("commit_multipart_upload", bucket, key, upload, {"partsToCommit": parts})
        except BaseException:
            with contextlib.suppress(ServiceError, OSError):  # parts are billed until the upload is aborted
                self._call("abort_multipart_upload", bucket, key, upload)
            raise

    def delete(self, bucket: str, key: str) -> None:
        self._call("delete_object", bucket, key)

    def has_content_of(self, entry: ObjectInfo, file: Path) -> bool:
        md5 = _encoded(md5_of(file))
        if entry.checksum and "-" not in entry.checksum:
            return entry.checksum == md5
        return bool(self._call("head_object", entry.bucket, entry.key).headers.get(_OUR_CHECKSUM) == md5)

    def classify(self, error: Exception) -> ErrorKind | None:
        if not isinstance(error, ServiceError):
            return ErrorKind.UNREACHABLE if isinstance(error, BaseRequestException) else None
        if error.status == 401 and self._identity.auth != oci_login.CONFIG_FILE:
            return ErrorKind.EXPIRED
        if error.status in (408, 409, 429) or error.status >= 500:
            return ErrorKind.UNREACHABLE
        known = {
            401: ErrorKind.DENIED,
            403: ErrorKind.DENIED,
            404: ErrorKind.NO_BUCKET,
            412: ErrorKind.CHANGED,
        }
        return known.get(error.status, ErrorKind.REJECTED)

    @functools.cached_property
    def _own_namespace(self) -> str:
        return str(self._client.get_namespace().data)

    def _call(self, method: str, bucket: str, *arguments: Any, **more: Any) -> Any:
        name, _, namespace = bucket.partition("@")
        try:
            return getattr(self._client, method)(namespace or self._own_namespace, name, *arguments, **more)
        except ServiceError as error:
            is_missing = error.status == 404 and error.code not in ("BucketNotFound", "NamespaceNotFound")
            if is_missing and method in ("head_object", "get_object", "delete_object"):
                raise FileNotFoundError(f"oci://{bucket}/{arguments[0]}") from None
            raise


def _checksum(content: bytes) -> str:
    return _encoded(hashlib.md5(content, usedforsecurity=False).digest())


def _encoded(digest: bytes) -> str:
    return base64.b64encode(digest).decode()
