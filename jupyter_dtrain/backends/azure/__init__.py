"""Runs a job as an Azure ML command job. Code and outputs pass through a container that nodes mount."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ...errors import Refused
from ...runtime.launch import Source
from ...spec import JobSpec, Pool
from ..base import Backend, Brief, Check, Cluster, NodePython, Offer, Remarks, Request, Say, Site, Status
from .options import AzureOptions, Scope

if TYPE_CHECKING:
    from .service import Service


class AzureBackend(Backend[AzureOptions]):
    """What needs no SDK is done here, and the rest by `Service`. Imports are lazy, for --help's sake."""

    Options = AzureOptions
    honours = frozenset(Backend.OPTIONAL) - {"disk", "topology", "secret reference"}
    stops_by_itself = True
    seconds_to_save = 600
    keeps_clusters = True
    brings_mpi = True

    @property
    def poll_seconds(self) -> float:  # type: ignore[override]
        return self.options.poll

    def catalogue(self, role: str) -> Sequence[Offer]:
        from . import sizes

        return list(sizes.offers())

    def fill_in(self, spec: JobSpec, pools: Sequence[Pool]) -> tuple[Pool, ...]:
        from . import rules

        return rules.filled(spec, pools, self.options)

    def python(self, spec: JobSpec, pools: Sequence[Pool], framework: str) -> NodePython:
        from ..mounted.packaging import python_of
        from .request import image_of

        if self.options.python or spec.dockerfile:
            return NodePython(is_users=bool(self.options.python))
        return NodePython(version=python_of(image_of(pools, framework)))

    def place_data(self, path: str, source: str, mount: bool) -> Source:
        from . import request

        if request.is_ours(source):
            return Source(request.origin_of(source), copied=not mount)
        return Source(super().place_data(path, source, mount).origin, copied=True)

    def plan(self, site: Site, brief: Brief) -> Request:
        from . import request

        return request.build(brief, self.options)

    def remarks(self, brief: Brief) -> Remarks:
        from . import rules

        if not brief.dry_run:
            rules.require_sdk()
            self.options.scope().require()
        return Remarks(tuple(rules.notes(brief, self.options)), tuple(rules.warnings(brief)))

    def submit(self, site: Site, request: Request, secrets: Mapping[str, str], say: Say) -> None:
        self._service(request).submit(site, request, secrets, say)

    def status(self, site: Site, request: Request) -> Status | None:
        return self._service(request).status(site, request) if site.private.exists() else None

    def read(self, site: Site, request: Request) -> None:
        if site.private.exists():
            self._service(request).read(site, request)

    def cancel(self, site: Site, request: Request, *, force: bool = False) -> None:
        self._service(request).cancel(site, request, force)

    def delete(self, site: Site, request: Request) -> None:
        if site.private.exists():  # else nothing was ever sent
            self._service(request).delete(site, request)

    def diagnose(self, spec: JobSpec) -> list[Check]:
        from . import rules

        if rules.lacks_sdk():
            return [Check("SDK", "not installed", rules.INSTALL)]
        from . import doctor

        try:
            service = self._service()
        except Refused as error:
            return [doctor.failed("workspace", error)]
        return list(doctor.checks(service, spec, self.options.cluster))

    def discover(self, job_id: str | None) -> list[dict[str, Any]]:
        return self._service().discover(job_id)

    def adopt(self, site: Site, request: Request) -> None:
        self._service().adopt(site, request)

    def plan_cluster(self, name: str, spec: JobSpec, pools: Sequence[Pool]) -> Request:
        from . import request

        return request.build_cluster(name, pools, self.options)

    def place_of_clusters(self, given: Mapping[str, Any]) -> dict[str, Any]:
        scope, options = self.options.scope().require(), self.options
        place = {
            "subscription": scope.subscription,
            "resource_group": scope.group,
            "workspace": scope.workspace,
            "endpoint": options.endpoint,
            "token_file": options.token_path(),
            "poll": given.get("poll"),
        }
        return {key: value for key, value in place.items() if value}

    def cluster_up(self, request: Request, secrets: Mapping[str, str], wait: bool, say: Say) -> Cluster:
        return self._service(request).clusters.up(request["compute"], wait, say)

    def clusters(self, name: str | None) -> list[Cluster]:
        clusters = self._service().clusters
        return [clusters.one(name)] if name else clusters.all()

    def cluster_down(self, name: str, say: Say) -> None:
        self._service().clusters.down(name, say)

    def _service(self, request: Request | None = None) -> Service:
        """For a request, in the workspace that it was planned for, whatever config.json now says."""
        if not hasattr(self, "_connected"):
            from . import rules

            rules.require_sdk()
            from .api import Api
            from .service import Service

            scope = Scope.at(request["workspace"]) if request else self.options.scope()
            token_file = (request or {}).get("_token_file") or self.options.token_path()
            self._connected = Service(Api(scope, self.options.endpoint, token_file), self.options.poll)
        return self._connected
