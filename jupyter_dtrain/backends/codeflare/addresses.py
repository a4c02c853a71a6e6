"""Where a cluster's dashboard is published. An address counts only if it leads to that cluster's head."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Hashable, Iterator

from .api import Api, Denied, Object, condition, dig
from .manifests import groups_of

Doors = set[tuple[str, str]]  # services and their ports, by name and by number
Claims = list[tuple[Hashable, str]]  # hosts, and the paths on them that lead elsewhere

_PLATFORM_NAMESPACES = ("redhat-ods-applications", "opendatahub")  # where OpenShift AI keeps HTTPRoutes
_DASHBOARD_PORT_NAMES = re.compile("dashboard|proxy|https")  # a login proxy may stand before it


def head_service(cluster: Object) -> tuple[str, str]:
    """Its name, and the dashboard's port."""
    head = groups_of(cluster)[0]
    name = dig(head, "headService.metadata.name") or f"{dig(cluster, 'metadata.name')}-head-svc"
    return name, str(dig(head, "rayStartParams.dashboard-port") or 8265)


def published(api: Api, cluster: Object) -> list[str]:
    doors = _doors(api, cluster)
    return [*_http_routes(api, doors), *_routes(api, doors), *_ingresses(api, doors)]


def _doors(api: Api, cluster: Object) -> Doors:
    name, number = head_service(cluster)
    doors = {(name, number), (name, "dashboard")}
    head = {"ray.io/cluster": dig(cluster, "metadata.name"), "ray.io/node-type": "head"}
    for service in api.visible("services"):
        if head.items() <= (dig(service, "spec.selector") or {}).items():
            doors |= {
                (service["metadata"]["name"], str(port.get(key)))
                for port in dig(service, "spec.ports") or ()
                if _DASHBOARD_PORT_NAMES.search(port.get("name", ""))
                for key in ("name", "port", "targetPort")
            }
    return doors


def _is_caught(host: Hashable, prefix: str, others: Claims) -> bool:
    """Hosts are shared, and the longest path wins. So another's may catch what is meant for ours."""
    ours = f"{prefix}/api"
    return any(
        at == host and len(rival) >= len(prefix) and (ours.startswith(rival) or rival.startswith(ours))
        for at, rival in others
    )


def _http_routes(api: Api, doors: Doors) -> Iterator[str]:
    ours, others = list[tuple[Object, tuple[str, str], Hashable, str]](), Claims()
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
                if targets - {(api.namespace, *door) for door in doors}:
                    others += [(host, path) for path in paths]
                elif targets:
                    ours.append((route, gateways[0], host, paths[0]))
    for route, gateway, at, prefix in ours:
        if not _is_caught(at, prefix, others):
            yield from (origin + prefix for origin in _origins(api, route, *gateway))


def _origins(api: Api, route: Object, namespace: str, gateway_name: str) -> list[str]:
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


def _routes(api: Api, doors: Doors) -> list[str]:
    ours, others = list[tuple[str, str, str]](), Claims()
    for route in api.visible("routes"):
        spec = route.get("spec") or {}
        door, prefix = (
            (dig(spec, "to.name"), str(dig(spec, "port.targetPort"))),
            spec.get("path", "").rstrip("/"),
        )
        for router in dig(route, "status.ingress") or ():
            if condition(router, "Admitted").get("status") != "True":  # so its host is another's
                continue
            if door in doors and not spec.get("alternateBackends"):
                ours.append(("https" if spec.get("tls") else "http", router["host"], prefix))
            else:
                others.append((router["host"], prefix))
    return _urls_of(ours, others)


def _ingresses(api: Api, doors: Doors) -> list[str]:
    ours, others = list[tuple[str, str, str]](), Claims()
    for ingress in api.visible("ingresses"):
        secured = {host for each in dig(ingress, "spec.tls") or () for host in each.get("hosts", ())}
        balancer: Object = next(iter(dig(ingress, "status.loadBalancer.ingress") or ()), {})
        for rule in dig(ingress, "spec.rules") or ():
            host = rule.get("host") or balancer.get("hostname") or balancer.get("ip") or ""
            for path in dig(rule, "http.paths") or () if host and "*" not in host else ():
                service = dig(path, "backend.service") or {}
                door = (service.get("name"), str(dig(service, "port.name") or dig(service, "port.number")))
                prefix = path.get("path", "").partition("(")[0].rstrip("/")  # KubeRay's is /NAME/(.*)
                if door in doors:
                    ours.append(("https" if host in secured else "http", host, prefix))
                else:
                    others.append((host, prefix))
    return _urls_of(ours, others)


def _urls_of(ours: list[tuple[str, str, str]], others: Claims) -> list[str]:
    return [
        f"{scheme}://{host}{prefix}" for scheme, host, prefix in ours if not _is_caught(host, prefix, others)
    ]
