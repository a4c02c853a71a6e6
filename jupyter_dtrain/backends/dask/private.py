"""Runs a job on a cluster of its own, on this machine. The controller's store is in the job's folder."""

from __future__ import annotations

import json
import subprocess
from collections.abc import Mapping
from dataclasses import replace

from ...boot import command_for
from ...locks import Lock
from ...runtime.cluster.dask.job_folder import SchedulerJobFolder
from ...runtime.output.store import PathStore
from .. import commands
from ..base import AttemptPaths, ProgressFn, Request, Status
from ..cluster import ClusterOutput, agents_variables, controller_request, pack_archive
from ..host import inheritable_variables
from .staged import claim_staging, staging_of


class PrivateCluster:
    def submit(
        self, paths: AttemptPaths, request: Request, secrets: Mapping[str, str], progress: ProgressFn
    ) -> None:
        claim_staging(paths, request)
        archive, folder = pack_archive(paths), _folder(paths)
        sent = controller_request(paths, request, staging_of(paths, request), {})
        order = json.dumps([sent, agents_variables(paths, secrets, request["staging"])])
        with _lock(paths) as lock, open(paths.private / "cluster.log", "wb") as log:
            folder.path.mkdir()
            archive.rename(folder.archive)
            subprocess.run(
                command_for(f"{__package__}.private_main", folder.path, detached=True),
                input=order.encode(),
                stdout=log,
                stderr=log,
                env=inheritable_variables(less=("DASK_SCHEDULER",)),
                pass_fds=[lock.descriptor],
                start_new_session=True,
            )

    def status(self, paths: AttemptPaths, request: Request) -> Status | None:
        folder, output = _folder(paths), ClusterOutput(paths)
        if not folder.path.exists():
            return output.status if output.begun else None
        alive = _lock(paths).held()
        if not output.update(PathStore(folder.path), controller_is_gone=not alive) or alive:
            # The job is not over until its cluster is gone.
            return (
                replace(output.status, finished=False)
                if output.begun
                else Status(activity="starting a cluster")
            )
        if output.status.finished:
            return output.status
        said = "".join((paths.private / "cluster.log").read_text(errors="replace").strip().splitlines()[-1:])
        error = (
            folder.ending().get("error") or f"the job's private cluster went down: {said or 'it was killed'}"
        )
        return Status(finished=True, error=error, interrupted=output.begun or not said)

    def cancel(self, paths: AttemptPaths, request: Request, *, force: bool = False) -> None:
        if _folder(paths).path.exists():
            commands.request_stop(PathStore(_folder(paths).path), force=force)

    def ask_for_stacks(self, paths: AttemptPaths, request: Request, name: str) -> None:
        if _folder(paths).path.exists():
            commands.request_stacks(PathStore(_folder(paths).path), paths, name)

    def delete(self, paths: AttemptPaths, request: Request) -> None:
        _folder(paths).remove()


def _folder(paths: AttemptPaths) -> SchedulerJobFolder:
    return SchedulerJobFolder(paths.private / "cluster")


def _lock(paths: AttemptPaths) -> Lock:
    return Lock(paths.private / "cluster.lock")
