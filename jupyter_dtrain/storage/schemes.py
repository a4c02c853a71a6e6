"""Lists the kinds of object store, checks URIs without a network or a driver, and opens the stores."""

from __future__ import annotations

import importlib
import importlib.util
import os
import re
import threading
from dataclasses import dataclass

from .errors import StorageError
from .store import Store

_URI = re.compile(r"([A-Za-z][\w+.-]*)://([^/]*)/?(.*)", re.DOTALL)
_BUCKET = re.compile(r"\w[\w.-]*(@\w[\w.-]*)?", re.ASCII)


@dataclass(frozen=True)
class Scheme:
    store: str  # "module.Class" in this package
    driver: str  # the package that the store needs, as pip names it
    variables: tuple[str, ...]  # prefixes of the environment variables that configure the driver


SCHEMES = {
    "gs": Scheme("gcs.GoogleStore", "gcsfs", ("GOOGLE_", "CLOUDSDK_", "STORAGE_EMULATOR_HOST")),
    "s3": Scheme("s3.S3Store", "s3fs", ("AWS_",)),
    "oci": Scheme("oci.OciStore", "oci", ("OCI_",)),
    "az": Scheme("azure_blobs.BlobStore", "azure-storage-blob", ("AZURE_",)),
    "azfile": Scheme("azure_shares.ShareStore", "azure-storage-file-share", ("AZURE_",)),
}
_IMPORTED_AS = {
    "azure-storage-blob": "azure.storage.blob",
    "azure-storage-file-share": "azure.storage.fileshare",
}

_stores: dict[Scheme, tuple[dict[str, str], Store]] = {}
_connecting = threading.Lock()


def is_uri(text: str) -> bool:
    return bool(_URI.fullmatch(text))


def is_installed(driver: str) -> bool:
    try:
        return importlib.util.find_spec(_IMPORTED_AS.get(driver, driver)) is not None
    except ModuleNotFoundError:  # the driver's parent package is missing too
        return False


def problem_with(uri: str) -> str | None:
    """Returns why this Python can't use the URI, with the fix, or None."""
    try:
        driver = scheme_of(uri).driver
    except StorageError as error:
        return str(error)
    if not is_installed(driver):
        return f"{uri} needs {driver}, which is not installed. Run: pip install {driver}"
    return None


def split(uri: str) -> tuple[str, str, str]:
    """Returns a URI's scheme, bucket and key. Unlike in a URL, `?`, `#` and `%` are part of the key."""
    known = " or ".join(f"{name}://BUCKET/PATH" for name in SCHEMES)
    if not (match := _URI.fullmatch(uri)):
        raise StorageError(f"{uri} is not in an object store. Write {known}.")
    scheme, bucket, key = match.groups()
    if scheme not in SCHEMES:
        raise StorageError(f"{scheme}:// is not a known kind of store. Write {known}.")
    if not bucket:
        raise StorageError(f"{uri} names no bucket. Write {scheme}://BUCKET/PATH.")
    if not _BUCKET.fullmatch(bucket):
        raise StorageError(f"A bucket's name has only letters, digits and ._-: check that in {scheme}://….")
    return scheme, bucket, key


def scheme_of(uri: str) -> Scheme:
    return SCHEMES[split(uri)[0]]


def store_of(uri: str) -> Store:
    """Returns the store for a URI. One connection for each scheme is reused until its variables change."""
    scheme = scheme_of(uri)
    settings = {name: value for name, value in os.environ.items() if name.startswith(scheme.variables)}
    with _connecting:
        if scheme not in _stores or _stores[scheme][0] != settings or _stores[scheme][1].stale:
            if problem := problem_with(uri):
                raise StorageError(problem)
            module, _, name = scheme.store.partition(".")
            _stores[scheme] = settings, getattr(importlib.import_module(f".{module}", __package__), name)()
        return _stores[scheme][1]
