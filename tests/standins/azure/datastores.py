"""A workspace's names for containers and shares, with the credentials that it keeps for them."""

import re

from .protocol import Fault, require

ARTIFACTS, DEFAULT = "workspaceartifactstore", "workspaceblobstore"


class Datastores:
    def __init__(self, blobs, shares):
        self._services, self.all = {"AzureBlob": blobs, "AzureFile": shares}, {}

    def register(self, name, account, container=None, share=None):
        """Adds a datastore with the account's key, as a workspace does for its own stores."""
        kind, place = ("AzureBlob", "containerName") if container else ("AzureFile", "fileShareName")
        self._services[kind].make(account, container or share)
        secrets = {"secretsType": "AccountKey", "key": self._services[kind].keys[account]}
        properties = {"datastoreType": kind, "accountName": account, place: container or share}
        self.put(name, {**properties, "credentials": {"credentialsType": "AccountKey", "secrets": secrets}})

    def put(self, name, properties):
        named = re.fullmatch(r"[a-z0-9_]{1,255}", name)
        require(named, "A datastore's name has only lowercase letters, digits and underscores.")
        require(properties["datastoreType"] in self._services, "That type is not in this stand-in.")
        credentials = properties.get("credentials")
        require(credentials, "credentials is required.")
        without = credentials["credentialsType"] == "None"
        require(properties["datastoreType"] == "AzureBlob" or not without, "A file share needs credentials.")
        service, account, _ = self._place(properties)
        if key := (credentials.get("secrets") or {}).get("key"):
            require(key == service.keys.get(account), f"That is not the key of the account {account}.")
        self.all[name] = {
            "protocol": "https",
            "endpoint": "core.windows.net",
            **properties,
            "isDefault": name == DEFAULT,
        }

    def get(self, name):
        require(name in self.all, f"Could not find datastore: {name}.", status=404)
        return {**self.all[name], "credentials": {"credentialsType": self._kind_of_credentials(name)}}

    def secrets(self, name, asked):
        self.get(name)
        require(self._kind_of_credentials(name) != "None", f"The datastore {name} has no secrets.")
        if self._kind_of_credentials(name) == "AccountKey" and asked.get("expirableSecret"):
            service, account, unit = self._place(self.all[name])
            signature = service.sign(account, unit, seconds=3600 * asked.get("expireAfterHours", 1))
            return {"secretsType": "Sas", "sasToken": signature}
        return self.all[name]["credentials"]["secrets"]

    def folder_of(self, uri):
        """Returns the container's or share's folder, and the path within it."""
        found = re.fullmatch(r"azureml://(?:subscriptions/.+?/)?datastores/([^/]+)/paths/(.*)", uri or "")
        if not found or found[1] not in self.all:
            raise Fault(400, "UserError", f"{uri} is not a path on one of the workspace's datastores.")
        service, account, unit = self._place(self.all[found[1]])
        return service.root / account / unit, found[2].strip("/")

    def is_keyless(self, uri):
        return self._kind_of_credentials(re.search("datastores/([^/]+)", uri)[1]) == "None"

    def _kind_of_credentials(self, name):
        return self.all[name]["credentials"]["credentialsType"]

    def _place(self, properties):
        unit = properties.get("containerName") or properties["fileShareName"]
        return self._services[properties["datastoreType"]], properties["accountName"], unit
