"""Finds and adds datastores. A job can mount a container or a share only through one."""

from __future__ import annotations

import hashlib
import re
from typing import Any

from ... import storage
from ...errors import Refused
from ...storage.azure_access import Container
from ..batch.client import ApiError, Resource
from .api import Api

_KINDS = {
    "AzureBlob": ("az", "containerName"),
    "AzureDataLakeGen2": ("az", "filesystem"),
    "AzureFile": ("azfile", "fileShareName"),
}


class Datastores:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._listed: list[Resource] | None = None

    def default(self) -> str:
        for each in self._all():
            if each["properties"].get("isDefault") and (found := _container(each)) and found.scheme == "az":
                return str(found)
        raise Refused(
            "The workspace's default datastore is no blob container.\nAdd --staging az://CONTAINER@ACCOUNT."
        )

    def uri_of(self, path: str) -> str | None:
        """Returns the URI behind a path such as azureml://…/datastores/NAME/paths/…."""
        if found := re.search(r"/datastores/([^/]+)(?:/paths)?(/.*)?", path):
            for each in self._all():
                if each["name"] == found[1] and (container := _container(each)):
                    return f"{container}{found[2] or ''}"
        return None

    def path_of(self, uri: str) -> str:
        """Returns the azureml:// path by which a job mounts the URI. Adds a datastore if it needs one."""
        container, key = Container.of(uri), storage.Location(uri).key
        name = found["name"] if (found := self.find(container)) else self._register(container)
        return f"azureml://datastores/{name}/paths/{key}{'/' * bool(key)}"

    def find(self, container: Container) -> Resource | None:
        matching = (each for each in self._all() if _container(each) == container)
        return max(matching, key=_has_secret, default=None)

    def needs_identity(self, uri: str) -> bool:
        found = self.find(Container.of(uri))
        return not (found and _has_secret(found))

    def borrow(self, container: Container) -> Any:
        """Returns the workspace's credential for a container, usually a one-hour SAS token, or None."""
        try:
            if not ((found := self.find(container)) and _has_secret(found)):
                return None
            secret = self._api.secret_of(found["name"])
        except ApiError as error:
            if error.status in (403, 404):
                return None
            raise storage.StorageError(str(error), permanent=False) from None
        if key := secret.get("key"):
            return {"account_name": container.account, "account_key": key}
        return secret.get("sasToken")

    def problem_with(self, container: Container) -> str | None:
        if container.kind == "share" and not (self.find(container) or container.key()):
            return (
                f"The workspace has no datastore for {container}, and Azure mounts a share only with its "
                "account's key.\nAdd one in the studio, under Data. Or set AZURE_STORAGE_KEY, and a submit "
                f"adds one with that key: az storage account keys list --account-name {container.account}"
            )
        return None

    def _register(self, container: Container) -> str:
        """Adds a datastore. For a blob container it stores no secret, so other users gain no access."""
        from azure.ai.ml import entities

        if problem := self.problem_with(container):
            raise Refused(problem)
        digest = hashlib.sha256(str(container).encode()).hexdigest()[:8]
        name = f"dtrain_{container.name.replace('-', '_')}_{digest}"
        common: dict[str, Any] = {
            "name": name,
            "account_name": container.account,
            "description": "Added by jupyter-dtrain.",
        }
        with self._api.sdk() as client:
            datastore: entities.Datastore
            if container.kind == "share":
                common["credentials"] = entities.AccountKeyConfiguration(account_key=container.key())
                datastore = entities.AzureFileDatastore(file_share_name=container.name, **common)
            else:
                datastore = entities.AzureBlobDatastore(container_name=container.name, **common)
            client.datastores.create_or_update(datastore)
        self._listed = None
        return name

    def _all(self) -> list[Resource]:
        if self._listed is None:
            self._listed = self._api.all("datastores")
        return self._listed


def _container(datastore: Resource) -> Container | None:
    facts = datastore["properties"]
    scheme, key = _KINDS.get(facts.get("datastoreType"), ("", ""))
    return Container(scheme, facts[key], facts["accountName"]) if scheme else None


def _has_secret(datastore: Resource) -> bool:
    return (datastore["properties"].get("credentials") or {}).get("credentialsType") not in (None, "None")
