"""Runs a job as a Vertex AI custom job. Code and outputs pass through a bucket that replicas mount."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from ...runtime.protocol.launch import Node, Source
from ...spec import JobSpec, Pool
from ..base import (
    OPTIONAL_FLAGS,
    AttemptPaths,
    Check,
    MachineType,
    NodeLayout,
    PlanInput,
    PlanNotes,
    Request,
    SupportsCatalogue,
    SupportsModels,
)
from ..batch.backend import BatchBackend
from .options import SDK, VertexOptions

if TYPE_CHECKING:
    from .client import VertexClient


class VertexBackend(BatchBackend[VertexOptions], SupportsCatalogue, SupportsModels):
    name = "vertex"
    Options = VertexOptions
    sdk = SDK
    supported_flags = OPTIONAL_FLAGS
    roles = BatchBackend.roles | {"reduction-server"}

    def catalogue(self, role: str) -> Sequence[MachineType]:
        from . import machines, tpus

        if role == "reduction-server":
            return [each for each in machines.catalogue() if not each.accelerator]
        return [*machines.catalogue(), *(tpus.catalogue() if role == "primary" else ())]

    def fill_in(self, spec: JobSpec, pools: Sequence[Pool]) -> tuple[Pool, ...]:
        from . import rules

        return rules.fill_in(spec, pools, self.options)

    def layout(self, pools: Sequence[Pool], framework: str) -> NodeLayout:
        from . import tpus

        if tpus.is_tpu(pools[0]):
            roles = ["primary", *["worker"] * (tpus.hosts(pools[0]) - 1)]
            env = {"PJRT_DEVICE": "TPU"} if framework == "torch" else {}
            return NodeLayout(tuple(Node(role, pools[0].procs or 1, env=env) for role in roles))
        return super().layout([pool for pool in pools if pool.role != "reduction-server"], framework)

    def python_version(self, spec: JobSpec, pool: Pool, framework: str) -> tuple[int, int] | None:
        from .containers import image_for, python_of

        return python_of(image_for(pool, framework, self.options.known_region()))

    def place_data(self, path: str, source: str, mount: bool) -> Source:
        from .bootstrap import MOUNT

        if source.startswith("gs://"):
            return Source(MOUNT + source.removeprefix("gs://"), copied=not mount)
        return super().place_data(path, source, mount)

    def uri_of(self, origin: str) -> str | None:
        from .bootstrap import MOUNT

        return f"gs://{origin.removeprefix(MOUNT)}" if origin.startswith(MOUNT) else None

    def render(self, attempt_id: str, plan_input: PlanInput) -> Request:
        from . import request

        return request.render(attempt_id, plan_input, self.options)

    def plan_notes(self, plan_input: PlanInput) -> PlanNotes:
        from . import rules

        super().plan_notes(plan_input)
        return PlanNotes(warnings=tuple(rules.warnings(plan_input, self.options)))

    def connect(self, request: Request | None) -> VertexClient:
        from .client import VertexClient

        return VertexClient(self.options, request)

    def checks(self, spec: JobSpec) -> Iterable[Check]:
        from .doctor import checks

        return checks(self.connect(None).api, spec.staging)

    def register_model(self, paths: AttemptPaths, request: Request, choices: Mapping[str, str]) -> str:
        self.require_sdk()
        from . import models

        return models.register(self.connect(request).api, paths, request, choices)

    def delete_models(self, paths: AttemptPaths, request: Request) -> list[str]:
        self.require_sdk()
        from . import models

        return models.delete(self.connect(request).api, paths.id)
