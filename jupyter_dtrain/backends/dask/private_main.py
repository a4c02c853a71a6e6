"""Runs a private Dask cluster's scheduler, and one job on it. The workers exit if this is killed."""

from __future__ import annotations

import asyncio
import logging
import os
from collections.abc import Mapping
from dataclasses import replace

from ...errors import DTrainError
from ...runtime.cluster.dask.controller_host import run_job
from ...runtime.cluster.dask.job_folder import SchedulerJobFolder
from ...runtime.frameworks.engines.engine_process import ONE_THREAD, DaskProcess
from ...runtime.frameworks.engines.tls_identity import write_identity
from ...runtime.system.machine import usable_cores
from ...runtime.system.network import ReservedPort
from ..base import AttemptPaths, Request
from ..cluster import agents_variables, controller_request, pack_archive
from ..host import inheritable_variables
from ..private_cluster import LOOPBACK, Nodes, must_stop, serve, store_of
from .staged import staging_of

# Dask's nanny sets the same threads and hash seed. The runtime of a format 1 bundle reads the last variable.
_WORKER_VARIABLES = {**ONE_THREAD, "PYTHONHASHSEED": "6640", "DTRAIN_DASK_PRIVATE": "1"}


def main(*_: str) -> None:
    serve(lambda *job: asyncio.run(_run_cluster(*job)))


async def _run_cluster(paths: AttemptPaths, request: Request, secrets: Mapping[str, str]) -> None:
    folder, port = SchedulerJobFolder(store_of(paths).path), ReservedPort()
    identity = write_identity(folder.path / "identity.pem", os.urandom(32).hex())
    cluster = DaskProcess(str(folder.path), LOOPBACK, LOOPBACK, port.number, identity=identity)
    variables = agents_variables(paths, secrets, request["staging"])
    # The scheduler runs the job's code too, so it drops the variables that the job was not given.
    inherited = inheritable_variables(less=("DASK_SCHEDULER",))
    os.environ.clear()
    os.environ.update(inherited | cluster.environment(), DASK_TEMPORARY_DIRECTORY=cluster.folder)

    with Nodes(folder.path) as workers:
        count = len(request["needs"])
        threads = max(1, usable_cores() // count)
        for name in map(str, range(count)):
            worker = replace(cluster, folder=str(folder.path / name), name=name, threads=threads)
            workers.start(worker, {**_WORKER_VARIABLES, **os.environ})
        pack_archive(paths).rename(folder.archive)
        folder.unpack()
        scheduler = await _start_scheduler(port.number)
        while not (workers.are_ready() or must_stop(paths)):
            await asyncio.sleep(0.02)
        sent = controller_request(paths, request, staging_of(paths, request), {})
        await run_job(scheduler, folder, sent, variables)
    if error := folder.ending().get("error"):
        raise DTrainError(error)


async def _start_scheduler(port: int) -> object:
    import dask
    from distributed import Scheduler

    dask.config.set({"distributed.scheduler.http.routes": []})  # TLS would not protect its web pages
    logging.getLogger("distributed").setLevel(logging.WARNING)
    return await Scheduler(
        protocol="tls", host=LOOPBACK, port=port, dashboard=False, dashboard_address=f"{LOOPBACK}:0"
    )
