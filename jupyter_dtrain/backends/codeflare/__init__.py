"""The backend `codeflare`: runs a job on Ray under Kubernetes, on a running cluster or one of its own."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ...errors import Refused
from ...runtime.protocol.launch import Source
from ...spec import JobSpec, Pool
from ..base import (
    AttemptPaths,
    Check,
    Cluster,
    LazyBackend,
    NodeLayout,
    NodePython,
    PlanInput,
    PlanNotes,
    ProgressFn,
    Request,
    Sdk,
    SupportsClusters,
)
from ..ray.options import SECONDS_TO_SAVE
from ..ray.request import with_cores
from .options import CodeFlareOptions
from .request import DEFAULT_PYTHON, cluster_request, job_request, notes_for, reference_problems

if TYPE_CHECKING:
    from .api import Api
    from .client import CodeFlareAttempt
    from .clusters import Clusters

_INSTALL = "pip install 'jupyter-dtrain[codeflare]'"


class CodeFlareBackend(LazyBackend[CodeFlareOptions], SupportsClusters):
    name = "codeflare"
    sdk = Sdk("codeflare-sdk", "codeflare-sdk", ("codeflare_sdk", "kubernetes"), _INSTALL)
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
        super().plan_notes(plan_input)
        return notes_for(plan_input, self.options)

    def open_attempt(self, paths: AttemptPaths, request: Request) -> CodeFlareAttempt:
        from .client import CodeFlareAttempt

        return CodeFlareAttempt(paths, request, self.options)

    def discover(self, job_id: str | None) -> list[dict[str, Any]]:
        api = self._api()
        from .client import discover

        return discover(api, self.options, job_id)

    def checks(self, spec: JobSpec) -> Iterable[Check]:
        from .doctor import checks

        return checks(self.options)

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
        self.require_sdk()
        from .api import Api

        return Api(self.options)

    def _clusters(self) -> Clusters:
        api = self._api()
        from .clusters import Clusters

        return Clusters(api, self.options)
