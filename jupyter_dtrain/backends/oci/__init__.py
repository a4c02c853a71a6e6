"""Runs a job on OCI Data Science. Code and outputs pass through a bucket that the nodes mount."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from ...errors import Refused
from ...runtime.protocol.launch import Source
from ...spec import JobSpec, Pool
from ..base import (
    OPTIONAL_FLAGS,
    AttemptPaths,
    Check,
    MachineType,
    NodePython,
    PlanInput,
    PlanNotes,
    Request,
    SupportsCatalogue,
)
from ..batch.backend import BatchBackend, Sdk
from ..batch.planning import fill_each
from .options import URI, OciOptions

if TYPE_CHECKING:
    from .service import Service


class OciBackend(BatchBackend[OciOptions, "Service"], SupportsCatalogue):
    Options = OciOptions
    sdk = Sdk("oci", "Oracle", ("oci",))
    supported_flags = OPTIONAL_FLAGS - {"spot", "topology", "secret reference"}

    def catalogue(self, role: str) -> Sequence[MachineType]:
        from . import shapes

        return shapes.offers()

    def fill_in(self, spec: JobSpec, pools: Sequence[Pool]) -> tuple[Pool, ...]:
        from . import rules, shapes

        filled, problems = fill_each(spec, pools, shapes.fill_in, "OCI")
        Refused.raise_for([*problems, *rules.problems(spec, pools, self.options)])
        return tuple(filled)

    def python(self, spec: JobSpec, pools: Sequence[Pool], framework: str) -> NodePython:
        from ..batch import images
        from .request import DEFAULT_CONDA

        if self.options.python or spec.dockerfile:
            return NodePython(is_users=bool(self.options.python))
        if spec.package == "image" or pools[0].image:
            versions = (images.python_of(pool.image or images.PYTHON_IMAGE) for pool in pools)
            return NodePython(version=min(filter(None, versions), default=None))
        found = re.search(r"_p3(\d+)_", self.options.conda or DEFAULT_CONDA)
        return NodePython(version=(3, int(found[1])) if found else None)

    def place_data(self, path: str, source: str, mount: bool) -> Source:
        from .request import as_origin

        if not source.startswith("oci://"):
            return Source(super().place_data(path, source, mount).origin, copied=True)
        if not URI.fullmatch(source):
            raise Refused("a mount needs the bucket's namespace. Write oci://BUCKET@NAMESPACE/PATH.")
        return Source(as_origin(source), copied=not mount)

    def plan(self, paths: AttemptPaths, plan_input: PlanInput) -> Request:
        from . import request

        return request.build(paths.id, plan_input, self.options)

    def plan_notes(self, plan_input: PlanInput) -> PlanNotes:
        from . import rules

        if not plan_input.dry_run:
            self.sdk.require()
        return PlanNotes(warnings=tuple(rules.warnings(plan_input)))

    def checks(self, spec: JobSpec) -> Iterable[Check]:
        from .doctor import checks

        return checks(self.connect(), self.options, spec.staging)

    def new_service(self, request: Request | None) -> Service:
        from .service import Service

        return Service(self.options, request)
