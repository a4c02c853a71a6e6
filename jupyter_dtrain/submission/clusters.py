"""Long-lived clusters, on the backends that keep them."""

from __future__ import annotations

from .. import backends
from ..backends import Cluster
from ..backends.base import Request, Say
from ..client import backend_calls
from ..errors import Refused
from ..store.known_clusters import KnownPlace
from ..store.store import Store
from .config import Order, Place


def require_keeper(place: Place) -> None:
    if not place.backend.keeps_clusters:
        keepers = [name for name, backend in backends.loadable().items() if backend.keeps_clusters]
        raise Refused(
            f"The {place.spec.backend} backend keeps no clusters. Add --backend {' or '.join(keepers)}."
        )


def known(place: Place) -> KnownPlace:
    options = place.backend.place_of_clusters(place.options)
    return KnownPlace(place.spec.backend, place.backend_class, options)


def plan(order: Order, name: str) -> Request:
    return order.backend.plan_cluster(name, order.spec, order.pools)


def bring_up(store: Store, order: Order, name: str, *, wait: bool, say: Say) -> Cluster:
    def tell(news: str) -> None:
        known(order).remember(store)  # at once, since an interrupt leaves the cluster coming up
        say(news)

    arguments = (plan(order, name), order.variables.secrets, wait)
    cluster: Cluster = backend_calls.call(
        order.backend_class, order.options, "cluster_up", *arguments, say=tell
    )
    known(order).remember(store)
    return cluster


def find(store: Store, place: KnownPlace, name: str | None = None) -> list[Cluster]:
    found = ask(place, name)
    (place.remember if found else place.forget)(store)
    return found


def ask(place: KnownPlace, name: str | None = None) -> list[Cluster]:
    return list(backend_calls.call(place.backend_class, place.options, "clusters", name, python=place.python))


def bring_down(place: KnownPlace, name: str, say: Say) -> None:
    backend_calls.call(place.backend_class, place.options, "cluster_down", name, say=say, python=place.python)
