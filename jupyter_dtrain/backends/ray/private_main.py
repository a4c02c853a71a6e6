"""Starts a private Ray cluster, and runs one job on it. Only this process and the nodes hold the token."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ...errors import DTrainError
from ...runtime.frameworks.engines.engine_process import JOBS_API, RayNode
from ...runtime.system import reaper
from ...runtime.system.gpus import VISIBLE_VARIABLE
from ...runtime.system.network import ReservedPort
from ..base import AttemptPaths, Request
from ..host import inheritable_variables
from ..private_cluster import LOOPBACK, Nodes, must_stop, serve, store_of
from .dashboard import Dashboard
from .external_jobs import ENDED, why_failed
from .jobs import RayAttempt, warn_if_unsaved

_TICK = 0.1


def main(*_: str) -> None:
    serve(_run_cluster)


def _run_cluster(paths: AttemptPaths, request: Request, secrets: Mapping[str, str]) -> None:
    folder = Path(tempfile.mkdtemp(prefix="dtrain-", dir="/tmp"))  # short, since it holds sockets
    nodes, ports = Nodes(folder), (ReservedPort(), ReservedPort())
    # Ray's nodes would outlive this process if it were killed. The reaper ends them, and removes the folder.
    watch = [sys.executable, "-I", "-S", reaper.__file__, nodes.mark, str(folder)]
    with subprocess.Popen(watch, stdin=subprocess.PIPE, start_new_session=True), nodes:
        dashboard = _start(nodes, request["private_cluster"], *(each.number for each in ports))
        while not nodes.are_ready():
            if must_stop(paths):
                return
            time.sleep(_TICK)
        _run_job(dashboard, paths, {**request, "folder": str(store_of(paths).path)}, secrets)


def _start(nodes: Nodes, machines: Sequence[dict[str, Any]], port: int, dashboard_port: int) -> Dashboard:
    token, inherited = os.urandom(32).hex(), inheritable_variables(less=("RAY_",))
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for number, machine in enumerate(machines):
        node = RayNode(
            *(str(nodes.folder / str(number)), LOOPBACK, LOOPBACK, port),
            is_head=not number,
            cpus=machine["cpus"],
            gpus=len(machine["gpus"]),
            object_store_memory=memory // (5 * len(machines)),  # Ray's default: 30% of RAM per node
            dashboard_port=None if number else dashboard_port,
            dashboard_modules=JOBS_API,
        )
        gpus = {VISIBLE_VARIABLE: ",".join(machine["gpus"])}
        nodes.start(node, {**inherited, **node.environment(token), **gpus})
    return Dashboard(f"http://{LOOPBACK}:{dashboard_port}", lambda: {"Authorization": f"Bearer {token}"})


def _run_job(dashboard: Dashboard, paths: AttemptPaths, request: Request, secrets: Mapping[str, str]) -> None:
    RayAttempt(paths, request, dashboard).submit(secrets, lambda _: must_stop(paths) and sys.exit())
    name, stopping = request["submission_id"], False
    while (job := dashboard.job(name)) and job["status"] not in ENDED and paths.private.exists():
        if not stopping and (stopping := must_stop(paths)):
            dashboard.stop(name)
        time.sleep(_TICK)
    if job:
        warn_if_unsaved(paths, job)
        if job["status"] == "FAILED":
            raise DTrainError(why_failed(job))
