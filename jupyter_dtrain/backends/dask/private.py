"""A job on a cluster of its own, on this machine. Its depot is in the job's folder, and is read in place."""

from __future__ import annotations

import contextlib
import json
import subprocess
from collections.abc import Mapping
from dataclasses import replace

from ...boot import command_for
from ...locks import Lock
from ...runtime.cluster.dask.job_folder import SchedulerJobFolder
from ..base import AttemptPaths, ProgressFn, Request, Status
from ..cluster import OutputDownloader, agents_variables, pack_luggage
from ..host import inheritable_variables
from .staged import Staged


class PrivateCluster:
    def submit(
        self, paths: AttemptPaths, request: Request, secrets: Mapping[str, str], progress: ProgressFn
    ) -> None:
        Staged(request).check()
        luggage, depot = pack_luggage(paths), _depot(paths)
        order = json.dumps([paths.id, request, agents_variables(paths, secrets, request["staging"])])
        with _lock(paths) as lock, open(paths.private / "cluster.log", "wb") as log:
            depot.folder.mkdir()
            luggage.rename(depot.luggage)
            subprocess.run(
                command_for(f"{__package__}.private_main", depot.folder, detached=True),
                input=order.encode(),
                stdout=log,
                stderr=log,
                env=inheritable_variables(less=("DASK_SCHEDULER",)),
                pass_fds=[lock.descriptor],
                start_new_session=True,
            )

    def status(self, paths: AttemptPaths, request: Request) -> Status | None:
        depot, mirror = _depot(paths), OutputDownloader(paths)
        if not depot.folder.exists():
            return mirror.status if mirror.begun else None
        alive = _lock(paths).held()
        if not mirror.catch_up(depot.parcel) or alive:
            # The job is not over until its cluster is gone.
            return (
                replace(mirror.status, finished=False)
                if mirror.begun
                else Status(activity="starting a cluster")
            )
        if mirror.status.finished:
            return mirror.status
        said = "".join((paths.private / "cluster.log").read_text(errors="replace").strip().splitlines()[-1:])
        error = (
            depot.ending().get("error") or f"the job's private cluster went down: {said or 'it was killed'}"
        )
        return Status(finished=True, error=error, interrupted=mirror.begun or not said)

    def cancel(self, paths: AttemptPaths, force: bool) -> None:
        with contextlib.suppress(FileNotFoundError):
            _depot(paths).ask_to_stop(force)

    def ask_for_stacks(self, paths: AttemptPaths, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            _depot(paths).ask_for_stacks(name)

    def delete(self, paths: AttemptPaths) -> None:
        _depot(paths).remove()


def _depot(paths: AttemptPaths) -> SchedulerJobFolder:
    return SchedulerJobFolder(paths.private / "cluster")


def _lock(paths: AttemptPaths) -> Lock:
    return Lock(paths.private / "cluster.lock")
