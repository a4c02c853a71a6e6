"""Lets an agent start, watch and stop its node's processes of the job's Ray or Dask cluster."""

from __future__ import annotations

import contextlib
import hmac
import math
import os
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ...diagnostics.failures import killed_from_outside, signal_name
from ...protocol.launch import Launch
from ...system import machine
from ...system.processes import Processes
from ..env import Peer
from .engine_process import LOST_HEAD
from .node_resources import EngineNode, ProcessResources, dask_resources, ray_resources

_RESOURCES = {"ray": ray_resources, "dask": dask_resources}
_WAIT_FOR_CAUSE = 5  # seconds; a worker may lose the head before node 0 reports why the head died


class Engine:
    def __init__(self, launch: Launch, node: int, token: str, identity: str, processes: Processes) -> None:
        self._launch, self._node, self._identity, self._processes = launch, node, identity, processes
        # Tasks can read this secret, so it must not reveal the agents' token. A single node may have none.
        self.secret = hmac.new(token.encode() or os.urandom(32), b"engine", "sha256").hexdigest()
        self._running: list[tuple[ProcessResources, subprocess.Popen[bytes]]] = []
        self._lost_head_at = math.inf
        self._memory_kills = machine.out_of_memory_kills()

    def start(self, python: str, peers: Sequence[Peer], cwd: Path, env: Mapping[str, str]) -> dict[str, str]:
        """Starts the node's processes, and returns the variables by which a driver finds the cluster."""
        asked, folder = self._launch.nodes[self._node], self._processes.scratch / self._launch.framework
        folder.mkdir()
        cores, address = asked.cores or machine.usable_cores(), peers[self._node].address
        node = EngineNode(
            self._node, address, peers[0], cores, asked.workers, folder, self.secret, env, self._identity
        )
        resources = _RESOURCES[self._launch.framework](node)
        for each in resources.processes:
            variables = {**env, **resources.env, **each.env}
            self._running.append((each, self._processes.start(each.process.command(python), cwd, variables)))
        return resources.env

    def has_joined(self) -> bool:
        return all(each.process.ready.exists() for each, _ in self._running)

    def failure(self) -> dict[str, Any] | None:
        """Returns the fields of a failure event if one of the processes has ended."""
        ended = [(each, popen.returncode) for each, popen in self._running if popen.returncode is not None]
        if not ended:
            return None
        failed, code = min(ended, key=lambda each: each[1] == LOST_HEAD)
        if code == LOST_HEAD:
            self._lost_head_at = min(self._lost_head_at, time.monotonic())
            if time.monotonic() < self._lost_head_at + _WAIT_FOR_CAUSE:
                return None
        return {
            "summary": f"node {self._node} failed: its {failed.label} {_describe_exit(code)}",
            "hint": self._hint(failed),
            # Dask's and Ray's processes catch SIGTERM, and then exit with 0.
            "killed": (code == 0 or killed_from_outside(code)) and not self._ran_out_of_memory(),
        }

    def terminate(self) -> None:
        """Sends SIGTERM, on which the processes flush their output. The reaper kills their children."""
        for _, popen in self._running:
            with contextlib.suppress(OSError):
                popen.terminate()

    def has_ended(self) -> bool:
        return all(popen.returncode is not None for _, popen in self._running)

    def _ran_out_of_memory(self) -> bool:
        return machine.out_of_memory_kills() > self._memory_kills

    def _hint(self, failed: ProcessResources) -> str:
        if self._ran_out_of_memory():
            return "The node ran out of memory. Use smaller tasks, fewer --procs or more --memory."
        if not failed.process.ready.exists():
            return (
                "It never joined the cluster. The log says why; if a package is missing, add it with --pip."
            )
        return "The log has its last output."


def _describe_exit(code: int) -> str:
    if code < 0:
        return f"was killed by {signal_name(-code)}"
    return {0: "was told to stop", LOST_HEAD: "lost its scheduler"}.get(code, f"exited with code {code}")
