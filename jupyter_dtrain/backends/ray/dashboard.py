"""Calls a Ray dashboard's REST API.

Ray's own client takes seconds to import, sets no timeout, and lets RAY_ADDRESS override the address given.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, urljoin, urlsplit

import requests

from ...errors import DTrainError
from ...storage.hosts import is_loopback
from ...wording import last_line

Job = dict[str, Any]  # a job in the format of Ray's Jobs API

_TIMEOUTS = (10, 120)  # connect and read timeouts, in seconds
_MOST_REDIRECTS = 3
_OLDEST = (2, 49)  # the oldest Ray with py_executable and label selectors


class DashboardError(DTrainError):
    """Raised when a request fails. Lines after the first are advice. `status` is 0 if nothing answered."""

    def __init__(self, message: str, status: int = 0, *, permanent: bool = False) -> None:
        super().__init__(message)
        self.status, self.permanent = status, permanent  # permanent: asking again would not help


@dataclass(frozen=True)
class Advice:
    """Holds the advice that error messages give, in terms of a backend's own flags."""

    token: str = "Give the cluster's token with --token, --token-file or RAY_AUTH_TOKEN."
    ca: str = "Give the certificate of its authority with --ca FILE."
    address: str = "Check --address. It is the dashboard's, usually on port 8265, with any path prefix."


class Dashboard:
    def __init__(
        self,
        url: str,
        headers: Callable[[], Mapping[str, str]] = dict,
        verify: str | bool = True,
        advice: Advice | None = None,
        cert: tuple[str, str] | None = None,
    ) -> None:
        """`headers` is called before each request. `verify` is a CA file, or whether to check at all."""
        self.url = url.rstrip("/")
        self._headers, self._verify, self._advice = headers, verify, advice or Advice()
        self._session = requests.Session()
        self._session.cert = cert  # the client's certificate and key
        self._session.trust_env = not is_loopback(url)  # a proxy can't reach this machine's loopback
        self._session.auth = lambda request: request  # or a ~/.netrc would replace the token
        if not verify:
            warnings.filterwarnings("ignore", "Unverified HTTPS request")

    def version(self) -> str:
        """Returns Ray's version. Raises unless the dashboard is ready and accepts the token."""
        return str(self._json("GET", "/api/version", "ray_version"))

    def supported_version(self) -> str:
        """Returns Ray's version. Raises if Ray is so old that it would accept a job and never run it."""
        version = self.version()
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST:
            raise DashboardError(
                f"The cluster at {self.url} has Ray {version}, which is too old.\n"
                f"Upgrade it, or its image, to Ray {_OLDEST[0]}.{_OLDEST[1]} or later.",
                permanent=True,
            )
        return version

    def nodes(self) -> list[dict[str, Any]]:
        """Returns the nodes that are alive."""
        found = self._json("GET", "/api/v0/nodes", "data", params={"limit": 10_000})["result"]["result"]
        return [node for node in found if node["state"] == "ALIVE"]

    # Jobs

    def submit(self, job: Job) -> None:
        self._json("POST", "/api/jobs/", "submission_id", json=job)

    def jobs(self) -> list[Job]:
        return list(self._json("GET", "/api/jobs/"))

    def job(self, name: str) -> Job | None:
        response = self._request("GET", _job_path(name), missing=True)
        return None if response.status_code == 404 else dict(self._parse(response))

    def job_log(self, name: str) -> str:
        return str(self._json("GET", f"{_job_path(name)}/logs", "logs"))

    def stop(self, name: str) -> None:
        self._request("POST", f"{_job_path(name)}/stop", missing=True)

    def delete(self, name: str) -> None:
        self._request("DELETE", _job_path(name), missing=True)

    def link(self, name: str) -> str:
        return f"{self.url}/#/jobs/{quote(name, safe='')}"

    # Packages, which the cluster's GCS holds

    def upload(self, package: str, content: bytes) -> None:
        self._request("PUT", f"/api/packages/gcs/{package}", data=content)

    def expire(self, package: str) -> None:
        """Asks about the package, which makes Ray drop it in ten minutes unless a job uses it."""
        self._request("GET", f"/api/packages/gcs/{package}", missing=True)

    # Files in a node's log folder

    def files(self, node: str, pattern: str) -> list[str]:
        found = self._json("GET", "/api/v0/logs", "data", params={"node_id": node, "glob": pattern})
        return [name for names in found["result"].values() for name in names]

    def read(self, node: str, name: str) -> Iterator[bytes]:
        params = {"node_id": node, "filename": name, "lines": -1, "timeout": 3600}
        with self._request("GET", "/api/v0/logs/file", params=params, stream=True) as response:
            try:
                yield from response.iter_content(1 << 20)
            except requests.RequestException as error:
                raise self._unreachable(error) from None

    def _json(self, method: str, path: str, key: str = "", **details: Any) -> Any:
        return self._parse(self._request(method, path, **details), key)

    def _parse(self, response: requests.Response, key: str = "") -> Any:
        try:
            return response.json()[key] if key else response.json()
        except (ValueError, LookupError, TypeError):
            raise self._not_ray(response) from None

    def _request(self, method: str, path: str, *, missing: bool = False, **details: Any) -> requests.Response:
        """Sends a request, and raises if it fails. With `missing`, Ray's own 404 is returned instead."""
        url = self.url + path
        for _ in range(_MOST_REDIRECTS):
            response = self._send(method, url, details)
            if not response.is_redirect:
                break
            url = urljoin(url, response.headers["Location"])
            if not url.startswith(f"{self.url}/api/"):
                place = urlsplit(url)
                raise DashboardError(
                    f"{self.url} redirects to {place.scheme}://{place.hostname}{place.path}, which may be a "
                    f"login page. Nothing was sent there.\n{self._advice.token} {self._advice.address}",
                    response.status_code,
                    permanent=True,
                )
        if response.status_code == 200 and "html" not in response.headers.get("Content-Type", ""):
            return response
        if response.status_code == 404 and missing and "does not exist" in response.text:
            return response
        raise self._explain(response)

    def _send(self, method: str, url: str, details: Mapping[str, Any]) -> requests.Response:
        settings: dict[str, Any] = {"verify": self._verify, "timeout": _TIMEOUTS, "allow_redirects": False}
        headers = self._headers()
        try:
            return self._session.request(method, url, headers=headers, **settings, **details)
        except (requests.exceptions.InvalidHeader, UnicodeError):  # their messages would show the token
            message = f"The token has characters that no token has.\n{self._advice.token}"
            raise DashboardError(message, permanent=True) from None
        except OSError as error:
            raise self._unreachable(error) from None

    def _unreachable(self, error: OSError) -> DashboardError:
        if untrusted := re.search(r"certificate verify failed: (.*?)\.? \(_ssl", str(error)):
            message = f"The certificate of {self.url} is not trusted: {untrusted[1]}.\n{self._advice.ca}"
            return DashboardError(message, permanent=True)
        if not isinstance(error, requests.RequestException) or "X509" in str(error):
            message = f"{self._verify} holds no certificate that can be read.\n{self._advice.ca}"
            return DashboardError(message, permanent=True)
        known = re.search(r"\[Errno -?\d+\] ([\w ]+)|\[SSL: (\w+)\]|(timed out)", str(error))
        why = next(filter(None, known.groups())).lower() if known else "the connection broke"
        return DashboardError(f"{self.url} can't be reached: {why}.\n{self._advice.address}")

    def _explain(self, response: requests.Response) -> DashboardError:
        status = response.status_code
        if status in (401, 403):
            has_token = any("authorization" in name.lower() for name in response.request.headers)
            what = "refused the token, which is wrong or has expired" if has_token else "needs a token"
            message = f"{self.url} {what} (HTTP {status}).\n{self._advice.token}"
        elif status == 413:
            message = f"{self.url} takes no request this large (HTTP 413).\nRaise its proxy's limit to 1 MiB."
        elif status in (502, 503, 504):
            message = f"The proxy at {self.url} gets no answer from Ray's dashboard (HTTP {status})."
        elif status < 400 or status in (404, 405):
            return self._not_ray(response)
        else:
            message = f"{self.url} answered HTTP {status}: {last_line(response.text)[:300]}"
        return DashboardError(message, status, permanent=status < 500 and status not in (408, 429))

    def _not_ray(self, response: requests.Response) -> DashboardError:
        status = response.status_code
        if status == 200 and "html" in response.headers.get("Content-Type", ""):
            what, advice = "a web page, such as a login page", f"{self._advice.token} {self._advice.address}"
        else:
            what, advice = f"HTTP {status}", self._advice.address
        message = f"{self.url} is not Ray's Jobs API: it answered with {what}.\n{advice}"
        return DashboardError(message, status, permanent=True)


def _job_path(name: str) -> str:
    return f"/api/jobs/{quote(name, safe='')}"
