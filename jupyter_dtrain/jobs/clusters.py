"""Long-lived clusters, on the backends that keep them."""

from __future__ import annotations

from .. import backends
from ..backends import Cluster
from ..backends.base import Request, Say
from ..errors import Refused
from . import errands
from .order import Order, Place


def require_keeper(place: Place) -> None:
    if not place.backend.keeps_clusters:
        keepers = [name for name, backend in backends.loadable().items() if backend.keeps_clusters]
        raise Refused(
            f"The {place.spec.backend} backend keeps no clusters. Add --backend {' or '.join(keepers)}."
        )


def plan(order: Order, name: str) -> Request:
    return order.backend.plan_cluster(name, order.spec, order.pools)


def bring_up(order: Order, name: str, *, wait: bool, say: Say) -> Cluster:
    arguments = (plan(order, name), order.variables.secrets, wait)
    cluster: Cluster = errands.call(order.backend_class, order.options, "cluster_up", *arguments, say=say)
    return cluster


def find(place: Place, name: str | None = None) -> list[Cluster]:
    return list(errands.call(place.backend_class, place.options, "clusters", name))


def bring_down(place: Place, name: str, say: Say) -> None:
    errands.call(place.backend_class, place.options, "cluster_down", name, say=say)
