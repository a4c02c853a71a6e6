"""Runs a job as a Vertex AI custom job. Code and outputs pass through a bucket that replicas mount."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ...errors import Refused
from ...runtime.launch import Node, Source
from ...spec import JobSpec, Pool
from ..base import Backend, Brief, Check, Layout, NodePython, Offer, Remarks, Request, Say, Site, Status
from .options import VertexOptions

if TYPE_CHECKING:
    from .service import Service


class VertexBackend(Backend[VertexOptions]):
    """What needs no SDK is done here, and the rest by `Service`. Imports are lazy, for --help's sake."""

    Options = VertexOptions
    honours = frozenset(Backend.OPTIONAL)
    roles = Backend.roles | {"reduction-server"}
    stops_by_itself = True
    seconds_to_save = 600

    @property
    def poll_seconds(self) -> float:  # type: ignore[override]
        return self.options.poll

    def catalogue(self, role: str) -> Sequence[Offer]:
        from . import machines, tpus

        if role == "reduction-server":
            return [offer for offer in machines.offers() if not offer.accelerator]
        return [*machines.offers(), *(tpus.offers() if role == "primary" else ())]

    def fill_in(self, spec: JobSpec, pools: Sequence[Pool]) -> tuple[Pool, ...]:
        from . import machines, rules, tpus

        filled, problems = [], []
        for pool in pools:
            try:
                filled.append((tpus if tpus.is_tpu(pool) else machines).fill_in(pool))
            except ValueError as error:
                place = (
                    f"--pool {pool.role}"
                    if any(each.role == pool.role for each in spec.pools)
                    else "On Vertex"
                )
                problems.append(f"{place}: {error}")
        whole = filled if len(filled) == len(pools) else pools
        Refused.raise_for([*problems, *rules.problems(spec, whole, self.options)])
        return tuple(filled)

    def layout(self, pools: Sequence[Pool], framework: str) -> Layout:
        from . import tpus

        if tpus.is_tpu(pools[0]):
            hosts = tpus.hosts(pools[0])
            return Layout(
                tuple(Node("worker" if host else "primary", pools[0].procs or 1) for host in range(hosts))
            )
        return super().layout([pool for pool in pools if pool.role != "reduction-server"], framework)

    def python(self, spec: JobSpec, pools: Sequence[Pool], framework: str) -> NodePython:
        from .containers import image_for, python_of

        if self.options.python or spec.dockerfile:
            return NodePython(is_users=bool(self.options.python))
        images = [image_for(pool, pools, spec, framework, self.options.known_region()) for pool in pools]
        return NodePython(version=min(filter(None, map(python_of, images)), default=None))

    def place_data(self, path: str, source: str, mount: bool) -> Source:
        from .start import MOUNT

        if source.startswith("gs://"):
            return Source(MOUNT + source.removeprefix("gs://"), copied=not mount)
        return Source(super().place_data(path, source, mount).origin, copied=True)

    def plan(self, site: Site, brief: Brief) -> Request:
        from . import request

        return request.build(brief, self.options)

    def remarks(self, brief: Brief) -> Remarks:
        from . import rules

        if not brief.dry_run:
            rules.require_sdk()
        return Remarks(tuple(rules.notes(brief)), tuple(rules.warnings(brief, self.options)))

    def submit(self, site: Site, request: Request, secrets: Mapping[str, str], say: Say) -> None:
        self._service(request).submit(site, request, secrets, say)

    def status(self, site: Site, request: Request) -> Status | None:
        return self._service(request).status(site, request)

    def read(self, site: Site, request: Request) -> None:
        self._service(request).read(site, request)

    def cancel(self, site: Site, request: Request, *, force: bool = False) -> None:
        self._service(request).cancel(site, request, force)

    def delete(self, site: Site, request: Request) -> None:
        self._service(request).delete(site, request)

    def diagnose(self, spec: JobSpec) -> list[Check]:
        from . import rules

        if rules.lacks_sdk():
            return [Check("SDK", "not installed", rules.INSTALL)]
        from .doctor import checks

        return list(checks(self._service().api, spec.staging))

    def discover(self, job_id: str | None) -> list[dict[str, Any]]:
        return self._service().discover(job_id)

    def adopt(self, site: Site, request: Request) -> None:
        self._service().adopt(site, request)

    def register(self, site: Site, request: Request, choices: Mapping[str, str]) -> str:
        from .models import register

        return register(self._service(request).api, site, request, choices)

    def unregister(self, site: Site, request: Request) -> list[str]:
        from .models import unregister

        return unregister(self._service(request).api, site)

    def _service(self, request: Request | None = None) -> Service:
        if not hasattr(self, "_connected"):
            from . import rules

            rules.require_sdk()
            from .service import Service

            self._connected = Service(self.options, request)
        return self._connected
