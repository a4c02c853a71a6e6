"""Reads and writes one repository of a registry, by the OCI distribution protocol."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from http import HTTPStatus
from typing import IO
from urllib.parse import urlencode, urljoin

import requests

from .connection import Body, RegistryConnection, unreachable
from .errors import ImageError
from .logins import Credentials
from .manifests import (
    DOCKER_MANIFEST,
    INDEXES,
    OCI_MANIFEST,
    PLATFORM,
    Image,
    Json,
    digest_of,
    encode,
    platform_of,
)
from .reference import Reference

_ACCEPTED = {"Accept": ", ".join((OCI_MANIFEST, DOCKER_MANIFEST, *INDEXES))}
_ABSENT = (HTTPStatus.NOT_FOUND,)
_CHUNK = 1 << 20


@dataclass(frozen=True)
class _SizedChunks:
    """Wraps chunks of a known total size, so that `requests` sends them with a Content-Length."""

    chunks: Iterator[bytes]
    size: int

    def __iter__(self) -> Iterator[bytes]:
        return self.chunks

    def __len__(self) -> int:
        return self.size


class Repository:
    def __init__(self, name: Reference, credentials: Credentials | None, *, push: bool = False) -> None:
        self.name = name
        self._connection = RegistryConnection(name, credentials, push=push)

    def close(self) -> None:
        self._connection.close()

    # Reading

    def has_image(self, version: str) -> bool:
        return self._has(f"manifests/{version}")

    def has_blob(self, digest: str) -> bool:
        """Returns whether the repository has a blob.

        Docker's registry answers 500 while it is storing that blob. That counts as absent, since a second
        upload is harmless.
        """
        return self._has(f"blobs/{digest}", HTTPStatus.INTERNAL_SERVER_ERROR)

    def digest(self, version: str) -> str:
        return digest_of(self._manifest(version))

    def image(self, version: str) -> Image:
        """Fetches an image's manifest and configuration. From an index, it takes the one for `PLATFORM`."""
        try:
            manifest = self._manifest_for_platform(version)
            digest = manifest["config"]["digest"]
            blob = self._connection.request("GET", f"blobs/{digest}").content
            config = json.loads(self._verified(blob, digest))
            complete = len(config["rootfs"]["diff_ids"]) == len(manifest["layers"])
        except (ValueError, LookupError, TypeError, AttributeError):
            complete = False
        if not complete:
            raise ImageError(f"{self.name} is not a container image in OCI or Docker form. Choose another.")
        if platform_of(config) != PLATFORM:
            raise self._wrong_platform([platform_of(config)])
        return Image(manifest, config)

    def _has(self, target: str, *also_absent: int) -> bool:
        absent = (*_ABSENT, *also_absent)
        return bool(self._connection.request("HEAD", target, headers=_ACCEPTED, tolerate=absent))

    def _manifest_for_platform(self, version: str) -> Json:
        manifest: Json = json.loads(self._manifest(version))
        if "manifests" not in manifest:
            is_docker = manifest.get("mediaType") == DOCKER_MANIFEST
            return manifest | {"mediaType": DOCKER_MANIFEST if is_docker else OCI_MANIFEST}
        platforms = [platform_of(entry.get("platform", {})) for entry in manifest["manifests"]]
        if PLATFORM not in platforms:
            raise self._wrong_platform(platforms)
        return self._manifest_for_platform(manifest["manifests"][platforms.index(PLATFORM)]["digest"])

    def _manifest(self, version: str) -> bytes:
        response = self._connection.request(
            "GET", f"manifests/{version}", headers=_ACCEPTED, tolerate=_ABSENT
        )
        if not response.ok:
            raise ImageError(f"There is no image {self.name}. Check its name and its tag.")
        return self._verified(response.content, version)

    def _verified(self, content: bytes, version: str) -> bytes:
        if ":" in version and digest_of(content) != version:  # only a digest can be checked, not a tag
            raise ImageError(f"{self.name.host} sent {version} damaged. Try again later.", permanent=False)
        return content

    def _wrong_platform(self, platforms: list[str]) -> ImageError:
        offered = ", ".join(sorted(set(platforms) - {"unknown/unknown"}))  # attestations have no platform
        return ImageError(f"{self.name} is for {offered}. Choose an image for {PLATFORM}.")

    def _download(self, digest: str) -> Iterator[bytes]:
        with closing(self._connection.request("GET", f"blobs/{digest}", stream=True)) as response:
            try:
                yield from response.iter_content(_CHUNK)
            except OSError as error:
                raise unreachable(self.name.host, error) from None

    # Writing

    def allow_mounts_from(self, source: Repository) -> None:
        """Asks that the next token may also read `source`, which `mount` needs."""
        if source.name.host == self.name.host:
            self._connection.also_pull(source.name.path)

    def mount(self, digest: str, source: Repository) -> str | None:
        """Links to another repository's blob and returns None, or else returns a URL to upload it to."""
        if source.name.host == self.name.host:
            query = urlencode({"mount": digest, "from": source.name.path})
            response = self._connection.request("POST", f"blobs/uploads/?{query}", tolerate=range(400, 406))
            if response.ok:
                return None if response.status_code == HTTPStatus.CREATED else self._upload_url_in(response)
        return self._start_upload()

    def copy(self, digest: str, size: int, source: Repository, upload_url: str) -> None:
        self._upload(upload_url, digest, lambda: _SizedChunks(source._download(digest), size))

    def upload(self, digest: str, size: int, file: IO[bytes]) -> None:
        def from_the_start() -> _SizedChunks:
            file.seek(0)
            return _SizedChunks(iter(lambda: file.read(_CHUNK), b""), size)

        self._upload(self._start_upload(), digest, from_the_start)

    def put(self, image: Image, tag_prefix: str) -> Reference:
        """Pushes an image whose layers are uploaded. It is tagged, as registries delete untagged images."""
        config, manifest = encode(image.config), encode(image.manifest)
        self._upload(self._start_upload(), digest_of(config), lambda: config)
        digest = digest_of(manifest)
        tag = tag_prefix + digest.removeprefix("sha256:")[:16]
        headers = {"Content-Type": image.manifest["mediaType"]}
        self._connection.request("PUT", f"manifests/{tag}", headers=headers, body=lambda: manifest)
        return self.name.at(digest)

    def _start_upload(self) -> str:
        return self._upload_url_in(self._connection.request("POST", "blobs/uploads/"))

    def _upload_url_in(self, response: requests.Response) -> str:
        if "Location" not in response.headers:
            raise ImageError(f"{self.name.host} does not answer as a registry does. Check its address.")
        return urljoin(str(response.url), str(response.headers["Location"]))

    def _upload(self, upload_url: str, digest: str, body: Body) -> None:
        """Uploads a blob in one request, which is the only way that every registry accepts."""
        url = f"{upload_url}{'&' if '?' in upload_url else '?'}{urlencode({'digest': digest})}"
        self._connection.request("PUT", url, headers={"Content-Type": "application/octet-stream"}, body=body)
