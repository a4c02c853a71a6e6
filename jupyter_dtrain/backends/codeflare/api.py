"""Calls the Kubernetes API with plain dictionaries, and explains its errors."""

from __future__ import annotations

import base64
import json
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, urlencode

import urllib3
from kubernetes.client.rest import RESTClientObject

from ...errors import DTrainError, Refused
from .login import Login, log_in
from .options import CodeFlareOptions

Object = dict[str, Any]

_TIMEOUT = urllib3.Timeout(connect=10, read=30)
_KUEUE = ("kueue.x-k8s.io/v1beta2", "kueue.x-k8s.io/v1beta1")
_VERSIONS = {
    **dict.fromkeys(("rayclusters", "rayjobs"), ("ray.io/v1",)),
    **dict.fromkeys(("localqueues", "workloads"), _KUEUE),
    **dict.fromkeys(("httproutes", "gateways"), ("gateway.networking.k8s.io/v1",)),
    "routes": ("route.openshift.io/v1",),
    "ingresses": ("networking.k8s.io/v1",),
}


class Unreachable(DTrainError):
    """Raised when no clear answer came, so a write may or may not have been made."""


class Denied(Refused):
    """Raised when Kubernetes refuses a call."""

    def __init__(self, message: str, code: int) -> None:
        super().__init__(message)
        self.code = code


def dig(found: Any, path: str) -> Any:
    """Returns the value at a dotted path, or None. Most of an object's status is absent at first."""
    for key in path.split("."):
        found = found.get(key) if isinstance(found, dict) else None
    return found


def condition(holder: Object | None, kind: str) -> Object:
    return next((each for each in dig(holder, "conditions") or () if each.get("type") == kind), {})


class Api:
    """Calls one Kubernetes server. Resources are named by their plurals, as in "rayclusters"."""

    def __init__(self, options: CodeFlareOptions, namespace: str | None = None) -> None:
        self._options = options
        self.login: Login = log_in(options)
        self.namespace = namespace or self.login.namespace
        self._pool = RESTClientObject(self.login.configuration).pool_manager

    def get(self, plural: str, name: str, namespace: str = "") -> Object | None:
        return self._find("GET", plural, f"/{quote(name, safe='')}", namespace)

    def all(self, plural: str, labels: str = "", namespace: str = "") -> list[Object] | None:
        """Lists the objects of a kind, or returns None if the server has no such kind."""
        found = self._find("GET", plural, f"?{urlencode({'labelSelector': labels})}", namespace)
        return None if found is None else found.get("items") or []

    def visible(self, plural: str, labels: str = "", namespace: str = "") -> list[Object]:
        """Lists the objects of a kind, or returns none if the user may not list them."""
        try:
            return self.all(plural, labels, namespace) or []
        except Denied as denied:
            if denied.code != 403:
                raise
            return []

    def create(self, plural: str, body: Object) -> Object:
        return self.call("POST", self._paths(plural)[0], body)

    def delete(self, plural: str, found: Object) -> None:
        """Deletes the object `found` and all that it owns, but never a later object of the same name."""
        body = {"preconditions": {"uid": dig(found, "metadata.uid")}, "propagationPolicy": "Background"}
        self._find("DELETE", plural, f"/{dig(found, 'metadata.name')}", body=body)

    def may(self, verb: str, resource: str) -> bool:
        """Tells whether the user has this permission in the namespace."""
        plural, _, part = resource.partition("/")
        group = _VERSIONS.get(plural, ("",))[0].partition("/")[0]
        asked = {"verb": verb, "group": group, "resource": plural, "subresource": part}
        review = {"spec": {"resourceAttributes": {**asked, "namespace": self.namespace}}}
        answer = self.call("POST", "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", review)
        return bool(dig(answer, "status.allowed"))

    def secret(self, name: str, key: str) -> str:
        """Returns the value of one key of a Secret."""
        if not (found := self.get("secrets", name)):
            raise Refused(
                f"There is no Secret {name} in the namespace {self.namespace}.\n"
                f"Make it: kubectl -n {self.namespace} create secret generic {name} --from-file={key}=FILE"
            )
        if key not in (data := found.get("data") or {}):
            raise Refused(f"The Secret {name} has no key {key}.\nIts keys are: {', '.join(data) or 'none'}.")
        try:
            return base64.b64decode(data[key]).decode()
        except ValueError:
            raise Refused(f"The key {key} of the Secret {name} is not text.\nStore it in base64.") from None

    def call(self, method: str, path: str, body: Object | None = None) -> Object:
        code, answer = self._exchange(method, path, body)
        if code == 401:  # the user may have logged in again meanwhile
            fresh = log_in(self._options)
            if fresh.server == self.login.server:
                self.login, self._pool = fresh, RESTClientObject(fresh.configuration).pool_manager
                code, answer = self._exchange(method, path, body)
        if 200 <= code < 300 and answer:
            return answer
        if code >= 500 or code == 429:
            raise Unreachable(f"{self.login.server} answered {code}: {answer.get('message', 'no reason')}")
        raise Denied(self._explain(code, answer), code)

    def _paths(self, plural: str, namespace: str = "") -> list[str]:
        roots = [f"/apis/{version}" for version in _VERSIONS.get(plural, ())] or ["/api/v1"]
        return [f"{root}/namespaces/{quote(namespace or self.namespace, safe='')}/{plural}" for root in roots]

    def _find(
        self, method: str, plural: str, rest: str, namespace: str = "", body: Object | None = None
    ) -> Object | None:
        for path in self._paths(plural, namespace):
            try:
                return self.call(method, path + rest, body)
            except Denied as denied:
                if denied.code != 404:
                    raise
        return None

    def _exchange(self, method: str, path: str, body: Object | None) -> tuple[int, Object]:
        headers = {"Content-Type": "application/json", "Accept": "application/json", **self.login.headers()}
        try:
            reply = self._pool.request(
                method,
                self.login.server + path,
                body=json.dumps(body) if body else None,
                headers=headers,
                timeout=_TIMEOUT,
                retries=False,
            )
        except urllib3.exceptions.HTTPError as error:
            raise Unreachable(self._explain_no_answer(error)) from None
        try:
            return reply.status, dict(json.loads(reply.data))
        except (ValueError, TypeError):
            return reply.status, {}

    def _explain_no_answer(self, error: Exception) -> str:
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            return (
                f"The certificate of the Kubernetes API at {self.login.server} is not trusted.\n"
                "Give --ca a file with the certificate that signed it."
            )
        return (
            f"The Kubernetes API at {self.login.server} can't be reached: {error.__cause__ or error}\n"
            "Check the address, and the network or VPN."
        )

    def _explain(self, code: int, answer: Mapping[str, Any]) -> str:
        message = answer.get("message")
        if code == 401:
            return (
                f"{self.login.server} did not accept {self.login.source}: it is wrong or has expired.\n"
                "Log in again, or give a new token."
            )
        if not message:
            return f"{self.login.server} does not answer as a Kubernetes API ({code}).\nCheck the address."
        if code == 403 and " cannot " in message:
            return (
                f"Kubernetes forbids it: {message}.\nCheck that the namespace {self.namespace} exists and is "
                "yours (--namespace). `dtrain doctor --backend codeflare` lists what you may not do."
            )
        return f"Kubernetes refused: {message}"
