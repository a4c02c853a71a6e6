"""Finds a working way to a cluster's dashboard, with no more credentials than it asks for."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from ...errors import Refused
from ..ray.dashboard import Advice, Dashboard, DashboardError
from . import addresses
from .api import Api, Object, dig
from .options import CodeFlareOptions, is_private

_ADVICE = Advice(
    token="Log in again, and check that you may use this cluster.",
    address="Check the network, or name another address with --dashboard.",
)
_ASKS_FOR_LOGIN = (200, 302, 303, 307, 401, 403)  # an error with 200 is a login page


class OutOfReach(Refused):
    def __init__(self, message: str, permanent: bool = True) -> None:
        super().__init__(message)
        self.permanent = permanent


class NoAddress(OutOfReach):
    pass


class _ThroughApi(Dashboard):
    """By the API server's proxy for the head's service, which needs nothing to be published."""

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


def reach(api: Api, options: CodeFlareOptions, cluster: Object) -> Dashboard:
    name, failures = cluster["metadata"]["name"], list[DashboardError]()
    for ways in _ways(api, options, cluster):
        for dashboard in ways:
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
        raise OutOfReach(message, all(each.permanent for each in failures))
    service, port = addresses.head_service(cluster)
    raise NoAddress(
        f"No Route, HTTPRoute or Ingress leads to the dashboard of {name}, and services/proxy is forbidden."
        f"\nAsk for either. Or run `kubectl -n {api.namespace} port-forward service/{service} {port}`, "
        f"and give --cluster {name} --dashboard http://localhost:{port}."
    )


def named_address(options: CodeFlareOptions, cluster: Object) -> str | None:
    return options.dashboard if options.cluster in (None, cluster["metadata"]["name"]) else None


def _ways(api: Api, options: CodeFlareOptions, cluster: Object) -> Iterator[list[Dashboard]]:
    """For each address, first without the user's login, and then with it where that is safe."""
    ray_headers = _ray_headers(api, cluster)
    is_ticket = dig(cluster, "spec.authOptions.enableK8sTokenAuth")  # Ray itself checks the user's login

    def with_login() -> dict[str, str]:
        login = api.login.headers()
        return ray_headers | login | {f"X-Ray-{key}": value for key, value in login.items() if is_ticket}

    def at(url: str) -> list[Dashboard]:
        logins = [ray_headers.copy, with_login] if is_private(url) else [ray_headers.copy]
        return [Dashboard(url, headers, api.login.ca or True, _ADVICE) for headers in logins]

    if named := named_address(options, cluster):
        yield at(named)
        return
    published = addresses.published(api, cluster)
    yield from map(at, filter(is_private, published))
    service, port = addresses.head_service(cluster)
    if api.login.is_from_inside:  # else that name is another Kubernetes cluster's
        yield at(f"http://{service}.{api.namespace}.svc:{port}")
    if api.may("create", "services/proxy"):
        yield [_ThroughApi(api, f"{service}:{port}", with_login)]
    yield from (at(url) for url in published if not is_private(url))  # others could read what is sent


def _ray_headers(api: Api, cluster: Object) -> dict[str, str]:
    """For KubeRay's token mode. Under Ray's own header, since a proxy in between consumes the usual one."""
    auth = dig(cluster, "spec.authOptions") or {}
    if auth.get("mode") != "token" or auth.get("enableK8sTokenAuth"):
        return {}
    name = cluster["metadata"]["name"][-50:]  # as KubeRay shortens it
    secret = auth.get("secretName") or (name if name[0].isalpha() else f"r{name[1:]}")
    return {"X-Ray-Authorization": f"Bearer {api.secret(secret, 'auth_token').strip()}"}
