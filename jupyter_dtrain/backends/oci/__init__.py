"""Runs a job on OCI Data Science. Code and outputs pass through a bucket that the nodes mount."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from ...errors import Refused
from ...runtime.protocol.launch import Source
from ...spec import JobSpec, Pool
from ..base import OPTIONAL_FLAGS, Check, MachineType, PlanInput, PlanNotes, Request, Sdk, SupportsCatalogue
from ..batch.backend import BatchBackend
from .options import URI, OciOptions

if TYPE_CHECKING:
    from .client import OciClient


class OciBackend(BatchBackend[OciOptions], SupportsCatalogue):
    name = "oci"
    Options = OciOptions
    sdk = Sdk("Oracle's SDK", "oci", ("oci",), 'pip install "jupyter-dtrain[oci]"')
    supported_flags = OPTIONAL_FLAGS - {"spot", "topology", "secret reference"}

    def catalogue(self, role: str) -> Sequence[MachineType]:
        from . import machines

        return machines.catalogue()

    def fill_in(self, spec: JobSpec, pools: Sequence[Pool]) -> tuple[Pool, ...]:
        from . import rules

        return rules.fill_in(spec, pools, self.options)

    def python_version(self, spec: JobSpec, pool: Pool, framework: str) -> tuple[int, int] | None:
        from ..batch import images
        from .request import DEFAULT_CONDA

        if spec.package == "image" or pool.image:
            return images.python_of(pool.image or images.PYTHON_IMAGE)
        found = re.search(r"_p3(\d+)_", self.options.conda or DEFAULT_CONDA)
        return (3, int(found[1])) if found else None

    def place_data(self, path: str, source: str, mount: bool) -> Source:
        from .request import origin_of

        if not source.startswith("oci://"):
            return super().place_data(path, source, mount)
        if not URI.fullmatch(source):
            raise Refused("a mount needs the bucket's namespace. Write oci://BUCKET@NAMESPACE/PATH.")
        return Source(origin_of(source), copied=not mount)

    def uri_of(self, origin: str) -> str | None:
        from .request import uri_of

        return uri_of(origin)

    def render(self, attempt_id: str, plan_input: PlanInput) -> Request:
        from . import request

        return request.render(attempt_id, plan_input, self.options)

    def plan_notes(self, plan_input: PlanInput) -> PlanNotes:
        from . import rules

        super().plan_notes(plan_input)
        return PlanNotes(warnings=tuple(rules.warnings(plan_input)))

    def connect(self, request: Request | None) -> OciClient:
        from .client import OciClient

        return OciClient(self.options, request)

    def checks(self, spec: JobSpec) -> Iterable[Check]:
        from .doctor import checks

        return checks(self.connect(None), self.options, spec.staging)
