"""Implements the store for Google Cloud Storage, with gcsfs."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import inspect
import logging
import mimetypes
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import aiohttp
import google.auth.exceptions
import requests

from .errors import ErrorKind, not_found_means
from .store import (
    CHUNK,
    CONNECT_SECONDS,
    SILENCE_SECONDS,
    Advance,
    ObjectInfo,
    Store,
    as_callback,
    chunks_of,
    md5_of,
)

# gcsfs reads this on import. Its experimental file system has gRPC clients that ignore STORAGE_EMULATOR_HOST.
os.environ.setdefault("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")

from gcsfs import retry
from gcsfs.core import GCSFileSystem

logging.getLogger("gcsfs").addHandler(logging.NullHandler())  # or gcsfs prints each error that it raises

_OUTAGES = (
    aiohttp.ClientError,
    asyncio.TimeoutError,
    requests.RequestException,
    google.auth.exceptions.TransportError,
    retry.ChecksumError,
)


class _FileSystem(GCSFileSystem):  # type: ignore[misc]
    cachable = False
    # gcsfs tries six times, for over half a minute, and has no setting for that. pyproject.toml bounds the
    # version for this private method, but a node may have any version. Without the method, six tries remain.
    if hasattr(GCSFileSystem, "_request") and hasattr(retry, "retry_request"):
        _request = retry.retry_request(retries=3)(inspect.unwrap(GCSFileSystem._request))


class GoogleStore(Store):
    advice: ClassVar = {
        "sign_in": "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS.",
        "grant": "Your account needs roles/storage.objectUser on the bucket {bucket}.",
        "create": "gcloud storage buckets create gs://{bucket} --location REGION",
        "endpoint": "any proxy or STORAGE_EMULATOR_HOST",
    }

    def __init__(self) -> None:
        emulated = bool(os.environ.get("STORAGE_EMULATOR_HOST"))
        timeout = aiohttp.ClientTimeout(total=300, sock_connect=CONNECT_SECONDS, sock_read=SILENCE_SECONDS)
        options = {"requests_timeout": timeout, "session_kwargs": {"trust_env": not emulated}}
        try:
            self._fs = _FileSystem(token="anon" if emulated else "google_default", **options)
        except google.auth.exceptions.DefaultCredentialsError:  # a public bucket needs no credentials
            self._fs = _FileSystem(token="anon", **options)
        self._known_buckets: set[str] = set()

    def entries(self, bucket: str, prefix: str) -> Iterator[ObjectInfo]:
        token = None
        while True:
            with not_found_means(ErrorKind.NO_BUCKET):
                page = self._json("b/{}/o", bucket, prefix=prefix or None, pageToken=token)
            yield from (_entry(bucket, item) for item in page.get("items", ()))
            if not (token := page.get("nextPageToken")):
                return

    def entry(self, bucket: str, key: str) -> ObjectInfo:
        with self._checking_bucket_on_404(bucket):
            return _entry(bucket, self._json("b/{}/o/{}", bucket, key))

    def read(self, bucket: str, key: str) -> bytes:
        with self._checking_bucket_on_404(bucket):
            return self._media(bucket, key)

    def read_part(self, entry: ObjectInfo, start: int, end: int) -> bytes:
        headers = {"Range": f"bytes={start}-{end - 1}"}
        with not_found_means(ErrorKind.CHANGED, f"generation {entry.version} is gone"):
            return self._media(entry.bucket, entry.key, generation=entry.version, headers=headers)

    def write(self, bucket: str, key: str, content: bytes) -> None:
        # Below `chunksize` the driver sends a MIME message, where a final CR runs into the boundary.
        chunksize = min(len(content), CHUNK) if content.endswith(b"\r") else CHUNK
        with not_found_means(ErrorKind.NO_BUCKET):
            self._fs.pipe_file(f"{bucket}/{key}", content, chunksize=chunksize, **_upload_options(key))

    def put(self, bucket: str, key: str, file: Path, advance: Advance) -> None:
        if (size := file.stat().st_size) < CHUNK:
            self.write(bucket, key, file.read_bytes())
            advance(size)
            return
        options = {**_upload_options(key), "chunksize": CHUNK, "callback": as_callback(advance)}
        with not_found_means(ErrorKind.NO_BUCKET):
            self._fs.put_file(str(file), f"{bucket}/{key}", **options)

    def delete(self, bucket: str, key: str) -> None:
        self._fs.call("DELETE", "b/{}/o/{}", bucket, key)

    def bucket_info(self, bucket: str) -> dict[str, Any]:
        with not_found_means(ErrorKind.NO_BUCKET):
            return self._json("b/{}", bucket)

    def has_content_of(self, entry: ObjectInfo, file: Path) -> bool:
        kind, _, checksum = entry.checksum.partition(":")
        return base64.b64decode(checksum) == (md5_of(file) if kind == "md5Hash" else _crc32c_of(file))

    def classify(self, error: Exception) -> ErrorKind | None:
        status = error.code if isinstance(error, retry.HttpError) else None
        if status == 401 or str(error).startswith("Forbidden: "):
            if self._fs.credentials.token == "anon":
                return ErrorKind.NO_CREDENTIALS
            return ErrorKind.EXPIRED if status == 401 else ErrorKind.DENIED
        if isinstance(error, _OUTAGES) or status in retry.errs:
            return ErrorKind.UNREACHABLE
        if isinstance(error.__cause__ or error, google.auth.exceptions.GoogleAuthError):
            return ErrorKind.EXPIRED
        if status or str(error).startswith(("Bad Request: ", "Bucket is requester pays")):
            return ErrorKind.REJECTED
        return None

    def _json(self, path: str, *names: str, **query: str | None) -> dict[str, Any]:
        return dict(self._fs.call("GET", path, *names, json_out=True, **query))

    def _media(self, bucket: str, key: str, **request: Any) -> bytes:
        _, content = self._fs.call("GET", "b/{}/o/{}", bucket, key, alt="media", **request)
        return bytes(content)

    @contextlib.contextmanager
    def _checking_bucket_on_404(self, bucket: str) -> Iterator[None]:
        """Checks once that the bucket exists, since gcsfs reports a missing bucket as a missing object."""
        try:
            yield
        except FileNotFoundError:
            if bucket not in self._known_buckets:
                with not_found_means(ErrorKind.NO_BUCKET):
                    self._json("b/{}/o", bucket, maxResults="1")
                self._known_buckets.add(bucket)
            raise


def _upload_options(key: str) -> dict[str, str]:
    return {"consistency": "md5", "content_type": mimetypes.guess_type(key)[0] or "application/octet-stream"}


def _entry(bucket: str, item: dict[str, Any]) -> ObjectInfo:
    kind = "md5Hash" if "md5Hash" in item else "crc32c"  # a composed object has no MD5
    return ObjectInfo(
        bucket,
        item["name"],
        int(item["size"]),
        version=str(item["generation"]),
        checksum=f"{kind}:{item.get(kind, '')}",
        seekable=item.get("contentEncoding") != "gzip",  # a gzip object is served unpacked and whole
    )


def _crc32c_of(file: Path) -> bytes:
    import google_crc32c

    digest = google_crc32c.Checksum()
    for chunk in chunks_of(file):
        digest.update(chunk)
    return bytes(digest.digest())
