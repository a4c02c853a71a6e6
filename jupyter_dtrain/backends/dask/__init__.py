"""Runs a job on the workers of a Dask cluster: an existing one, or a private one on this machine."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from ...errors import Refused
from ...runtime.protocol.launch import Source
from ...spec import JobSpec, Pool
from ..base import (
    AttemptPaths,
    Backend,
    Check,
    NodePython,
    PlanInput,
    PlanNotes,
    ProgressFn,
    Request,
    Status,
    SupportsDiscovery,
)
from .options import DaskOptions

if TYPE_CHECKING:
    from ..private_cluster import PrivateCluster
    from .shared import SharedCluster

_INSTALL = 'pip install "jupyter-dtrain[dask]"'
_MOST_PRIVATE_WORKERS = 64


class DaskBackend(Backend[DaskOptions], SupportsDiscovery):
    """Plans in the kernel, and leaves the rest to a cluster class. Imports are lazy, to keep --help fast."""

    Options = DaskOptions
    supported_flags = frozenset({"accelerator", "staging"})
    engine = "dask"
    stops_by_itself = True
    seconds_to_save = 600
    poll_seconds = 0.1  # `status` itself waits for news from a scheduler

    def fill_in(self, spec: JobSpec, pools: Sequence[Pool]) -> tuple[Pool, ...]:
        from ..cluster import staging_problems

        problems = [*self.options.problems(), *staging_problems(spec.staging)]
        problems += [
            f"--accelerator {pool.accelerator}: on Dask a job can ask only for NVIDIA's GPUs."
            for pool in pools
            if pool.accelerator and pool.accelerator.count and not pool.accelerator.gpus
        ]
        Refused.raise_for(problems)
        return tuple(pools)

    def python(self, spec: JobSpec, pools: Sequence[Pool], framework: str) -> NodePython:
        keep = ("dask", "distributed")
        if self.options.private:
            return NodePython(sys.version_info[:2], is_kernels=True, keep=keep)
        # A driver's packages must be those of the workers, which unpickle what it sends.
        return NodePython(is_users=framework == self.engine, keep=keep)

    def place_data(self, path: str, source: str, mount: bool) -> Source:
        from ..cluster import place_data

        found = super().place_data(path, source, mount)
        if mount and (found.driver or not self.options.private):
            raise Refused("Dask can't mount anything on its workers. Copy it with --data.")
        return found if self.options.private else place_data(found)

    def plan(self, paths: AttemptPaths, plan_input: PlanInput) -> Request:
        attached, options, staging = plan_input.launch.attached, self.options, plan_input.spec.staging
        pools = [pool for pool in plan_input.pools for _ in range(pool.replicas)]
        if attached:  # --procs counts the engine's workers
            needs = [_need(pool, 1) for pool in pools]
            needs += [_need(Pool(), 1) for pool in pools for _ in range((pool.procs or 1) - 1)]
        else:
            needs = [
                _need(pool, node.procs) for pool, node in zip(pools, plan_input.launch.nodes, strict=True)
            ]
        if options.private and len(needs) > _MOST_PRIVATE_WORKERS:
            raise Refused(
                f"A private cluster has at most {_MOST_PRIVATE_WORKERS} workers, not {len(needs)}. "
                "Ask for fewer, or name a cluster with --address."
            )
        return {
            "scheduler": options.url or options.scheduler_file or "private",
            "needs": needs,
            "hosted": attached,
            "patience": 0 if options.private else options.worker_wait,  # a private cluster never grows
            "keep": options.keep,
            "staging": staging and f"{staging.rstrip('/')}/dtrain/jobs/{paths.id}/out",
        }

    def plan_notes(self, plan_input: PlanInput) -> PlanNotes:
        if not plan_input.dry_run:
            _require_sdk()
        if self.options.private:
            return PlanNotes(("With no --address, the job gets a private Dask cluster on this machine.",))
        uses_bucket = plan_input.spec.staging or any(
            source.driver for source in plan_input.launch.data.values()
        )
        carried = [
            *plan_input.launch.masked_names,
            *(["your credentials for the store"] if uses_bucket else []),
        ]
        if carried and not self.options.cert and not (self.options.url or "").startswith("tls://"):
            warning = f"The link to the scheduler is not encrypted, and will carry {', '.join(carried)}."
            return PlanNotes(warnings=(f"{warning} A tls:// address would protect that.",))
        return PlanNotes()

    def submit(
        self, paths: AttemptPaths, request: Request, secrets: Mapping[str, str], progress: ProgressFn
    ) -> None:
        from .staged import claim_staging

        if self.options.private:  # so that an unusable bucket is refused before the cluster starts
            claim_staging(paths, request)
        self._cluster.submit(paths, request, secrets, progress)

    def status(self, paths: AttemptPaths, request: Request) -> Status | None:
        return self._cluster.status(paths, request)

    def cancel(self, paths: AttemptPaths, request: Request, *, force: bool = False) -> None:
        self._cluster.cancel(paths, request, force=force)

    def ask_for_stacks(self, paths: AttemptPaths, request: Request, name: str) -> None:
        self._cluster.ask_for_stacks(paths, request, name)

    def release(self, paths: AttemptPaths, request: Request) -> None:
        from ..private_cluster import remove_store

        remove_store(paths)

    def delete(self, paths: AttemptPaths, request: Request) -> None:
        from .staged import staging_of

        if not self.options.private:
            self._shared.delete(paths, request)
        if staging := staging_of(paths, request):
            staging.remove()

    def diagnose(self, spec: JobSpec) -> list[Check]:
        if not find_spec("distributed"):
            return [Check("SDK", "not installed", _INSTALL)]
        from .doctor import checks

        return list(checks(self.options))

    def discover(self, job_id: str | None) -> list[dict[str, Any]]:
        return [] if self.options.private else self._shared.discover(job_id)

    def adopt(self, paths: AttemptPaths, request: Request) -> None:
        from .staged import staging_of

        staging_of(paths, request)  # refuses a record that names another folder, which `delete` would empty
        self._shared.adopt(paths)

    @property
    def _cluster(self) -> PrivateCluster | SharedCluster:
        from ..private_cluster import PrivateCluster

        return PrivateCluster(f"{__name__}.private_main") if self.options.private else self._shared

    @cached_property
    def _shared(self) -> SharedCluster:
        from .shared import SharedCluster

        _require_sdk()
        return SharedCluster(self.options)


def _need(pool: Pool, procs: int) -> dict[str, Any]:
    gpus = pool.accelerator.gpus if pool.accelerator else 0
    return {
        "procs": max(1, procs),
        "gpus": gpus,
        "type": pool.accelerator.type if pool.accelerator else "gpu",
    }


def _require_sdk() -> None:
    if not find_spec("distributed"):
        raise Refused(f"The dask backend needs Dask. Install it: {_INSTALL}")
