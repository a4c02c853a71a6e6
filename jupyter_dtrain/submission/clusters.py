"""Long-lived clusters, on the backends that keep them."""

from __future__ import annotations

from .. import backends
from ..backends import Cluster
from ..backends.base import ProgressFn, Request, SupportsClusters
from ..client import backend_calls
from ..errors import Refused
from ..store.known_clusters import KnownEndpoint
from ..store.store import JobStore
from .config import BackendConfig, JobConfig


def require_clusters(place: BackendConfig) -> SupportsClusters:
    """Returns the chosen backend. Raises `Refused` if it has no clusters."""
    if isinstance(place.backend, SupportsClusters):
        return place.backend
    others = [name for name, backend in backends.loadable().items() if issubclass(backend, SupportsClusters)]
    raise Refused(f"The {place.spec.backend} backend keeps no clusters. Add --backend {' or '.join(others)}.")


def known(place: BackendConfig) -> KnownEndpoint:
    options = require_clusters(place).cluster_options(place.options)
    return KnownEndpoint(place.spec.backend, place.backend_class, options)


def plan(order: JobConfig, name: str) -> Request:
    return require_clusters(order).plan_cluster(name, order.spec, order.pools)


def bring_up(store: JobStore, order: JobConfig, name: str, *, wait: bool, progress: ProgressFn) -> Cluster:
    def tell(news: str) -> None:
        known(order).remember(store)  # at once, since an interrupt leaves the cluster coming up
        progress(news)

    arguments = (plan(order, name), order.variables.secrets, wait)
    cluster: Cluster = backend_calls.call(
        order.backend_class, order.options, "cluster_up", *arguments, progress=tell
    )
    known(order).remember(store)
    return cluster


def find(store: JobStore, place: KnownEndpoint, name: str | None = None) -> list[Cluster]:
    found = ask(place, name)
    (place.remember if found else place.forget)(store)
    return found


def ask(place: KnownEndpoint, name: str | None = None) -> list[Cluster]:
    return list(backend_calls.call(place.backend_class, place.options, "clusters", name, python=place.python))


def bring_down(place: KnownEndpoint, name: str, progress: ProgressFn) -> None:
    backend_calls.call(
        place.backend_class, place.options, "cluster_down", name, progress=progress, python=place.python
    )
