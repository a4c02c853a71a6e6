"""What the routes share. All of it blocks, so they call it on these threads."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor

from ..store.store import JobStore
from .clusters import Clusters
from .curves import CurveCache
from .job_index import JobIndex
from .jobs import Jobs
from .sweeps import Sweeps


class Services:
    def __init__(self, store: JobStore, root: str) -> None:
        catalog = JobIndex(store)
        self.jobs, self.sweeps = Jobs(catalog, root), Sweeps(store, catalog)
        self.curves, self.clusters = CurveCache(), Clusters(store)
        self.for_the_disk = ThreadPoolExecutor(8, "dtrain-store")
        self.for_backends = ThreadPoolExecutor(8, "dtrain-backends")  # apart, since those may take minutes
        # One, so that pages share an answer, and a silent cluster can't hold every thread.
        self.for_asking_clusters = ThreadPoolExecutor(1, "dtrain-clusters")
