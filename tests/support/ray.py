"""Starts real Ray clusters on this machine. Each node has its own session and scratch folders."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from jupyter_dtrain.runtime.frameworks.engines.engine_process import JOBS_API, RayNode
from jupyter_dtrain.runtime.system.network import ReservedPort
from jupyter_dtrain.runtime.system.reaper import kill_marked

_MARK = "TEST_RAY_NODE"
_LOOPBACK = "127.0.0.1"


@dataclass
class Machine:
    node: RayNode
    process: subprocess.Popen

    @property
    def folder(self):
        return Path(self.node.folder)

    def wait(self):
        deadline = time.monotonic() + 300
        while not self.node.ready.exists():
            assert self.process.poll() is None and time.monotonic() < deadline, (
                self.folder / "node.log"
            ).read_text()
            time.sleep(0.05)
        return self

    def kill(self):
        """Kills the node and everything that runs on it, as when a machine is lost."""
        kill_marked(f"{_MARK}={self.folder}", frozenset([self.process.pid]))
        self.process.wait()


class RayCluster:
    """Starts nodes from any thread. A node takes `env`, and `RayNode`'s options such as cpus and gpus."""

    def __init__(self, token=None, env=None, dashboard_port=None):
        self.token, self.machines = token, []
        self._env = {**os.environ, **(env or {})}
        self._ports = ReservedPort(), ReservedPort()
        self.dashboard_port = dashboard_port or self._ports[1].number
        self.url = f"http://{_LOOPBACK}:{self.dashboard_port}"
        self.folder = Path(tempfile.mkdtemp(prefix="ray", dir="/tmp"))  # short, since it holds sockets

    def start_head(self, **options):
        """Starts the head. Like `start_worker` it returns at once, so nodes can start together."""
        return self._start(
            is_head=True, dashboard_port=self.dashboard_port, dashboard_modules=JOBS_API, **options
        )

    def start_worker(self, **options):
        return self._start(**options)

    def wait(self):
        for machine in self.machines:
            machine.wait()
        return self

    def environment(self):
        """Returns the variables that a driver needs to connect."""
        return self.machines[0].node.environment(self.token)

    def stop(self):
        for machine in self.machines:
            machine.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _start(self, env=None, cpus=1, gpus=0, **options):
        folder = Path(tempfile.mkdtemp(prefix="", dir=self.folder))
        (folder / "scratch").mkdir()
        sizes = {"cpus": cpus, "gpus": gpus, "object_store_memory": 200_000_000}
        node = RayNode(str(folder), _LOOPBACK, _LOOPBACK, self._ports[0].number, **{**sizes, **options})
        variables = {
            **self._env,
            **node.environment(self.token),
            _MARK: str(folder),
            "DTRAIN_SCRATCH": str(folder / "scratch"),
            "DTRAIN_CACHE": str(folder / "cache"),
            "RAY_memory_monitor_refresh_ms": "0",  # other tests' memory is no reason to kill a worker
            "RAY_health_check_period_ms": "1000",  # a killed node is then missed after 5 s, and not 15
            "RAY_worker_niceness": "0",  # or a busy machine would starve the workers
            # An idle node would spend a tenth of a core on figures that no test reads.
            "RAY_enable_metrics_collection": "0",
            "REPORTER_UPDATE_INTERVAL_MS": "60000",
            **(env or {}),
        }
        del variables["RAY_DEDUP_LOGS"]  # keep Ray's default, as a user's cluster would
        with (folder / "node.log").open("w") as log:
            process = subprocess.Popen(
                node.command(sys.executable),
                env=variables,
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.machines.append(Machine(node, process))
        return self.machines[-1]


@contextlib.contextmanager
def ray_cluster(head, *workers, **settings):
    """Yields a running cluster. `head` and each worker are dicts of node options."""
    cluster = RayCluster(**settings)
    try:
        cluster.start_head(**head)
        for worker in workers:
            cluster.start_worker(**worker)
        yield cluster.wait()
    finally:
        cluster.stop()
