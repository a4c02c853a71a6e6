"""Implements the store for S3 and compatible services, with s3fs."""

from __future__ import annotations

import asyncio
import hashlib
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar

import aiohttp
import botocore.session
from botocore import exceptions
from fsspec.asyn import sync
from s3fs import S3FileSystem

from .errors import ErrorKind, StorageError
from .store import (
    CHUNK,
    CONNECT_SECONDS,
    SILENCE_SECONDS,
    Advance,
    ObjectInfo,
    Store,
    as_callback,
    md5_of,
)

# OpenShift sets AWS_S3_ENDPOINT.
_ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_S3_ENDPOINT")
_MOST_PARTS = 10_000
_OUR_CHECKSUM = "md5"  # a metadata key, since the ETag of an encrypted object is no checksum
_BY_CODE = {
    "NoSuchBucket": ErrorKind.NO_BUCKET,
    "ExpiredToken": ErrorKind.EXPIRED,
    "TokenRefreshRequired": ErrorKind.EXPIRED,
    "PreconditionFailed": ErrorKind.CHANGED,
    "RequestTimeout": ErrorKind.UNREACHABLE,
}
_BY_CLASS = (  # the first match counts
    (exceptions.NoCredentialsError, ErrorKind.NO_CREDENTIALS),
    (exceptions.CredentialRetrievalError, ErrorKind.EXPIRED),
    ((exceptions.SSOError, exceptions.TokenRetrievalError), ErrorKind.EXPIRED),
    (exceptions.ParamValidationError, ErrorKind.REJECTED),
    ((exceptions.BotoCoreError, aiohttp.ClientError, asyncio.TimeoutError), ErrorKind.UNREACHABLE),
)


class S3Store(Store):
    advice: ClassVar = {
        "sign_in": "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE.",
        "grant": "Check the keys, and that they may list, read and write the bucket {bucket}.",
        "create": "aws s3 mb s3://{bucket}",
        "endpoint": "any proxy or AWS_ENDPOINT_URL",
    }

    def __init__(self) -> None:
        try:
            anonymous = botocore.session.Session().get_credentials() is None  # enough for a public bucket
        except exceptions.BotoCoreError as error:
            permanent = not isinstance(error, exceptions.CredentialRetrievalError)
            message = f"The credentials for S3 can't be used: {error}. {self.advice['sign_in']}"
            raise StorageError(message, permanent=permanent) from error
        self._fs = S3FileSystem(
            anon=anonymous,
            endpoint_url=_endpoint(),
            skip_instance_cache=True,
            config_kwargs={
                "connect_timeout": CONNECT_SECONDS,
                "read_timeout": SILENCE_SECONDS,
                "retries": {"mode": "standard", "total_max_attempts": 3},
                "max_pool_connections": 32,
            },
        )
        self._fs.retries = 1  # botocore's retries are enough, and s3fs's would multiply them

    def entries(self, bucket: str, prefix: str) -> Iterator[ObjectInfo]:
        next_page: dict[str, str] = {}
        while True:
            page = self._fs.call_s3("list_objects_v2", Bucket=bucket, Prefix=prefix, **next_page)
            for item in page.get("Contents", ()):
                yield _entry(bucket, item["Key"], item["Size"], item["ETag"])
            if not page.get("IsTruncated"):
                return
            next_page = {"ContinuationToken": page["NextContinuationToken"]}

    def entry(self, bucket: str, key: str) -> ObjectInfo:
        head = self._fs.call_s3("head_object", Bucket=bucket, Key=key)
        return _entry(bucket, key, head["ContentLength"], head["ETag"])

    def read(self, bucket: str, key: str) -> bytes:
        return self._get(Bucket=bucket, Key=key)

    def read_part(self, entry: ObjectInfo, start: int, end: int) -> bytes:
        span = f"bytes={start}-{end - 1}"
        return self._get(Bucket=entry.bucket, Key=entry.key, Range=span, IfMatch=entry.version)

    def write(self, bucket: str, key: str, content: bytes) -> None:
        self._fs.call_s3("put_object", Bucket=bucket, Key=key, Body=content)

    def put(self, bucket: str, key: str, file: Path, advance: Advance) -> None:
        self._fs.put_file(
            str(file),
            f"{bucket}/{key}",
            chunksize=max(CHUNK, math.ceil(file.stat().st_size / _MOST_PARTS)),
            max_concurrency=4,
            callback=as_callback(advance),
            Metadata={_OUR_CHECKSUM: md5_of(file).hex()},
        )

    def delete(self, bucket: str, key: str) -> None:
        self._fs.call_s3("delete_object", Bucket=bucket, Key=key)

    def has_content_of(self, entry: ObjectInfo, file: Path) -> bool:
        md5 = md5_of(file).hex()
        if entry.checksum == md5:
            return True
        where = {"Bucket": entry.bucket, "Key": entry.key}
        if ours := self._fs.call_s3("head_object", **where).get("Metadata", {}).get(_OUR_CHECKSUM):
            return bool(ours == md5)
        if "-" not in entry.checksum:
            return False
        part_size = self._fs.call_s3("head_object", **where, PartNumber=1)["ContentLength"]
        return entry.checksum == _multipart_etag(file, part_size or 1)

    def classify(self, error: Exception) -> ErrorKind | None:
        if not isinstance(error.__cause__, exceptions.ClientError):
            return next((kind for classes, kind in _BY_CLASS if isinstance(error, classes)), None)
        reply = error.__cause__.response
        status = reply["ResponseMetadata"]["HTTPStatusCode"]
        if kind := _BY_CODE.get(reply["Error"].get("Code")):
            return kind
        if status in (401, 403):
            return ErrorKind.NO_CREDENTIALS if self._fs.anon else ErrorKind.DENIED
        if status in (408, 429) or status >= 500:
            return ErrorKind.UNREACHABLE
        return None if isinstance(error, FileNotFoundError) else ErrorKind.REJECTED

    def _get(self, **request: str) -> bytes:
        body = self._fs.call_s3("get_object", **request)["Body"]

        async def drain() -> bytes:
            async with body:
                return bytes(await body.read())

        return bytes(sync(self._fs.loop, drain))


def _endpoint() -> str | None:
    given = next(filter(None, map(os.environ.get, _ENDPOINT_VARIABLES)), None)
    return f"https://{given}" if given and "://" not in given else given


def _entry(bucket: str, key: str, size: int, etag: str) -> ObjectInfo:
    return ObjectInfo(bucket, key, size, version=etag, checksum=etag.strip('"'))


def _multipart_etag(file: Path, part_size: int) -> str:
    parts = [md5_of(file, start, part_size) for start in range(0, file.stat().st_size, part_size)]
    return f"{hashlib.md5(b''.join(parts), usedforsecurity=False).hexdigest()}-{len(parts)}"
