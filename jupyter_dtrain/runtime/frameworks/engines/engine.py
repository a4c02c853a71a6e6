"""A node's share of the job's Ray or Dask cluster, as its agent sees it: started, watched and stopped."""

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
from .engine_process import LEFT_ALONE
from .node_resources import EngineNode, ProcessResources, dask_share, ray_share

_SHARES = {"ray": ray_share, "dask": dask_share}
_WAIT_FOR_CAUSE = 5  # seconds; a worker may miss the head before word comes of why that has gone


class Engine:
    def __init__(self, launch: Launch, node: int, token: str, processes: Processes) -> None:
        self._launch, self._node, self._processes = launch, node, processes
        # Tasks can read this one, so it must not give away the agents'. A lone node may have no token.
        self.secret = hmac.new(token.encode() or os.urandom(32), b"engine", "sha256").hexdigest()
        self._running: list[tuple[ProcessResources, subprocess.Popen[bytes]]] = []
        self._left_alone_at = math.inf
        self._memory_kills = machine.out_of_memory_kills()

    def start(self, python: str, peers: Sequence[Peer], cwd: Path, env: Mapping[str, str]) -> dict[str, str]:
        """Returns the variables by which a driver finds the cluster."""
        node, folder = self._launch.nodes[self._node], self._processes.scratch / self._launch.framework
        folder.mkdir()
        cores, address = node.cores or machine.usable_cores(), peers[self._node].address
        site = EngineNode(self._node, address, peers[0], cores, node.workers, folder, self.secret, env)
        share = _SHARES[self._launch.framework](site)
        for part in share.parts:
            process = self._processes.start(
                part.member.command(python), cwd, {**env, **share.env, **part.env}
            )
            self._running.append((part, process))
        return share.env

    def has_joined(self) -> bool:
        return all(part.member.ready.exists() for part, _ in self._running)

    def failure(self) -> dict[str, Any] | None:
        ended = [
            (part, process.returncode) for part, process in self._running if process.returncode is not None
        ]
        if not ended:
            return None
        part, code = min(ended, key=lambda each: each[1] == LEFT_ALONE)
        if code == LEFT_ALONE:
            self._left_alone_at = min(self._left_alone_at, time.monotonic())
            if time.monotonic() < self._left_alone_at + _WAIT_FOR_CAUSE:
                return None
        return {
            "summary": f"node {self._node} failed: its {part.name} {_fate(code)}",
            "hint": self._hint(part),
            # Dask's and Ray's processes catch SIGTERM, and leave in good order.
            "killed": (code == 0 or killed_from_outside(code)) and not self._ran_out_of_memory(),
        }

    def terminate(self) -> None:
        """They print what they still hold. Their children are left to the reaper."""
        for _, process in self._running:
            with contextlib.suppress(OSError):
                process.terminate()

    def has_ended(self) -> bool:
        return all(process.returncode is not None for _, process in self._running)

    def _ran_out_of_memory(self) -> bool:
        return machine.out_of_memory_kills() > self._memory_kills

    def _hint(self, part: ProcessResources) -> str:
        if self._ran_out_of_memory():
            return "The node ran out of memory. Use smaller tasks, fewer --procs or more --memory."
        if not part.member.ready.exists():
            return (
                "It never joined the cluster. The log says why; if a package is missing, add it with --pip."
            )
        return "The log has its last words."


def _fate(code: int) -> str:
    if code < 0:
        return f"was killed by {signal_name(-code)}"
    return {0: "was told to stop", LEFT_ALONE: "lost its scheduler"}.get(code, f"exited with code {code}")
