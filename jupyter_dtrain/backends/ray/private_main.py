"""A detached process that starts a private cluster, runs one job on it, and removes it.

It needs no follower for any of that, and the cluster's token never leaves it and the nodes.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ...errors import DTrainError
from ...runtime.frameworks.engines.ray_nodes import JOBS_API, RayNode
from ...runtime.protocol.launch import STOP_FILE
from ...runtime.system import reaper
from ...runtime.system.network import ReservedPort
from ..base import AttemptPaths
from ..host import inheritable_variables
from .dashboard import Dashboard
from .external_jobs import ENDED, why_failed
from .jobs import RayJobs, warn_if_unsaved
from .private import store_of

_HERE = "127.0.0.1"
_MARK = "DTRAIN_PRIVATE_CLUSTER"
_TICK = 0.1


def main() -> None:
    paths, request, secrets = pickle.load(sys.stdin.buffer)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("its keeper was stopped"))
    name, asked = request["submission_id"], False
    try:
        with _cluster(paths, request["private_cluster"]) as dashboard:
            request = {**request, "folder": str(store_of(paths).path)}
            jobs = RayJobs(dashboard)
            jobs.submit(paths, request, secrets, lambda _: _must_stop(paths) and sys.exit())
            while (job := dashboard.job(name)) and job["status"] not in ENDED and paths.private.exists():
                if not asked and (asked := _must_stop(paths)):
                    dashboard.stop(name)
                time.sleep(_TICK)
            if job:
                warn_if_unsaved(paths, job)
                sys.exit(why_failed(job) if job["status"] == "FAILED" else None)
    except DTrainError as error:
        sys.exit(str(error))


def _must_stop(paths: AttemptPaths) -> bool:
    return (store_of(paths) / STOP_FILE).exists() or not paths.private.exists()


@contextlib.contextmanager
def _cluster(paths: AttemptPaths, machines: Sequence[dict[str, Any]]) -> Iterator[Dashboard]:
    folder = Path(tempfile.mkdtemp(prefix="dtrain-", dir="/tmp"))  # short, since it holds sockets
    token, (port, dashboard_port) = os.urandom(32).hex(), (ReservedPort(), ReservedPort())
    inherited = inheritable_variables(less=("RAY_",))
    # It ends the nodes and removes their folder when its input closes, so also if this process is killed.
    watch = [sys.executable, "-I", "-S", reaper.__file__, f"{_MARK}={folder}", str(folder)]
    with subprocess.Popen(watch, stdin=subprocess.PIPE, start_new_session=True):
        started = []
        for number, machine in enumerate(machines):
            node = RayNode(
                *(str(folder / str(number)), _HERE, _HERE, port.number),
                is_head=not number,
                cpus=machine["cpus"],
                gpus=len(machine["gpus"]),
                object_store_memory=_memory() // (5 * len(machines)),
                dashboard_port=None if number else dashboard_port.number,
                dashboard_modules=JOBS_API,
            )
            own = {_MARK: str(folder), "CUDA_VISIBLE_DEVICES": ",".join(machine["gpus"])}
            started.append((node, _start(node, {**inherited, **node.environment(token), **own})))
        _await(paths, started)
        yield Dashboard(
            f"http://{_HERE}:{dashboard_port.number}", lambda: {"Authorization": f"Bearer {token}"}
        )


def _start(node: RayNode, env: dict[str, str]) -> subprocess.Popen[bytes]:
    with open(f"{node.folder}.log", "wb") as log:
        command = node.command(sys.executable)
        return subprocess.Popen(
            command,
            env=env,
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )


def _await(paths: AttemptPaths, started: Sequence[tuple[RayNode, subprocess.Popen[bytes]]]) -> None:
    while not all(node.ready.exists() for node, _ in started):
        if _must_stop(paths):
            sys.exit()
        for node, process in started:
            if process.poll() is not None:
                sys.exit(
                    f"a node did not start\n{Path(f'{node.folder}.log').read_text(errors='replace')[-1500:]}"
                )
        time.sleep(_TICK)


def _memory() -> int:
    """Ray would give each node's object store 30% of the whole machine."""
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
