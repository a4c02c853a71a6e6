"""Runs a job on any Ray cluster, through its Jobs API, or on a private one on this machine."""

from __future__ import annotations

import functools
import os
import sys
import time
from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from ...errors import Refused
from ...runtime.protocol.launch import Source
from ...spec import JobSpec, Pool
from ...storage.hosts import is_loopback
from ..base import AttemptPaths, Check, LazyBackend, NodeLayout, NodePython, PlanInput, PlanNotes, Request
from . import request as requests
from .options import SECONDS_TO_SAVE, RayOptions

if TYPE_CHECKING:
    from ..cluster import ClusterAttempt
    from .dashboard import Dashboard

INSTALL = "pip install 'jupyter-dtrain[ray]'"
_QUICKEST_POLL = 0.05


class RayBackend(LazyBackend[RayOptions]):
    name = "ray"
    Options = RayOptions
    supported_flags = frozenset({"accelerator", "cpus", "memory", "staging"})
    engine = "ray"
    audience = ("address",)
    stops_by_itself = True
    seconds_to_save = SECONDS_TO_SAVE

    def __init__(self, options: RayOptions) -> None:
        super().__init__(options)
        self._created = time.monotonic()

    @property
    def poll_seconds(self) -> float:  # type: ignore[override]
        """Returns a poll interval that grows with the job's age, so a short job is barely delayed."""
        return min(self.options.poll, max(_QUICKEST_POLL, (time.monotonic() - self._created) / 40))

    def fill_in(self, spec: JobSpec, pools: Sequence[Pool]) -> tuple[Pool, ...]:
        problems = [
            f"--accelerator {pool.accelerator}: only GPUs are reserved here. TPUs run on --backend vertex."
            for pool in pools
            if pool.accelerator and pool.accelerator.type.startswith("TPU")
        ]
        for flag, path in (("--ca", self.options.ca), ("--token-file", self.options.token_file)):
            if path and not self.options.address:
                problems.append(f"{flag} is for an existing cluster. Name that with --address.")
            elif path and not os.path.isfile(path):
                problems.append(f"{flag} {path}: no such file.")
        Refused.raise_for(problems)
        return tuple(pools)

    def layout(self, pools: Sequence[Pool], framework: str) -> NodeLayout:
        return requests.with_cores(super().layout(pools, framework), pools)

    def python(self, spec: JobSpec, pools: Sequence[Pool], framework: str) -> NodePython:
        if self.options.address:
            return NodePython(keep=("ray",))
        return NodePython(interpreter=sys.executable, is_kernels=True, keep=("ray",))

    def place_data(self, path: str, source: str, mount: bool) -> Source:
        from ..cluster import place_data

        here = super().place_data(path, source, mount)
        return place_data(here) if self.options.address else here

    def plan(self, paths: AttemptPaths, plan_input: PlanInput) -> Request:
        if self.options.address:
            return {
                "address": self.options.address,
                **requests.build(
                    paths.id, plan_input, self.options.start_timeout, off_head=self.options.spare_head
                ),
            }
        if not (plan_input.dry_run or find_spec("ray")):
            raise Refused(f"A private cluster needs Ray: {INSTALL}\nOr name an existing one with --address.")
        machines = requests.private_nodes(plan_input.pools)
        request = requests.build(paths.id, plan_input, self.options.start_timeout)
        nodes = [{key: each[key] for key in each.keys() & {"CPU", "GPU"}} for each in request["nodes"]]
        return {"private_cluster": machines, **request, "nodes": nodes}

    def plan_notes(self, plan_input: PlanInput) -> PlanNotes:
        address, notes, warnings = self.options.address, [], []
        if not address:
            notes.append("With no --address, the job gets a private Ray cluster on this machine.")
            if os.environ.get("RAY_ADDRESS"):
                warnings.append("RAY_ADDRESS is set, but is not used. Name a cluster with --address.")
        else:
            notes += requests.notes_on_shape(plan_input)
        confidential = self.options.token or self.options.token_file or plan_input.launch.masked_names
        if address and address.startswith("http:") and confidential and not is_loopback(address):
            warnings.append(f"{address} is plain HTTP, so tokens and secrets go there unencrypted.")
        return PlanNotes(tuple(notes), tuple(warnings))

    def open_attempt(self, paths: AttemptPaths, request: Request) -> ClusterAttempt:
        if not self.options.address:
            from ..private_cluster import PrivateAttempt

            return PrivateAttempt(paths, request, f"{__name__}.private_main")
        from .jobs import RayAttempt

        return RayAttempt(paths, request, self._dashboard)

    def checks(self, spec: JobSpec) -> Iterable[Check]:
        from . import doctor

        return doctor.checks(self._dashboard) if self.options.address else [doctor.private_cluster(INSTALL)]

    def discover(self, job_id: str | None) -> list[dict[str, Any]]:
        if not self.options.address:
            return []
        from .jobs import discover

        return discover(self._dashboard, job_id)

    @functools.cached_property
    def _dashboard(self) -> Dashboard:
        from .dashboard import Dashboard

        assert self.options.address
        return Dashboard(self.options.address, self.options.headers, self.options.ca or True)
