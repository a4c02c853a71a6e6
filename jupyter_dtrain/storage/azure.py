"""Implements credentials, their renewal and errors for both Azure's blob containers and its file shares."""

from __future__ import annotations

import functools
import logging
import re
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, TypeVar

from azure.core import exceptions

from .azure_access import Container, SasProvider
from .errors import Classified, ErrorKind, NoBucket
from .hosts import is_loopback
from .store import CONNECT_SECONDS, SILENCE_SECONDS, ObjectInfo, Store

logging.getLogger("azure").addHandler(logging.NullHandler())  # or the SDK prints each error that it raises

T = TypeVar("T")

_CLIENT_SETTINGS = {  # by default the first retry comes after 15 s
    "connection_timeout": CONNECT_SECONDS,
    "read_timeout": SILENCE_SECONDS,
    "retry_total": 2,
    "initial_backoff": 1,
    "increment_base": 1,
    "random_jitter_range": 1,
}
_MISSING = ("BlobNotFound", "ResourceNotFound", "ParentNotFound")


class AzureStore(Store):
    scheme: ClassVar[str]
    advice: ClassVar = {
        "sign_in": "Run `az login`, or set AZURE_STORAGE_KEY or AZURE_STORAGE_ACCOUNT with "
        "AZURE_STORAGE_SAS_TOKEN.",
        "endpoint": "the storage account's name",
    }

    def __init__(self) -> None:
        self._clients: dict[Container, Any] = {}
        self._from_provider: set[Container] = set()
        self._connecting = threading.Lock()

    @abstractmethod
    def client_for(self, container: Container, credential: Any, **settings: Any) -> Any: ...

    def call(self, bucket: str, request: Callable[[Any], T]) -> T:
        """Calls `request` with the container's client, and again if a provider's signature has expired."""
        container = Container.of(f"{self.scheme}://{bucket}")
        client = self._client(container)
        try:
            return _send(container, client, request)
        except exceptions.HttpResponseError as error:
            if error.status_code not in (401, 403) or container not in self._from_provider:
                raise
        return _send(container, self._client(container, expired=client), request)

    def listed(self, bucket: str, listing: Callable[[Any], Any]) -> Iterator[Any]:
        """Yields a listing's items. Each page is a separate `call`, since a signature may expire midway."""

        def page(client: Any) -> tuple[list[Any], str | None]:
            pages = listing(client).by_page(token)
            return list(next(pages, ())), pages.continuation_token

        token: str | None = None
        while True:
            items, token = self.call(bucket, page)
            yield from items
            if not token:
                return

    def classify(self, error: Exception) -> ErrorKind | None:
        if not isinstance(error, exceptions.AzureError):
            return None
        if (status := getattr(error, "status_code", None)) == 412:
            return ErrorKind.CHANGED
        if status == 403:
            return ErrorKind.EXPIRED if re.search("expir|time frame", str(error)) else ErrorKind.DENIED
        if status == 401 or isinstance(error, exceptions.ClientAuthenticationError):
            return ErrorKind.EXPIRED
        is_rejected = status and 400 <= status < 500 and status not in (408, 429)
        return ErrorKind.REJECTED if is_rejected else ErrorKind.UNREACHABLE

    def _client(self, container: Container, expired: Any = None) -> Any:
        with self._connecting:
            if self._clients.get(container) in (None, expired):  # else another thread has a new client
                self._clients[container] = self.client_for(
                    container, self._credential(container), **_CLIENT_SETTINGS
                )
            return self._clients[container]

    def _credential(self, container: Container) -> Any:
        if key := container.key():
            return {"account_name": container.account, "account_key": key}
        if signature := container.signature():
            return signature
        if provided := SasProvider.borrow and SasProvider.borrow(container):
            self._from_provider.add(container)
            return provided
        emulated = not container.endpoint.startswith("https:") or is_loopback(container.endpoint)
        return None if emulated else self._identity

    @functools.cached_property
    def _identity(self) -> Any:
        """Returns the signed-in Azure identity, or None. A public container can be read without one."""
        try:
            from azure.identity import DefaultAzureCredential

            credential = DefaultAzureCredential()
            credential.get_token("https://storage.azure.com/.default")
        except (ImportError, exceptions.ClientAuthenticationError):
            return None
        return credential


def object_info(bucket: str, key: str, properties: Any) -> ObjectInfo:
    """Converts the driver's properties of a blob or a file."""
    checksum = bytes(properties.content_settings.content_md5 or b"").hex()
    return ObjectInfo(bucket, key, properties.size, version=properties.etag.strip('"'), checksum=checksum)


def _send(container: Container, client: Any, request: Callable[[Any], T]) -> T:
    try:
        return request(client)
    except exceptions.HttpResponseError as error:
        # Drop the request's id and the reply's whole XML from the message.
        error.args, error.response = (re.sub(r"\n(RequestId|Time):.*", "", error.message),), None
        code = getattr(error, "error_code", None)
        if code in ("ContainerNotFound", "ShareNotFound"):
            raise NoBucket(
                f"There is no {container.kind} {container.name} in {container.account}. "
                f"Check the name, or create it: {container.create_command}"
            ) from error
        anonymous = client.credential is None and "?" not in client.url
        if anonymous and error.status_code in (401, 403, 404, 409) and code != "BlobNotFound":
            # A private container may deny that it exists.
            raise Classified(ErrorKind.NO_CREDENTIALS, str(error)) from error
        if code in _MISSING:
            raise FileNotFoundError(code) from error
        raise
    except exceptions.AzureError as error:
        error.args = (re.sub(r"sig=[^&\s]+", "sig=…", str(error)),)  # the error may quote a signed URL
        raise
