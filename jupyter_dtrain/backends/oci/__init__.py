"""Runs a job on OCI Data Science. Code and outputs pass through a bucket that the nodes mount."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ...errors import Refused
from ...runtime.launch import Source
from ...spec import JobSpec, Pool
from ..base import Backend, Brief, Check, NodePython, Offer, Remarks, Request, Say, Site, Status
from .options import URI, OciOptions

if TYPE_CHECKING:
    from .service import Service


class OciBackend(Backend[OciOptions]):
    """What needs no SDK is done here, and the rest by `Service`. Imports are lazy, for --help's sake."""

    Options = OciOptions
    honours = frozenset(Backend.OPTIONAL) - {"spot", "topology", "secret reference"}
    stops_by_itself = True  # the agents see to that, and the run ends with its last node
    seconds_to_save = 600

    @property
    def poll_seconds(self) -> float:  # type: ignore[override]
        return self.options.poll

    def catalogue(self, role: str) -> Sequence[Offer]:
        from . import shapes

        return shapes.offers()

    def fill_in(self, spec: JobSpec, pools: Sequence[Pool]) -> tuple[Pool, ...]:
        from . import rules, shapes

        filled, problems = [], []
        for pool in pools:
            try:
                filled.append(shapes.fill_in(pool))
            except ValueError as error:
                is_named = any(each.role == pool.role for each in spec.pools)
                problems.append(f"{f'--pool {pool.role}' if is_named else 'On OCI'}: {error}")
        Refused.raise_for([*problems, *rules.problems(spec, pools, self.options)])
        return tuple(filled)

    def python(self, spec: JobSpec, pools: Sequence[Pool], framework: str) -> NodePython:
        from ..mounted import packaging
        from .request import DEFAULT_CONDA

        if self.options.python or spec.dockerfile:
            return NodePython(is_users=bool(self.options.python))
        if spec.package == "image" or pools[0].image:
            versions = (packaging.python_of(pool.image or packaging.PYTHON_IMAGE) for pool in pools)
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

    def plan(self, site: Site, brief: Brief) -> Request:
        from . import request

        return request.build(brief, self.options)

    def remarks(self, brief: Brief) -> Remarks:
        from ..mounted.starting import note_on_secrets
        from . import rules

        if not brief.dry_run:
            rules.require_sdk()
        return Remarks(tuple(note_on_secrets(brief, "OCI")), tuple(rules.warnings(brief)))

    def submit(self, site: Site, request: Request, secrets: Mapping[str, str], say: Say) -> None:
        self._service(request).submit(site, request, secrets, say)

    def status(self, site: Site, request: Request) -> Status | None:
        return self._service(request).status(site, request)

    def read(self, site: Site, request: Request) -> None:
        self._service(request).read(site, request)

    def cancel(self, site: Site, request: Request, *, force: bool = False) -> None:
        self._service(request).cancel(site, request, force)

    def release(self, site: Site, request: Request) -> None:
        self._service(request).release(site, request)

    def delete(self, site: Site, request: Request) -> None:
        self._service(request).delete(site, request)

    def diagnose(self, spec: JobSpec) -> list[Check]:
        from . import rules

        if rules.lacks_sdk():
            return [Check("SDK", "not installed", rules.INSTALL)]
        from .doctor import checks

        return list(checks(self._service(), self.options, spec.staging))

    def discover(self, job_id: str | None) -> list[dict[str, Any]]:
        return self._service().discover(job_id)

    def adopt(self, site: Site, request: Request) -> None:
        self._service(request).adopt(site, request)

    def _service(self, request: Request | None = None) -> Service:
        if not hasattr(self, "_connected"):
            from . import rules

            rules.require_sdk()
            from .service import Service

            self._connected = Service(self.options, request)
        return self._connected
