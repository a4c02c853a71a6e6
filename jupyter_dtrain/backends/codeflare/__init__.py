"""The backend `codeflare`: runs a job on Ray under Kubernetes, on a running cluster or one of its own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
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
from .request import DEFAULT_PYTHON, cluster_request, job_request, notes_for, reference_problems

if TYPE_CHECKING:
    from .api import Api
    from .client import CodeFlareClient
    from .clusters import Clusters

_INSTALL = "pip install 'jupyter-dtrain[codeflare]'"


class CodeFlareBackend(Backend[CodeFlareOptions], SupportsClusters, SupportsDiscovery):
    """Plans jobs, and imports the Kubernetes client lazily so that neither --help nor the kernel loads it."""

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
        self._clients: dict[str, CodeFlareClient] = {}
        self.poll_seconds = options.poll

    def fill_in(self, spec: JobSpec, pools: Sequence[Pool]) -> tuple[Pool, ...]:
        Refused.raise_for(reference_problems(spec))
        return tuple(pools)

    def layout(self, pools: Sequence[Pool], framework: str) -> NodeLayout:
        return with_cores(super().layout(pools, framework), pools)

    def python(self, spec: JobSpec, pools: Sequence[Pool], framework: str) -> NodePython:
        is_known = not self.options.cluster and not all(pool.image for pool in pools)
        return NodePython(version=DEFAULT_PYTHON if is_known else None, keep=("ray",))

    def place_data(self, path: str, source: str, mount: bool) -> Source:
        from .. import cluster

        return cluster.place_data(super().place_data(path, source, mount))

    def plan(self, paths: AttemptPaths, plan_input: PlanInput) -> Request:
        return job_request(paths.id, plan_input, self.options)

    def plan_notes(self, plan_input: PlanInput) -> PlanNotes:
        if not plan_input.dry_run:
            _require_sdk()
        return notes_for(plan_input, self.options)

    def submit(
        self, paths: AttemptPaths, request: Request, secrets: Mapping[str, str], progress: ProgressFn
    ) -> None:
        self._client(paths, request).submit(secrets, progress)

    def status(self, paths: AttemptPaths, request: Request) -> Status | None:
        return self._client(paths, request).status()

    def cancel(self, paths: AttemptPaths, request: Request, *, force: bool = False) -> None:
        self._client(paths, request).cancel(force)

    def ask_for_stacks(self, paths: AttemptPaths, request: Request, name: str) -> None:
        self._client(paths, request).ask_for_stacks(name)

    def release(self, paths: AttemptPaths, request: Request) -> None:
        self._client(paths, request).release()

    def delete(self, paths: AttemptPaths, request: Request) -> None:
        self._client(paths, request).delete()

    def adopt(self, paths: AttemptPaths, request: Request) -> None:
        self._client(paths, request).adopt()

    def discover(self, job_id: str | None) -> list[dict[str, Any]]:
        api = self._api()
        from .client import discover

        return discover(api, self.options, job_id)

    def diagnose(self, spec: JobSpec) -> list[Check]:
        if _lacks_sdk():
            return [Check("SDK", "not installed", _INSTALL)]
        from .doctor import checks

        return list(checks(self.options))

    def plan_cluster(self, name: str, spec: JobSpec, pools: Sequence[Pool]) -> Request:
        return cluster_request(name, spec, pools, self.options)

    def cluster_up(
        self, request: Request, secrets: Mapping[str, str], wait: bool, progress: ProgressFn
    ) -> Cluster:
        return self._clusters().up(request, secrets, wait, progress)

    def clusters(self, name: str | None) -> list[Cluster]:
        return self._clusters().find(name)

    def cluster_down(self, name: str, progress: ProgressFn) -> None:
        self._clusters().down(name, progress)

    def _api(self) -> Api:
        _require_sdk()
        from .api import Api

        return Api(self.options)

    def _clusters(self) -> Clusters:
        api = self._api()
        from .clusters import Clusters

        return Clusters(api, self.options)

    def _client(self, paths: AttemptPaths, request: Request) -> CodeFlareClient:
        if paths.id not in self._clients:
            from .client import CodeFlareClient

            self._clients[paths.id] = CodeFlareClient(self.options, paths, request)
        return self._clients[paths.id]


def _lacks_sdk() -> bool:
    return not (find_spec("codeflare_sdk") and find_spec("kubernetes"))


def _require_sdk() -> None:
    if _lacks_sdk():
        raise Refused(f"The codeflare backend needs codeflare-sdk. Install it: {_INSTALL}")
