"""Finds the user's OCI credentials, by the same variables as the `oci` command. It imports the SDK lazily."""

from __future__ import annotations

import configparser
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .errors import StorageError
from .store import CONNECT_SECONDS, SILENCE_SECONDS

CONFIG_FILE, SESSION_TOKEN, RESOURCE_PRINCIPAL = "config-file", "session-token", "resource-principal"
AUTHS = (CONFIG_FILE, SESSION_TOKEN, RESOURCE_PRINCIPAL)
ORACLES_NAMES = {
    "api_key": CONFIG_FILE,
    "security_token": SESSION_TOKEN,
    "resource_principal": RESOURCE_PRINCIPAL,
}
VARIABLES = {
    "auth": "OCI_CLI_AUTH",
    "file": "OCI_CLI_CONFIG_FILE",
    "profile": "OCI_CLI_PROFILE",
    "region": "OCI_CLI_REGION",
}
ENDPOINT_VARIABLE = "OCI_OBJECT_STORAGE_ENDPOINT"


@dataclass(frozen=True)
class OciIdentity:
    auth: str
    who: str
    config: dict[str, Any]
    signer: Any
    sign_in: str  # advice for when Oracle rejects these credentials

    @property
    def region(self) -> str:
        return str(self.config["region"])

    def client(self, kind: Any, endpoint: str | None, silence: float = SILENCE_SECONDS) -> Any:
        """Creates an SDK client that replies in plain JSON and fails in seconds, not the default minutes."""
        import oci

        retries = oci.retry.RetryStrategyBuilder(
            max_attempts_check=True,
            max_attempts=3,
            service_error_check=True,
            retry_base_sleep_time_seconds=0.2,
        )
        return kind(
            self.config,
            signer=self.signer,
            service_endpoint=endpoint,
            timeout=(CONNECT_SECONDS, silence),
            retry_strategy=retries.get_retry_strategy(),
            circuit_breaker_strategy=oci.circuit_breaker.NoCircuitBreakerStrategy(),
            skip_deserialization=True,
        )


def settings_in(env: Mapping[str, str]) -> dict[str, str]:
    found = {key: env.get(name) for key, name in VARIABLES.items()}
    found["file"] = found["file"] or env.get("OCI_CONFIG_FILE")
    return {key: value for key, value in found.items() if value}


def connect() -> OciIdentity:
    """Returns the credentials, reloaded at each call to find a refreshed token. Raises `StorageError`."""
    import oci

    settings = settings_in(os.environ)
    file, profile = settings.get("file", "~/.oci/config"), settings.get("profile", "DEFAULT")
    auth = ORACLES_NAMES.get(settings.get("auth", ""), settings.get("auth"))
    if auth and auth not in AUTHS:
        raise StorageError(f"OCI_CLI_AUTH is {auth}. Set it to one of {', '.join(ORACLES_NAMES)}.")
    has_profile = "file" in settings or "profile" in settings or os.path.exists(os.path.expanduser(file))
    if not auth and not has_profile and "OCI_RESOURCE_PRINCIPAL_VERSION" in os.environ:
        auth = RESOURCE_PRINCIPAL
    try:
        if auth == RESOURCE_PRINCIPAL:
            return _as_resource(settings.get("region"))
        return _from_profile(file, profile, auth, settings.get("region"))
    except (oci.exceptions.ClientError, OSError, ValueError, KeyError, configparser.Error) as error:
        if auth == RESOURCE_PRINCIPAL:
            raise StorageError(
                f"There are no resource-principal credentials here: {_cause(error)}.\nOnly OCI's own "
                "notebook sessions and jobs have them. Elsewhere use --auth config-file."
            ) from None
        raise StorageError(
            f"The OCI credentials in {file}, profile {profile}, can't be used: {_cause(error)}.\n"
            "Make them with `oci setup config` or `oci session authenticate`."
        ) from None


def _as_resource(region: str | None) -> OciIdentity:
    import oci

    signer = oci.auth.signers.get_resource_principals_signer()
    config = {"region": region or signer.region}
    advice = "Check that this resource is in a dynamic group that has the policies."
    return OciIdentity(RESOURCE_PRINCIPAL, "this resource", config, signer, advice)


def _from_profile(file: str, profile: str, auth: str | None, region: str | None) -> OciIdentity:
    import oci

    config = oci.config.from_file(file, profile)
    config["region"] = region or config.get("region") or os.environ.get("OCI_REGION") or config["region"]
    who = f"profile {profile} of {file}"
    if auth == SESSION_TOKEN or (not auth and "security_token_file" in config):
        with open(os.path.expanduser(config["security_token_file"]), encoding="utf-8") as token:
            key = oci.signer.load_private_key_from_file(config["key_file"], config.get("pass_phrase"))
            signer = oci.auth.signers.SecurityTokenSigner(token.read().strip(), key)
        advice = f"The session token may have expired: oci session authenticate --profile-name {profile}"
        return OciIdentity(SESSION_TOKEN, who, config, signer, advice)
    oci.config.validate_config(config)
    advice = f"Check the user, tenancy, fingerprint and key in {who}, and this machine's clock."
    return OciIdentity(CONFIG_FILE, who, config, oci.signer.Signer.from_config(config), advice)


def _cause(error: Exception) -> str:
    if isinstance(error, KeyError):
        return f"it has no {error.args[0]}"
    if isinstance(error, configparser.Error):  # the message quotes a line, which may hold a pass phrase
        return "it is not a well-formed config file"
    if isinstance(faults := getattr(error, "errors", None), dict):
        return ", ".join(f"{key} is {fault}" for key, fault in faults.items())
    return re.split(r", please follow|\s*For more info", " ".join(str(error).split()))[0].rstrip(".")[:300]
