"""Creates, lists and removes long-lived clusters, on the backends that have them."""

from __future__ import annotations

from .. import backends
from ..backends import Cluster
from ..backends.base import ProgressFn, Request, SupportsClusters
from ..client import backend_calls
from ..client.backend_config import BackendConfig
from ..errors import Refused
from ..store.known_clusters import KnownEndpoint
from ..store.store import JobStore
from .config import JobConfig


def require_clusters(config: BackendConfig) -> SupportsClusters:
    """Returns the chosen backend. Raises `Refused` if it has no clusters."""
    if isinstance(config.backend, SupportsClusters):
        return config.backend
    others = [name for name, backend in backends.loadable().items() if issubclass(backend, SupportsClusters)]
    raise Refused(
        f"The {config.spec.backend} backend keeps no clusters. Add --backend {' or '.join(others)}."
    )


def endpoint_of(config: BackendConfig) -> KnownEndpoint:
    options = require_clusters(config).cluster_options(config.options)
    return KnownEndpoint(config.spec.backend, config.backend_class, options)


def plan(config: JobConfig, name: str) -> Request:
    return require_clusters(config).plan_cluster(name, config.spec, config.pools)


def bring_up(store: JobStore, config: JobConfig, name: str, *, wait: bool, progress: ProgressFn) -> Cluster:
    def report(text: str) -> None:
        endpoint_of(config).remember(store)  # at once, since an interrupt leaves the cluster coming up
        progress(text)

    arguments = (plan(config, name), config.variables.secrets, wait)
    cluster: Cluster = backend_calls.call(
        config.backend_class, config.options, "cluster_up", *arguments, progress=report
    )
    endpoint_of(config).remember(store)
    return cluster


def find(store: JobStore, endpoint: KnownEndpoint, name: str | None = None) -> list[Cluster]:
    """Lists the clusters, and remembers the endpoint for the sidebar only if it has some."""
    found = ask(endpoint, name)
    (endpoint.remember if found else endpoint.forget)(store)
    return found


def ask(endpoint: KnownEndpoint, name: str | None = None) -> list[Cluster]:
    where = (endpoint.backend_class, endpoint.options)
    return list(backend_calls.call(*where, "clusters", name, python=endpoint.python))


def bring_down(endpoint: KnownEndpoint, name: str, progress: ProgressFn) -> None:
    where = (endpoint.backend_class, endpoint.options)
    backend_calls.call(*where, "cluster_down", name, progress=progress, python=endpoint.python)
