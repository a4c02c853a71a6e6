"""Finds an Azure storage account's endpoint and credentials, without a network or a driver."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from . import schemes
from .errors import StorageError

SERVICES = {"az": "blob", "azfile": "file"}  # by scheme
_NATIONAL_SUFFIXES = {  # by the values of AZUREML_CURRENT_CLOUD
    "AzureChinaCloud": "core.chinacloudapi.cn",
    "AzureUSGovernment": "core.usgovcloudapi.net",
}


@dataclass(frozen=True)
class Container:
    """Names a blob container or a file share."""

    scheme: str
    name: str
    account: str

    @classmethod
    def of(cls, uri: str) -> Container:
        scheme, bucket, _ = schemes.split(uri)
        name, _, account = bucket.partition("@")
        account = account.partition(".")[0] or _own_account()  # abfs:// names the whole host
        found = cls(scheme, name, account)
        if not account:
            raise StorageError(
                f"{uri} names no storage account. Write {found}ACCOUNT/PATH, or set AZURE_STORAGE_ACCOUNT."
            )
        if not re.fullmatch(r"[a-z0-9]{3,24}", account):
            raise StorageError(
                f"A storage account's name has 3 to 24 lowercase letters and digits: not {account}."
            )
        if not re.fullmatch(r"(?=.{3,63}$)[a-z0-9]+(-[a-z0-9]+)*", name):
            raise StorageError(
                f"A {found.kind}'s name has 3 to 63 lowercase letters, digits and single hyphens: not {name}."
            )
        return found

    def __str__(self) -> str:
        return f"{self.scheme}://{self.name}@{self.account}"

    @property
    def kind(self) -> str:
        return "container" if self.scheme == "az" else "share"

    @property
    def create_command(self) -> str:
        if self.scheme == "az":
            return f"az storage container create --name {self.name} --account-name {self.account}"
        return f"az storage share-rm create --name {self.name} --storage-account {self.account}"

    @property
    def endpoint(self) -> str:
        service, own = SERVICES[self.scheme], self._own_settings()
        # In another Azure cloud, the same account name may belong to a stranger, who would get our token.
        suffix = _NATIONAL_SUFFIXES.get(_variable("AZUREML_CURRENT_CLOUD"), "core.windows.net")
        usual = f"https://{{account}}.{service}.{own.get('endpointsuffix', suffix)}"
        given = os.environ.get(f"AZURE_STORAGE_{service.upper()}_ENDPOINT") or own.get(f"{service}endpoint")
        return (given or usual).replace("{account}", self.account).rstrip("/")

    def key(self) -> str | None:
        key = self._own_settings().get("accountkey")
        if key and (len(key) % 4 or not re.fullmatch(r"[A-Za-z0-9+/]+={0,2}", key)):
            raise StorageError(
                f"The key for {self.account} is cut short, or is no account key. Check AZURE_STORAGE_KEY, "
                "or the connection string."
            )
        return key

    def signature(self) -> str | None:
        """Returns the SAS token, but only if its account is known: unlike a key, a token is sent verbatim."""
        own = self._own_settings()
        has_account = _own_account() or own.get(f"{SERVICES[self.scheme]}endpoint")
        return own.get("sharedaccesssignature") if has_account else None

    def _own_settings(self) -> dict[str, str]:
        """Returns the environment's credentials and endpoints, unless they are for another account."""
        if _own_account() not in ("", self.account):
            return {}
        variables = {
            "accountkey": _variable("AZURE_STORAGE_KEY", "AZURE_STORAGE_ACCOUNT_KEY"),
            "sharedaccesssignature": _variable("AZURE_STORAGE_SAS_TOKEN"),
        }
        return {**{name: value for name, value in variables.items() if value}, **_connection_string()}


class SasProvider:
    """Lets a process supply short-lived credentials, such as those from an Azure ML workspace."""

    borrow: Callable[[Container], Any] | None = None  # returns a credential for the driver, or None


def _own_account() -> str:
    settings = _connection_string()
    address = settings.get("blobendpoint") or settings.get("fileendpoint") or ""
    by_address = re.match(r"https://(\w+)\.(?:blob|file)\.", address)
    return (
        settings.get("accountname")
        or (by_address and by_address[1])
        or _variable("AZURE_STORAGE_ACCOUNT", "AZURE_STORAGE_ACCOUNT_NAME")
    )


def _connection_string() -> dict[str, str]:
    pairs = (part.partition("=") for part in _variable("AZURE_STORAGE_CONNECTION_STRING").split(";"))
    return {name.strip().lower(): value.strip() for name, _, value in pairs if value}


def _variable(*names: str) -> str:
    return next(filter(None, map(os.environ.get, names)), "").strip()
