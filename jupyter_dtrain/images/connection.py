"""Sends HTTP requests to a registry's repository, and handles its logins, tokens, redirects and errors."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Collection, Mapping
from http import HTTPStatus
from typing import Any
from urllib.parse import urljoin, urlsplit

import requests

from ..storage.hosts import is_loopback
from .errors import ImageError
from .logins import Credentials, RegistryLogin, find_login
from .reference import DOCKER_HUB, Reference

Body = Callable[[], Any]  # called for each attempt, since a stream can be sent only once

_TIMEOUT = (15, 300)  # to connect, and to read: a registry may take minutes to commit a large layer
_MOST_REDIRECTS = 8
_PARAMETER = re.compile(r'(\w+)=(?:"([^"]*)"|([^\s,]*))')


class RegistryConnection:
    def __init__(self, image: Reference, credentials: Credentials | None, *, push: bool) -> None:
        self._image, self._credentials, self._push = image, credentials, push
        self._scopes = [f"repository:{image.path}:{'pull,push' if push else 'pull'}"]
        self._login: RegistryLogin | None = None
        self._authorization = ""
        self._renewing = threading.Lock()
        self._session = requests.Session()
        self._session.auth = lambda request: request  # or ~/.netrc would replace our header
        host = "registry-1.docker.io" if image.host == DOCKER_HUB else image.host
        self._root = f"{'http' if is_loopback(host) else 'https'}://{host}/v2/{image.path}/"

    def close(self) -> None:
        self._session.close()

    def also_pull(self, path: str) -> None:
        """Adds read access to another repository to the token's scope, which mounting a layer needs."""
        if path != self._image.path and (scope := f"repository:{path}:pull") not in self._scopes:
            self._scopes.append(scope)
            self._authorization = ""

    def request(
        self,
        method: str,
        target: str,
        *,
        headers: Mapping[str, str] | None = None,
        body: Body | None = None,
        tolerate: Collection[int] = (),
        stream: bool = False,
    ) -> requests.Response:
        """Requests a URL, or a path in the repository. Raises for an error status not in `tolerate`."""

        def attempt() -> requests.Response:
            return self._follow(method, urljoin(self._root, target), headers or {}, body, stream)

        offered = self._authorization
        response = attempt()
        if self._wants_tls(response):
            self._root = self._root.replace("http:", "https:", 1)
            response = attempt()
        if response.status_code == HTTPStatus.UNAUTHORIZED and self._is_registry(response.url):
            with self._renewing:
                if self._authorization == offered:  # otherwise another thread has just renewed the token
                    self._authenticate(response.headers.get("WWW-Authenticate", ""))
            response = attempt()
        if not response.ok and response.status_code not in tolerate:
            raise self._error_for(response)
        return response

    def _follow(
        self, method: str, url: str, headers: Mapping[str, str], body: Body | None, stream: bool
    ) -> requests.Response:
        for _ in range(_MOST_REDIRECTS):
            # Layers are often kept with a storage service, which must not see the login.
            authorization = {"Authorization": self._authorization} if self._is_registry(url) else {}
            sent = {name: value for name, value in {**headers, **authorization}.items() if value}
            response = self._send(method, url, headers=sent, data=body and body(), stream=stream)
            if not response.is_redirect:
                return response
            response.close()
            url = urljoin(url, response.headers["Location"])
        raise ImageError(f"{self._image.host} redirects in a circle. Check the registry's address.")

    def _send(self, method: str, url: str, **options: Any) -> requests.Response:
        address = urlsplit(url)
        local = is_loopback(address.netloc)
        if address.scheme != "https" and not (local and is_loopback(self._image.host)):
            raise ImageError(
                f"{self._image.host} points to {address.scheme}://{address.netloc}, which is not encrypted. "
                "Have the registry give HTTPS addresses."
            )
        direct = {"no_proxy": address.hostname or "", "http": "", "https": "", "all": ""} if local else None
        try:
            return self._session.request(
                method, url, allow_redirects=False, timeout=_TIMEOUT, proxies=direct, **options
            )
        except OSError as error:
            raise unreachable(address.netloc, error) from None

    def _is_registry(self, url: str) -> bool:
        return _origin(url) == _origin(self._root)

    def _wants_tls(self, response: requests.Response) -> bool:
        """Returns whether a loopback registry has rejected plain HTTP."""
        refused = response.status_code == HTTPStatus.BAD_REQUEST and self._root.startswith("http:")
        return refused and "HTTPS" in response.text

    def _authenticate(self, challenge: str) -> None:
        self._login = find_login(self._image, self._credentials)  # not cached, since cloud tokens expire
        given = {name.lower(): quoted or bare for name, quoted, bare in _PARAMETER.findall(challenge)}
        if challenge.lower().startswith("bearer") and "realm" in given:
            self._authorization = f"Bearer {self._token(given['realm'], given.get('service'))}"
        elif self._login:
            self._authorization = f"Basic {self._login.encoded()}"

    def _token(self, realm: str, service: str | None) -> str:
        login = self._login
        if login and login.is_refresh_token:
            form = {"grant_type": "refresh_token", "refresh_token": login.secret, "service": service}
            form |= {"client_id": "jupyter-dtrain", "scope": " ".join(self._scopes)}
            response = self._send("POST", realm, data=form)
        else:
            headers = {"Authorization": f"Basic {login.encoded()}"} if login else {}
            query = {"service": service, "scope": self._scopes}
            response = self._send("GET", realm, params=query, headers=headers)
        if not response.ok:
            raise self._error_for(response)
        try:
            answer = response.json()
            return str(answer.get("token") or answer["access_token"])
        except (ValueError, KeyError, AttributeError):
            raise ImageError(f"{realm} gave no token. Try again later.", permanent=False) from None

    def _error_for(self, response: requests.Response) -> ImageError:
        status, host, repository = response.status_code, self._image.host, self._image.repository
        reason = _reason(response)
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            who = f"the login from {self._login.origin}" if self._login else "anyone without a login"
            return ImageError(
                f"{host} does not let {who} {'push to' if self._push else 'pull'} {repository} ({reason}). "
                f"Check the name, and log in with an account that may: docker login {host}"
            )
        if status >= 500 or status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS):
            return ImageError(
                f"{host} can't serve {repository} now ({reason}). Try again later.", permanent=False
            )
        return ImageError(
            f"{host} refused a request for {repository} ({reason}). "
            "Check that the repository exists, and that it takes container images."
        )


def unreachable(host: str, error: BaseException) -> ImageError:
    cause = error
    while deeper := cause.__cause__ or cause.__context__:  # outer errors quote URLs, which may be signed
        cause = deeper
    if "CERTIFICATE_VERIFY_FAILED" in str(cause):
        return ImageError(
            f"The certificate of {host} is not trusted: {cause}. "
            "Set REQUESTS_CA_BUNDLE to a file with that of its authority."
        )
    return ImageError(
        f"{host} can't be reached: {cause}. Check the name, the network and HTTPS_PROXY.", permanent=False
    )


def _origin(url: str) -> tuple[str, str]:
    address = urlsplit(url)
    return address.scheme, address.netloc.lower().removesuffix(":443")


def _reason(response: requests.Response) -> str:
    try:
        return f"{response.status_code}: {response.json()['errors'][0]['message']}"[:300]
    except (OSError, ValueError, LookupError, TypeError):
        return f"{response.status_code} {response.reason}"
