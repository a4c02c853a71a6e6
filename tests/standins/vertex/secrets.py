"""The metadata server's token, and Secret Manager, which demands it."""

import base64
import uuid

import google_crc32c

from .protocol import PROJECT, PROJECT_NUMBER, ApiError

DEFAULT_ACCOUNT = "/default-account"  # the path of the metadata server of a job that names no account


class Secrets:
    def __init__(self):
        self.values, self._token = {}, f"stand-in.{uuid.uuid4().hex}"

    def token(self, headers, is_default):
        if headers.get("Metadata-Flavor") != "Google":
            raise ApiError("PERMISSION_DENIED", "Missing Metadata-Flavor:Google header.")
        return {
            "access_token": self._token + ".narrow" * is_default,
            "expires_in": 3599,
            "token_type": "Bearer",
        }

    def access(self, headers, name):
        if headers.get("Authorization") == f"Bearer {self._token}.narrow":
            raise ApiError("PERMISSION_DENIED", "Request had insufficient authentication scopes.")
        if headers.get("Authorization") != f"Bearer {self._token}":
            raise ApiError("UNAUTHENTICATED", "Request is missing required authentication credential.")
        name, values = _by_number(name), {_by_number(key): value for key, value in self.values.items()}
        secret, _, version = name.rpartition("/")
        if version == "latest" and name not in values:
            numbers = [key.removeprefix(f"{secret}/") for key in values]
            name = f"{secret}/{max(filter(str.isdigit, numbers), key=int, default=version)}"
        if name not in values:
            raise ApiError("NOT_FOUND", f"Secret Version [{name}] not found.")
        data = values[name].encode() if isinstance(values[name], str) else values[name]
        payload = {"data": base64.b64encode(data).decode(), "dataCrc32c": str(google_crc32c.value(data))}
        return {"name": name, "payload": payload}


def _by_number(name):
    return name.replace(f"projects/{PROJECT}/", f"projects/{PROJECT_NUMBER}/")
