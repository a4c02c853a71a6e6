"""The process that is a private cluster's scheduler. It runs one job and ends with it, follower or not."""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO

from ...runtime.cluster.dask.controller_host import run_job
from ...runtime.cluster.dask.job_folder import SchedulerJobFolder
from ...runtime.cluster.dask.worker_service import PRIVATE_VARIABLE
from ...runtime.frameworks.engines.dask_nodes import ONE_THREAD, DaskProcess
from ...runtime.frameworks.engines.tls_identity import write_identity
from ...runtime.system.machine import usable_cores
from ...runtime.system.network import ReservedPort
from ...runtime.system.reaper import kill_marked
from ..base import Request

_LOOPBACK = "127.0.0.1"


def main(folder: str) -> None:
    request, env = json.load(sys.stdin)
    job_folder, port = SchedulerJobFolder(Path(folder)), ReservedPort()
    identity = write_identity(job_folder.path / "identity.pem", os.urandom(32).hex())
    cluster = DaskProcess(folder, _LOOPBACK, _LOOPBACK, port.number, identity=identity)
    os.environ.update(cluster.environment(), DASK_TEMPORARY_DIRECTORY=folder)
    job_folder.unpack()
    # The workers' log has no name, since nothing masks the secrets that a task's child may print.
    with (
        tempfile.TemporaryFile() as log,
        _workers(cluster, len(request["needs"]), request["id"], log) as workers,
    ):
        if not asyncio.run(_schedule(cluster, workers, job_folder, request, env)):
            log.seek(0)
            said = log.read().decode(errors="replace").strip().rpartition("\n")[2]
            sys.exit(f"a worker could not start: {said or 'it was killed'}")


@contextlib.contextmanager
def _workers(
    cluster: DaskProcess, count: int, job_id: str, log: IO[bytes]
) -> Iterator[list[subprocess.Popen[bytes]]]:
    """Each also ends by itself once it has lost the scheduler."""
    threads = max(1, usable_cores() // count)
    members = [
        replace(cluster, folder=f"{cluster.folder}/{n}", name=str(n), threads=threads) for n in range(count)
    ]
    env = {**ONE_THREAD, "PYTHONHASHSEED": "6640", **os.environ, PRIVATE_VARIABLE: job_id}
    workers = [
        subprocess.Popen(member.command(sys.executable), env=env, stdout=log, stderr=log)
        for member in members
    ]
    try:
        yield workers
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
        kill_marked(f"{PRIVATE_VARIABLE}={job_id}")  # whatever the tasks have started


async def _schedule(
    cluster: DaskProcess,
    workers: list[subprocess.Popen[bytes]],
    job_folder: SchedulerJobFolder,
    request: Request,
    env: dict[str, str],
) -> bool:
    """False if a worker could not start."""
    import dask
    from distributed import Scheduler

    dask.config.set({"distributed.scheduler.http.routes": []})  # its web pages would ask for no certificate
    logging.getLogger("distributed").setLevel(logging.WARNING)
    place = {"host": _LOOPBACK, "port": cluster.port, "dashboard_address": f"{_LOOPBACK}:0"}
    scheduler = await Scheduler(protocol="tls", dashboard=False, **place)
    while len(scheduler.workers) < len(workers) and not job_folder.stop.exists():
        if any(worker.poll() is not None for worker in workers):
            return False
        await asyncio.sleep(0.02)
    await run_job(scheduler, job_folder, request, env)
    return True
