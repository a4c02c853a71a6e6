"""A job on a private cluster. `keeper` owns that cluster, and the two sides meet in the job's own folder."""

from __future__ import annotations

import math
import pickle
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ...boot import command_for
from ...errors import Refused
from ...locks import Lock
from ...runtime.output.store import PathStore
from ...runtime.protocol.launch import STOP_FILE
from ...runtime.system.machine import usable_cores
from ...spec import Pool
from ...wording import counted
from .. import cluster, commands, migration
from ..base import AttemptPaths, ProgressFn, Request, Status
from ..host import visible_gpus
from .request import needs_of

MOST_NODES = 16


def machines_for(pools: Sequence[Pool]) -> list[dict[str, Any]]:
    """They share this machine's cores and GPUs."""
    nodes = needs_of(pools)
    if len(nodes) > MOST_NODES:
        raise Refused(f"A private cluster has at most {MOST_NODES} nodes. Name a real one with --address.")
    wanted = sum(node.get("GPU", 0) for node in nodes)
    if wanted > len(gpus := visible_gpus() if wanted else []):
        raise Refused(
            f"--accelerator: the job needs {counted(wanted, 'GPU')}, and this machine has {len(gpus)}.\n"
            "Name a cluster with --address, or try the job on the CPU with --backend local."
        )
    share, procs = usable_cores() // len(nodes), [pool.procs for pool in pools for _ in range(pool.replicas)]
    return [
        {
            "cpus": math.ceil(node.get("CPU") or max(1, share, count or 1)),
            "gpus": [gpus.pop(0) for _ in range(node.get("GPU", 0))],
        }
        for node, count in zip(nodes, procs, strict=True)
    ]


class PrivateJobs:
    def submit(
        self, paths: AttemptPaths, request: Request, secrets: Mapping[str, str], progress: ProgressFn
    ) -> None:
        migration.upgrade_runtime(paths)
        store_of(paths).path.mkdir(parents=True, exist_ok=True)
        # The keeper inherits the lock, so that any later follower can tell whether it lives.
        with _lock(paths) as lock, open(paths.private / "keeper.log", "wb") as log:
            subprocess.run(
                command_for(f"{__package__}.private_main", detached=True),
                input=pickle.dumps((paths, request, dict(secrets))),
                stdout=log,
                stderr=log,
                pass_fds=[lock.descriptor],
                start_new_session=True,
            )

    def status(self, paths: AttemptPaths, request: Request) -> Status | None:
        if not _lock(paths).path.exists():
            return None
        alive, output, store = _lock(paths).held(), cluster.ClusterOutput(paths), store_of(paths)
        complete = output.update(store, controller_is_gone=not alive)
        if not output.begun and alive:
            return Status(activity="starting a private cluster")
        if alive or not complete:
            return replace(output.status, finished=False)
        if output.status.finished:
            shutil.rmtree(paths.private / "cluster", ignore_errors=True)
            return output.status
        if (store / STOP_FILE).exists():
            return Status(finished=True, cancelled=True)
        said = (paths.private / "keeper.log").read_text(errors="replace").strip()[-2000:]
        error = f"the private cluster failed: {said or 'its keeper was killed'}"
        return Status(finished=True, error=error, interrupted=output.begun or not said)

    def cancel(self, paths: AttemptPaths, request: Request, *, force: bool = False) -> None:
        commands.request_stop(store_of(paths), force=force)

    def ask_for_stacks(self, paths: AttemptPaths, request: Request, name: str) -> None:
        commands.request_stacks(store_of(paths), paths, name)

    def delete(self, paths: AttemptPaths, request: Request) -> None:
        from .jobs import StagedJobs

        StagedJobs().delete(paths, request)


def store_of(paths: AttemptPaths) -> PathStore:
    """Returns the controller's folder. Format 1 has its commands and its output in `private` itself."""
    return PathStore(paths.private if migration.is_format_1(paths) else paths.private / "cluster")


def _lock(paths: AttemptPaths) -> Lock:
    return Lock(paths.private / "keeper.lock")
