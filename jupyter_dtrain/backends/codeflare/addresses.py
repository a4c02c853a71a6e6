"""Finds the HTTPRoutes, Routes and Ingresses that publish a cluster's dashboard.

An address counts only if it leads to that cluster's head, since code and tokens are sent to it.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Hashable, Iterator

from .api import Api, Denied, Object, condition, dig
from .manifests import groups_of

ServicePorts = set[tuple[str, str]]  # pairs of a service and a port's name or number
Routes = list[tuple[Hashable, str]]  # the host and path of each route that does not lead to the dashboard

_PLATFORM_NAMESPACES = ("redhat-ods-applications", "opendatahub")  # where OpenShift AI keeps HTTPRoutes
_DASHBOARD_PORT_NAMES = re.compile("dashboard|proxy|https")  # a login proxy may front the dashboard


def head_service(cluster: Object) -> tuple[str, str]:
    """Returns the name of the head's service, and the dashboard's port."""
    head = groups_of(cluster)[0]
    name = dig(head, "headService.metadata.name") or f"{dig(cluster, 'metadata.name')}-head-svc"
    return name, str(dig(head, "rayStartParams.dashboard-port") or 8265)


def published(api: Api, cluster: Object) -> list[str]:
    """Returns the dashboard's published URLs."""
    ports = _dashboard_ports(api, cluster)
    return [*_http_routes(api, ports), *_routes(api, ports), *_ingresses(api, ports)]


def _dashboard_ports(api: Api, cluster: Object) -> ServicePorts:
    name, number = head_service(cluster)
    ports = {(name, number), (name, "dashboard")}
    head = {"ray.io/cluster": dig(cluster, "metadata.name"), "ray.io/node-type": "head"}
    for service in api.visible("services"):
        if head.items() <= (dig(service, "spec.selector") or {}).items():
            ports |= {
                (service["metadata"]["name"], str(port.get(key)))
                for port in dig(service, "spec.ports") or ()
                if _DASHBOARD_PORT_NAMES.search(port.get("name", ""))
                for key in ("name", "port", "targetPort")
            }
    return ports


def _is_shadowed(host: Hashable, prefix: str, others: Routes) -> bool:
    """Tells whether another route on the same host would take our requests. The longest path wins."""
    ours = f"{prefix}/api"
    return any(
        at == host and len(other) >= len(prefix) and (ours.startswith(other) or other.startswith(ours))
        for at, other in others
    )


def _http_routes(api: Api, ports: ServicePorts) -> Iterator[str]:
    ours, others = list[tuple[Object, tuple[str, str], Hashable, str]](), Routes()
    for namespace in (api.namespace, *_PLATFORM_NAMESPACES):
        for route in api.visible("httproutes", namespace=namespace):
            gateways = [
                (parent["parentRef"].get("namespace", namespace), parent["parentRef"]["name"])
                for parent in dig(route, "status.parents") or ()
                if condition(parent, "Accepted").get("status") == "True"
            ]
            for rule in dig(route, "spec.rules") or () if gateways else ():
                host = (gateways[0], *(dig(route, "spec.hostnames") or ())[:1])
                paths = [(dig(each, "path.value") or "").rstrip("/") for each in rule.get("matches") or [{}]]
                targets = {
                    (each.get("namespace", namespace), each.get("name"), str(each.get("port")))
                    for each in rule.get("backendRefs", ())
                }
                if targets - {(api.namespace, *target) for target in ports}:
                    others += [(host, path) for path in paths]
                elif targets:
                    ours.append((route, gateways[0], host, paths[0]))
    for route, gateway, at, prefix in ours:
        if not _is_shadowed(at, prefix, others):
            yield from (origin + prefix for origin in _origins(api, route, *gateway))


def _origins(api: Api, route: Object, namespace: str, gateway_name: str) -> list[str]:
    """Returns the scheme, host and port of an HTTPRoute's gateway, in a list that is empty if unknown."""
    gateway = exposure = None
    with contextlib.suppress(Denied):
        gateway = api.get("gateways", gateway_name, namespace)
        exposure = api.get("routes", gateway_name, namespace)
    listeners = dig(gateway, "spec.listeners") or [{}]
    listener = max(listeners, key=lambda each: each.get("protocol") == "HTTPS")
    hosts = [
        *(dig(route, "spec.hostnames") or ()),
        listener.get("hostname"),
        dig(exposure, "spec.host"),
        *(each.get("value") for each in dig(gateway, "status.addresses") or ()),
    ]
    scheme = "http" if listener.get("protocol") == "HTTP" else "https"
    port = f":{listener['port']}" if listener.get("port") not in (None, 80, 443) else ""
    return [f"{scheme}://{host}{port}" for host in hosts if host and "*" not in host][:1]


def _routes(api: Api, ports: ServicePorts) -> list[str]:
    ours, others = list[tuple[str, str, str]](), Routes()
    for route in api.visible("routes"):
        spec = route.get("spec") or {}
        target = dig(spec, "to.name"), str(dig(spec, "port.targetPort"))
        prefix = spec.get("path", "").rstrip("/")
        for router in dig(route, "status.ingress") or ():
            if condition(router, "Admitted").get("status") != "True":  # another Route may own its host
                continue
            if target in ports and not spec.get("alternateBackends"):
                ours.append(("https" if spec.get("tls") else "http", router["host"], prefix))
            else:
                others.append((router["host"], prefix))
    return _urls_of(ours, others)


def _ingresses(api: Api, ports: ServicePorts) -> list[str]:
    ours, others = list[tuple[str, str, str]](), Routes()
    for ingress in api.visible("ingresses"):
        secured = {host for each in dig(ingress, "spec.tls") or () for host in each.get("hosts", ())}
        balancer: Object = next(iter(dig(ingress, "status.loadBalancer.ingress") or ()), {})
        for rule in dig(ingress, "spec.rules") or ():
            host = rule.get("host") or balancer.get("hostname") or balancer.get("ip") or ""
            for path in dig(rule, "http.paths") or () if host and "*" not in host else ():
                service = dig(path, "backend.service") or {}
                target = (service.get("name"), str(dig(service, "port.name") or dig(service, "port.number")))
                prefix = path.get("path", "").partition("(")[0].rstrip("/")  # KubeRay's is /NAME/(.*)
                if target in ports:
                    ours.append(("https" if host in secured else "http", host, prefix))
                else:
                    others.append((host, prefix))
    return _urls_of(ours, others)


def _urls_of(ours: list[tuple[str, str, str]], others: Routes) -> list[str]:
    return [
        f"{scheme}://{host}{prefix}"
        for scheme, host, prefix in ours
        if not _is_shadowed(host, prefix, others)
    ]
