"""Runs a job on the workers of a Dask cluster: an existing one, or a private one on this machine."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ...errors import Refused
from ...runtime.protocol.launch import Source
from ...spec import JobSpec, Pool
from ..base import AttemptPaths, Check, LazyBackend, NodePython, PlanInput, PlanNotes, Request, Sdk
from .options import DaskOptions

if TYPE_CHECKING:
    from .connection import Connection
    from .staged import DaskAttempt

_MOST_PRIVATE_WORKERS = 64


class DaskBackend(LazyBackend[DaskOptions]):
    name = "dask"
    sdk = Sdk("Dask", "distributed", ("distributed",), 'pip install "jupyter-dtrain[dask]"')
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
        super().plan_notes(plan_input)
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

    def open_attempt(self, paths: AttemptPaths, request: Request) -> DaskAttempt:
        from .staged import PrivateDaskAttempt

        if self.options.private:
            return PrivateDaskAttempt(paths, request, f"{__name__}.private_main")
        from .shared import SharedAttempt

        return SharedAttempt(paths, request, self._scheduler)

    def checks(self, spec: JobSpec) -> Iterable[Check]:
        from .doctor import checks

        return checks(self.options)

    def discover(self, job_id: str | None) -> list[dict[str, Any]]:
        return [] if self.options.private else list(self._scheduler.call("jobs", job_id))

    @cached_property
    def _scheduler(self) -> Connection:
        from .connection import Connection

        self.require_sdk()
        return Connection(self.options)


def _need(pool: Pool, procs: int) -> dict[str, Any]:
    gpus = pool.accelerator.gpus if pool.accelerator else 0
    return {
        "procs": max(1, procs),
        "gpus": gpus,
        "type": pool.accelerator.type if pool.accelerator else "gpu",
    }
