"""Connects to a cluster's Ray dashboard, sending only the credentials that the dashboard asks for."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator

from ...errors import Refused
from ..base import ProgressFn
from ..ray.dashboard import Advice, Dashboard, DashboardError
from . import addresses
from .api import Api, Object, dig
from .options import CodeFlareOptions, is_private

_ADVICE = Advice(
    token="Log in again, and check that you may use this cluster.",
    address="Check the network, or name another address with --dashboard.",
)
_ASKS_FOR_LOGIN = (200, 302, 303, 307, 401, 403)  # an error with 200 is a login page
_DASHBOARD_SECONDS = 120  # a new route answers 503 for a while


class DashboardUnreachable(Refused):
    """Raised when the dashboard answers at none of its addresses."""

    def __init__(self, message: str, permanent: bool = True) -> None:
        super().__init__(message)
        self.permanent = permanent


class NoAddress(DashboardUnreachable):
    """Raised when the dashboard has no address that this machine could try."""


class _ThroughApi(Dashboard):
    """Reaches the dashboard through the API server's proxy, which needs no published address."""

    def __init__(self, api: Api, service: str, headers: Callable[[], dict[str, str]]) -> None:
        settings = api.login.configuration
        super().__init__(
            f"{api.login.server}/api/v1/namespaces/{api.namespace}/services/{service}/proxy",
            headers,
            settings.verify_ssl and (settings.ssl_ca_cert or True),
            _ADVICE,
            settings.cert_file and (settings.cert_file, settings.key_file),
        )

    def link(self, name: str) -> str:
        return ""  # a browser could not log in there


def find_dashboard(api: Api, options: CodeFlareOptions, cluster: Object) -> Dashboard:
    """Returns the dashboard at the first of its addresses that answers."""
    name, failures = cluster["metadata"]["name"], list[DashboardError]()
    for dashboards in _candidates(api, options, cluster):
        for dashboard in dashboards:
            try:
                dashboard.version()
                return dashboard
            except DashboardError as error:
                failure = error
                if error.status not in _ASKS_FOR_LOGIN:
                    break
        failures.append(failure)
    if failures:
        message = f"The dashboard of the cluster {name} does not answer. {failures[0]}"
        raise DashboardUnreachable(message, all(each.permanent for each in failures))
    service, port = addresses.head_service(cluster)
    raise NoAddress(
        f"No Route, HTTPRoute or Ingress leads to the dashboard of {name}, and services/proxy is forbidden."
        f"\nAsk for either. Or run `kubectl -n {api.namespace} port-forward service/{service} {port}`, "
        f"and give --cluster {name} --dashboard http://localhost:{port}."
    )


def await_dashboard(
    api: Api, options: CodeFlareOptions, cluster: Object, progress: ProgressFn, is_retry: bool = False
) -> Dashboard:
    """Waits until the dashboard answers. A retry waits longer, since the head's pod may have been lost."""
    seconds = options.start_timeout if is_retry else min(options.start_timeout, _DASHBOARD_SECONDS)
    limit = time.monotonic() + seconds
    while True:
        try:
            return find_dashboard(api, options, cluster)
        except DashboardUnreachable as error:
            if error.permanent or time.monotonic() > limit:
                raise
        progress("waiting for its dashboard")
        time.sleep(options.poll)


def named_address(options: CodeFlareOptions, cluster: Object) -> str | None:
    """Returns --dashboard, unless it is meant for another cluster."""
    return options.dashboard if options.cluster in (None, cluster["metadata"]["name"]) else None


def _candidates(api: Api, options: CodeFlareOptions, cluster: Object) -> Iterator[list[Dashboard]]:
    """Yields the clients to try for each address: without the user's login, then with it if that is safe."""
    ray_headers = _ray_headers(api, cluster)
    ray_checks_login = dig(cluster, "spec.authOptions.enableK8sTokenAuth")

    def with_login() -> dict[str, str]:
        login = api.login.headers()
        for_ray = {f"X-Ray-{key}": value for key, value in login.items() if ray_checks_login}
        return ray_headers | login | for_ray

    def at(url: str) -> list[Dashboard]:
        logins = [ray_headers.copy, with_login] if is_private(url) else [ray_headers.copy]
        return [Dashboard(url, headers, api.login.ca or True, _ADVICE) for headers in logins]

    if named := named_address(options, cluster):
        yield at(named)
        return
    published = addresses.published(api, cluster)
    yield from map(at, filter(is_private, published))
    service, port = addresses.head_service(cluster)
    if api.login.is_from_inside:  # from outside, this name would lead to another Kubernetes cluster
        yield at(f"http://{service}.{api.namespace}.svc:{port}")
    if api.may("create", "services/proxy"):
        yield [_ThroughApi(api, f"{service}:{port}", with_login)]
    yield from (at(url) for url in published if not is_private(url))  # others could read what is sent


def _ray_headers(api: Api, cluster: Object) -> dict[str, str]:
    """Returns the token of KubeRay's token mode in Ray's own header, since a proxy consumes the usual one."""
    auth = dig(cluster, "spec.authOptions") or {}
    if auth.get("mode") != "token" or auth.get("enableK8sTokenAuth"):
        return {}
    name = cluster["metadata"]["name"][-50:]  # as KubeRay shortens it
    secret = auth.get("secretName") or (name if name[0].isalpha() else f"r{name[1:]}")
    return {"X-Ray-Authorization": f"Bearer {api.secret(secret, 'auth_token').strip()}"}
