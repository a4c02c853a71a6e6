"""Wraps Azure's SDKs. azure.ai.ml takes seconds to import, so it is loaded only when a call needs it."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import os
import re
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from azure.core import exceptions
from azure.core.credentials import AccessToken
from azure.core.pipeline import policies
from azure.core.rest import HttpRequest
from azure.mgmt.core import ARMPipelineClient

from ...errors import Refused
from ...storage.hosts import is_loopback
from ..batch.client import ApiError, Resource, ignoring
from . import errors
from .options import Scope

_CLOUDS = {  # by the values of AZUREML_CURRENT_CLOUD
    "AzureCloud": "https://management.azure.com",
    "AzureChinaCloud": "https://management.chinacloudapi.cn",
    "AzureUSGovernment": "https://management.usgovcloudapi.net",
}
_VERSION, _SECRETS_VERSION = "2024-10-01", "2024-10-01-preview"
_TIMEOUTS = {"retry_total": 2, "connection_timeout": 10, "read_timeout": 60}

logging.getLogger("azure").addHandler(logging.NullHandler())


class _TokenFile:
    def __init__(self, path: str) -> None:
        self._path = Path(path)

    def get_token(self, *scopes: str, **request: Any) -> AccessToken:
        """Returns the file's token as one that has just expired, so that the file is read for each call."""
        try:
            (token,) = self._path.read_text(encoding="ascii").split()
        except (OSError, ValueError):
            raise exceptions.ClientAuthenticationError(
                f"{self._path} is missing, or holds no token."
            ) from None
        return AccessToken(token, int(time.time()))


class Api:
    """Calls one workspace. Changes use the SDK. Most reads are plain GETs, as the SDK omits many fields."""

    def __init__(self, scope: Scope, endpoint: str | None, token_file: str | None) -> None:
        if is_loopback(endpoint) and not token_file:
            raise Refused(
                "An --endpoint on this machine is not sent your Azure login. Add --token-file FILE."
            )
        self.scope, self._endpoint, self.token_file = scope.require(), endpoint, token_file
        cloud = os.environ.get("AZUREML_CURRENT_CLOUD", "")
        self._address = endpoint or _CLOUDS.get(cloud, _CLOUDS["AzureCloud"])

    def workspace(self) -> Resource:
        return self._get(self.scope.path)

    def find(self, kind: str, name: str) -> Resource | None:
        """Returns one of the workspace's jobs, computes or datastores, or None."""
        with ignoring(404):
            return self._get(f"{self.scope.path}/{kind}/{name}")
        self.workspace()  # raises if the 404 was for the workspace, or came from a proxy
        return None

    def all(self, kind: str, most: int | None = None, **query: str) -> list[Resource]:
        return list(itertools.islice(self._pages(f"{self.scope.path}/{kind}", query), most))

    def storage_accounts(self) -> list[str]:
        path = f"/subscriptions/{self.scope.subscription}/providers/Microsoft.Storage/storageAccounts"
        return [each["name"] for each in self._pages(path, {"api-version": "2023-05-01"})]

    def secret_of(self, datastore: str) -> Resource:
        """Returns a datastore's secret. Azure gives a one-hour SAS token in place of an account's key."""
        url = f"{self._address}{self.scope.path}/datastores/{datastore}/listSecrets"
        wanted = {"expirableSecret": True, "expireAfterHours": 1}
        return self._send(HttpRequest("POST", url, params={"api-version": _SECRETS_VERSION}, json=wanted))

    def create_job(self, job: Mapping[str, Any]) -> None:
        with self.sdk() as client, _outside_git():
            client.jobs.create_or_update(_command_job(job))

    def run_details(self, name: str) -> Resource:
        """Returns the details that say why a job waits or has failed. The SDK has no public call for them."""
        with self.sdk() as client:
            return dict(client.jobs._runs_operations.get_run_details(name).as_dict())

    @contextlib.contextmanager
    def sdk(self) -> Iterator[Any]:
        """Yields an `MLClient`, and turns its errors in the block into `ApiError`."""
        from azure.ai.ml.exceptions import MlException

        with self._translating_errors():
            try:
                yield self._ml_client
            except MlException as error:
                if isinstance(cause := error.inner_exception or error.__cause__, exceptions.AzureError):
                    raise cause from None
                plain = " ".join(re.sub(r"\x1b\[\d+m", "", str(error)).partition("Resolutions:")[0].split())
                raise ApiError(f"Azure's SDK says: {plain}", 400) from None

    def _get(self, path: str, query: Mapping[str, str] | None = None) -> Resource:
        params = {"api-version": _VERSION, **(query or {})}
        return self._send(HttpRequest("GET", self._address + path, params=params))

    def _send(self, request: HttpRequest) -> Resource:
        with self._translating_errors():
            reply = self._arm_client.send_request(request)
            reply.raise_for_status()
            return dict(reply.json())

    def _pages(self, path: str, query: Mapping[str, str]) -> Iterator[Resource]:
        url: str | None = path
        while url:
            page = self._get(url, query) if url.startswith("/") else self._send(HttpRequest("GET", url))
            yield from page.get("value", ())
            url = page.get("nextLink")  # a full URL, not a path

    @contextlib.contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except exceptions.AzureError as error:
            said = " ".join(str(error).split())[:400]
            if status := getattr(error, "status_code", None):
                code, message = "", said
                if details := getattr(error, "error", None):
                    code, message = details.code or "", str(details).partition("Message:")[2] or said
                if status >= 500 or status in (408, 429):
                    raise ApiError(f"Azure says: {message.strip()}", status) from None
                raise ApiError(errors.refusal(status, code, message, self.scope), status) from None
            if isinstance(error, exceptions.ClientAuthenticationError):
                raise ApiError(
                    f"There are no usable Azure credentials. {said}\n{errors.SIGN_IN}", 401
                ) from None
            raise ApiError(
                f"Azure can't be reached: {said}\nCheck the network, and any proxy or --endpoint."
            ) from None

    @functools.cached_property
    def _credential(self) -> Any:
        if self.token_file:
            return _TokenFile(self.token_file)
        from azure.identity import DefaultAzureCredential

        return DefaultAzureCredential()

    @functools.cached_property
    def _arm_client(self) -> Any:
        signing = policies.BearerTokenCredentialPolicy(self._credential, f"{self._address}/.default")
        steps = [policies.UserAgentPolicy("jupyter-dtrain"), policies.RetryPolicy(retry_total=2), signing]
        return ARMPipelineClient(self._address, policies=steps, **_TIMEOUTS)

    @functools.cached_property
    def _ml_client(self) -> Any:
        from azure.ai.ml import MLClient

        logging.getLogger("azure.ai.ml").setLevel(logging.CRITICAL)
        cloud: dict[str, Any] = {}
        if self._endpoint:
            places = ("resource_manager", "active_directory", "azure_portal", "registry_discovery_endpoint")
            metadata = {"aml_resource_id": "https://ml.azure.com/", "storage_endpoint": "core.windows.net"}
            metadata |= dict.fromkeys(places, self._endpoint)
            cloud = {"cloud": self._endpoint, "cloud_metadata": metadata}
        names = (self.scope.subscription, self.scope.group, self.scope.workspace)
        return MLClient(self._credential, *names, enable_telemetry=False, show_progress=False, **cloud)


@contextlib.contextmanager
def _outside_git() -> Iterator[None]:
    """Hides the working folder's repository. The SDK would add its remote, branch and commit to the job."""
    before = os.environ.get("GIT_DIR")
    os.environ["GIT_DIR"] = os.devnull
    try:
        yield
    finally:
        del os.environ["GIT_DIR"]
        os.environ.update({"GIT_DIR": before} if before else {})


def _command_job(job: Mapping[str, Any]) -> Any:
    """Turns a planned job into the SDK's objects."""
    from azure.ai.ml import Input, Output, PyTorchDistribution, command, entities

    def identity(type: str, **which: str) -> Any:
        if type == "managed":
            return entities.ManagedIdentityConfiguration(**which)
        return entities.UserIdentityConfiguration()

    makers: dict[str, Any] = {
        "environment": entities.Environment,
        "inputs": lambda **each: {name: Input(**fields) for name, fields in each.items()},
        "outputs": lambda **each: {name: Output(**fields) for name, fields in each.items()},
        "distribution": lambda type, **fields: PyTorchDistribution(**fields),
        "identity": identity,
    }
    fields = {key: makers[key](**value) if key in makers else value for key, value in job.items()}
    for group in ("resources", "queue_settings", "limits"):
        fields |= fields.pop(group, {})
    return command(**fields)  # the SDK does not send an entities.CommandJob
