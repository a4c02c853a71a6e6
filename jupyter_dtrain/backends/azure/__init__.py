"""Runs a job as an Azure ML command job. Code and outputs pass through a container that nodes mount."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ...errors import Refused
from ...runtime.protocol.launch import Source
from ...spec import JobSpec, Pool
from ..base import (
    OPTIONAL_FLAGS,
    Check,
    Cluster,
    MachineType,
    PlanInput,
    PlanNotes,
    ProgressFn,
    Request,
    Sdk,
    SupportsCatalogue,
    SupportsClusters,
)
from ..batch.backend import BatchBackend
from .options import AzureOptions

if TYPE_CHECKING:
    from .client import AzureClient


class AzureBackend(BatchBackend[AzureOptions], SupportsCatalogue, SupportsClusters):
    name = "azure"
    Options = AzureOptions
    sdk = Sdk(
        "Microsoft's SDK",
        "azure-ai-ml",
        ("azure.ai.ml", "azure.identity"),
        'pip install "jupyter-dtrain[azure]"',
    )
    supported_flags = OPTIONAL_FLAGS - {"disk", "topology", "secret reference"}
    brings_mpi = True

    def catalogue(self, role: str) -> Sequence[MachineType]:
        from . import machines

        return machines.catalogue()

    def fill_in(self, spec: JobSpec, pools: Sequence[Pool]) -> tuple[Pool, ...]:
        from . import rules

        return rules.fill_in(spec, pools, self.options)

    def python_version(self, spec: JobSpec, pool: Pool, framework: str) -> tuple[int, int] | None:
        from ..batch.images import python_of
        from .request import image_of

        return python_of(image_of(pool, framework))

    def place_data(self, path: str, source: str, mount: bool) -> Source:
        from . import request

        if request.is_azure_uri(source):
            return Source(request.origin_of(source), copied=not mount)
        return super().place_data(path, source, mount)

    def uri_of(self, origin: str) -> str | None:
        from .request import uri_of

        return uri_of(origin)

    def render(self, attempt_id: str, plan_input: PlanInput) -> Request:
        from . import request

        return request.render(attempt_id, plan_input, self.options)

    def plan_notes(self, plan_input: PlanInput) -> PlanNotes:
        from . import rules

        super().plan_notes(plan_input)
        if not plan_input.dry_run:
            self.options.scope().require()
        return PlanNotes(tuple(rules.notes(plan_input, self.options)), tuple(rules.warnings(plan_input)))

    def checks(self, spec: JobSpec) -> Iterable[Check]:
        from ..batch.doctor import failed
        from . import doctor

        try:
            client = self.connect(None)
        except Refused as error:
            return [failed("workspace", str(error))]
        return doctor.checks(client, spec, self.options.cluster)

    def plan_cluster(self, name: str, spec: JobSpec, pools: Sequence[Pool]) -> Request:
        from . import request

        return request.render_cluster(name, pools, self.options)

    def cluster_options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        scope, options = self.options.scope().require(), self.options
        found = {
            "subscription": scope.subscription,
            "resource_group": scope.group,
            "workspace": scope.workspace,
            "endpoint": options.endpoint,
            "token_file": options.token_file,
            "poll": given.get("poll"),
        }
        return {key: value for key, value in found.items() if value}

    def cluster_up(
        self, request: Request, secrets: Mapping[str, str], wait: bool, progress: ProgressFn
    ) -> Cluster:
        return self.connect(request).clusters.up(request["compute"], wait, progress)

    def clusters(self, name: str | None) -> list[Cluster]:
        clusters = self.connect(None).clusters
        return [clusters.one(name)] if name else clusters.all()

    def cluster_down(self, name: str, progress: ProgressFn) -> None:
        self.connect(None).clusters.down(name, progress)

    def connect(self, request: Request | None) -> AzureClient:
        self.require_sdk()  # the base class checks only for jobs, and not for the verb `cluster`
        from .client import AzureClient

        return AzureClient(self.options, request)
