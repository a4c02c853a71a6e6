"""Runs a job on Ray under Kubernetes or OpenShift: on a running cluster, or on one of its own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ...errors import Refused
from ...runtime.protocol.launch import Source
from ...spec import JobSpec, Pool
from ..base import (
    AttemptPaths,
    Backend,
    Check,
    Cluster,
    NodeLayout,
    NodePython,
    PlanInput,
    PlanNotes,
    ProgressFn,
    Request,
    Status,
    SupportsClusters,
    SupportsDiscovery,
)
from ..ray.options import SECONDS_TO_SAVE
from ..ray.request import with_cores
from .options import CodeFlareOptions

if TYPE_CHECKING:
    from .api import Api
    from .clusters import Clusters
    from .service import Service


class CodeFlareBackend(Backend[CodeFlareOptions], SupportsClusters, SupportsDiscovery):
    """Imports are lazy, so that neither --help nor the kernel loads a client."""

    Options = CodeFlareOptions
    supported_flags = frozenset(
        {"machine", "accelerator", "cpus", "memory", "disk", "image", "secret reference", "staging"}
    )
    engine = "ray"
    audience = ("server",)
    stops_by_itself = True
    seconds_to_save = SECONDS_TO_SAVE

    def __init__(self, options: CodeFlareOptions) -> None:
        super().__init__(options)
        self._services: dict[str, Service] = {}

    @property
    def poll_seconds(self) -> float:  # type: ignore[override]
        return self.options.poll

    def fill_in(self, spec: JobSpec, pools: Sequence[Pool]) -> tuple[Pool, ...]:
        from . import cluster_config

        Refused.raise_for(cluster_config.problems_with_references(spec))
        return tuple(pools)

    def layout(self, pools: Sequence[Pool], framework: str) -> NodeLayout:
        return with_cores(super().layout(pools, framework), pools)

    def python(self, spec: JobSpec, pools: Sequence[Pool], framework: str) -> NodePython:
        from .cluster_config import DEFAULT_PYTHON

        is_known = not self.options.cluster and not all(pool.image for pool in pools)
        return NodePython(version=DEFAULT_PYTHON if is_known else None, keep=("ray",))

    def place_data(self, path: str, source: str, mount: bool) -> Source:
        from .. import cluster

        return cluster.place_data(super().place_data(path, source, mount))

    def plan(self, paths: AttemptPaths, plan_input: PlanInput) -> Request:
        from . import plans

        return plans.for_job(paths.id, plan_input, self.options)

    def plan_notes(self, plan_input: PlanInput) -> PlanNotes:
        from . import plans

        if not plan_input.dry_run:
            plans.require_sdk()
        return plans.plan_notes(plan_input, self.options)

    def submit(
        self, paths: AttemptPaths, request: Request, secrets: Mapping[str, str], progress: ProgressFn
    ) -> None:
        self._service(paths, request).submit(secrets, progress)

    def status(self, paths: AttemptPaths, request: Request) -> Status | None:
        return self._service(paths, request).status()

    def read(self, paths: AttemptPaths, request: Request) -> None:
        """`status` has done so."""

    def cancel(self, paths: AttemptPaths, request: Request, *, force: bool = False) -> None:
        self._service(paths, request).cancel(force)

    def ask_for_stacks(self, paths: AttemptPaths, request: Request, name: str) -> None:
        self._service(paths, request).ask_for_stacks(name)

    def release(self, paths: AttemptPaths, request: Request) -> None:
        self._service(paths, request).release()

    def delete(self, paths: AttemptPaths, request: Request) -> None:
        self._service(paths, request).delete()

    def adopt(self, paths: AttemptPaths, request: Request) -> None:
        self._service(paths, request).adopt()

    def discover(self, job_id: str | None) -> list[dict[str, Any]]:
        api = self._api()
        from .discovery import discover

        return discover(api, self.options, job_id)

    def diagnose(self, spec: JobSpec) -> list[Check]:
        from . import plans

        if plans.lacks_sdk():
            return [Check("SDK", "not installed", plans.INSTALL)]
        from .doctor import checks

        return list(checks(self.options))

    def plan_cluster(self, name: str, spec: JobSpec, pools: Sequence[Pool]) -> Request:
        from . import plans

        return plans.for_cluster(name, spec, pools, self.options)

    def cluster_up(
        self, request: Request, secrets: Mapping[str, str], wait: bool, progress: ProgressFn
    ) -> Cluster:
        return self._clusters().up(request, secrets, wait, progress)

    def clusters(self, name: str | None) -> list[Cluster]:
        return self._clusters().find(name)

    def cluster_down(self, name: str, progress: ProgressFn) -> None:
        self._clusters().down(name, progress)

    def _api(self) -> Api:
        from . import plans

        plans.require_sdk()
        from .api import Api

        return Api(self.options)

    def _clusters(self) -> Clusters:
        api = self._api()
        from .clusters import Clusters

        return Clusters(api, self.options)

    def _service(self, paths: AttemptPaths, request: Request) -> Service:
        if paths.id not in self._services:
            from .service import Service

            self._services[paths.id] = Service(self.options, paths, request)
        return self._services[paths.id]
