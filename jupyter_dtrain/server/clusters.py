"""Lists the clusters at every known endpoint. Each query starts a backend's SDK, so answers are cached."""

from __future__ import annotations

import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ..backends import Cluster
from ..client import backend_calls
from ..client.lookup import NotFound
from ..errors import DTrainError
from ..store.known_clusters import KnownEndpoint, known_endpoints
from ..store.store import JobStore

_FRESH_SECONDS = 20


class ClusterService:
    def __init__(self, store: JobStore) -> None:
        self._store = store
        self._answers: dict[str, tuple[float, list[Cluster] | DTrainError]] = {}

    def describe(self) -> dict[str, Any]:
        endpoints = known_endpoints(self._store)
        with ThreadPoolExecutor(4) as pool:
            answers = list(pool.map(self._ask, endpoints))
        found: dict[object, dict[str, Any]] = {}
        problems = []
        for endpoint, answer in zip(endpoints, answers, strict=True):
            where = {"place": endpoint.key, "backend": endpoint.backend}
            if isinstance(answer, DTrainError):
                problems.append({**where, "message": str(answer)})
                continue
            for cluster in answer:
                # Two endpoints may reach one cluster. Merge equal clusters only if they have a link.
                identity = endpoint.backend, cluster, cluster.link or endpoint.key
                options = _differing_options(endpoint, endpoints)
                found.setdefault(identity, {**where, "where": options, **vars(cluster)})
        return {"clusters": list(found.values()), "problems": problems}

    def bring_down(self, key: str, name: str) -> None:
        endpoint = next((each for each in known_endpoints(self._store) if each.key == key), None)
        if not endpoint:
            raise NotFound(f"This server knows of no cluster {name} there.")
        try:
            backend_calls.for_endpoint(endpoint, "cluster_down", name, progress=lambda text: None)
        finally:
            self._answers = {}  # not cleared in place, or a request in flight would cache a stale answer

    def _ask(self, endpoint: KnownEndpoint) -> list[Cluster] | DTrainError:
        answers = self._answers
        kept = answers.get(endpoint.key)
        if kept and time.monotonic() - kept[0] < _FRESH_SECONDS:
            return kept[1]
        answer: list[Cluster] | DTrainError
        try:
            answer = backend_calls.for_endpoint(endpoint, "clusters", None)
        except DTrainError as error:
            answer = error
        answers[endpoint.key] = time.monotonic(), answer
        return answer


def _differing_options(endpoint: KnownEndpoint, endpoints: list[KnownEndpoint]) -> str:
    """Returns the options that differ from the backend's other endpoints, such as `namespace=team-a`."""
    others = [each.options for each in endpoints if each.backend == endpoint.backend]
    return " ".join(
        f"{name}={value}"
        for name, value in endpoint.options.items()
        if value and any(other.get(name) != value for other in others)
    )
