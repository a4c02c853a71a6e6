"""Runs a job as a Vertex AI custom job. Code and outputs pass through a bucket that replicas mount."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from ...errors import Refused
from ...runtime.protocol.launch import Node, Source
from ...spec import JobSpec, Pool
from ..base import (
    OPTIONAL_FLAGS,
    AttemptPaths,
    Backend,
    Check,
    MachineType,
    NodeLayout,
    NodePython,
    PlanInput,
    PlanNotes,
    Request,
    SupportsCatalogue,
    SupportsModels,
)
from ..batch.backend import BatchBackend
from ..batch.planning import fill_each
from .options import SDK, VertexOptions

if TYPE_CHECKING:
    from .service import Service


class VertexBackend(BatchBackend[VertexOptions, "Service"], SupportsCatalogue, SupportsModels):
    Options = VertexOptions
    sdk = SDK
    supported_flags = OPTIONAL_FLAGS
    roles = Backend.roles | {"reduction-server"}

    def catalogue(self, role: str) -> Sequence[MachineType]:
        from . import machines, tpus

        if role == "reduction-server":
            return [offer for offer in machines.offers() if not offer.accelerator]
        return [*machines.offers(), *(tpus.offers() if role == "primary" else ())]

    def fill_in(self, spec: JobSpec, pools: Sequence[Pool]) -> tuple[Pool, ...]:
        from . import machines, rules, tpus

        filled, problems = fill_each(
            spec, pools, lambda pool: (tpus if tpus.is_tpu(pool) else machines).fill_in(pool), "Vertex"
        )
        whole = filled if len(filled) == len(pools) else pools
        Refused.raise_for([*problems, *rules.problems(spec, whole, self.options)])
        return tuple(filled)

    def layout(self, pools: Sequence[Pool], framework: str) -> NodeLayout:
        from . import tpus

        if tpus.is_tpu(pools[0]):
            roles = ["primary", *["worker"] * (tpus.hosts(pools[0]) - 1)]
            env = {"PJRT_DEVICE": "TPU"} if framework == "torch" else {}
            return NodeLayout(tuple(Node(role, pools[0].procs or 1, env=env) for role in roles))
        return super().layout([pool for pool in pools if pool.role != "reduction-server"], framework)

    def python(self, spec: JobSpec, pools: Sequence[Pool], framework: str) -> NodePython:
        from .containers import image_for, python_of

        if self.options.python or spec.dockerfile:
            return NodePython(is_users=bool(self.options.python))
        images = [image_for(pool, framework, self.options.known_region()) for pool in pools]
        return NodePython(version=min(filter(None, map(python_of, images)), default=None))

    def place_data(self, path: str, source: str, mount: bool) -> Source:
        from .start import MOUNT

        if source.startswith("gs://"):
            return Source(MOUNT + source.removeprefix("gs://"), copied=not mount)
        return Source(super().place_data(path, source, mount).origin, copied=True)

    def plan(self, paths: AttemptPaths, plan_input: PlanInput) -> Request:
        from . import request, tpus

        if tpus.is_tpu(plan_input.pools[0]):
            Refused.raise_for(tpus.problems(plan_input.pools[0], plan_input.launch.framework))
        return request.build(paths.id, plan_input, self.options)

    def plan_notes(self, plan_input: PlanInput) -> PlanNotes:
        from . import rules

        if not plan_input.dry_run:
            self.sdk.require()
        return PlanNotes(warnings=tuple(rules.warnings(plan_input, self.options)))

    def checks(self, spec: JobSpec) -> Iterable[Check]:
        from .doctor import checks

        return checks(self.connect().api, spec.staging)

    def register_model(self, paths: AttemptPaths, request: Request, choices: Mapping[str, str]) -> str:
        from .models import register

        return register(self.connect(request).api, paths, request, choices)

    def delete_models(self, paths: AttemptPaths, request: Request) -> list[str]:
        from .models import unregister

        return unregister(self.connect(request).api, paths)

    def new_service(self, request: Request | None) -> Service:
        from .service import Service

        return Service(self.options, request)
