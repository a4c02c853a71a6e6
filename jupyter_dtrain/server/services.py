"""Holds the services that the routes share, and the threads in which their blocking calls run."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor

from ..store.store import JobStore
from .clusters import ClusterService
from .curves import CurveCache
from .job_index import JobIndex
from .jobs import JobService
from .sweeps import SweepService


class Services:
    def __init__(self, store: JobStore, root: str) -> None:
        index = JobIndex(store)
        self.jobs, self.sweeps = JobService(index, root), SweepService(store, index)
        self.curves, self.clusters = CurveCache(), ClusterService(store)
        self.store_threads = ThreadPoolExecutor(8, "dtrain-store")
        self.backend_threads = ThreadPoolExecutor(8, "dtrain-backends")  # these calls may take minutes
        # One thread, so that browser tabs share an answer, and a silent cluster can't block the other pools.
        self.cluster_thread = ThreadPoolExecutor(1, "dtrain-clusters")

    def of(self, kind: str) -> JobService | SweepService:
        return self.sweeps if kind == "sweeps" else self.jobs
