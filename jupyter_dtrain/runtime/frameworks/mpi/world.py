"""Runs in the agent: starts `mpiexec` or the node's MPI daemon, and takes the ranks' slots from shims."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import shlex
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...protocol.agent_args import AgentArgs
from ...protocol.events import SECONDARY
from ...protocol.launch import Launch
from ...system import machine
from ...system.network import interface_of
from ...system.peer_connection import PeerConnection
from ...system.processes import Processes, accept_forever, in_background
from ..env import Peer
from . import shim
from .launchers import REMOTE_SHELL, LaunchContext, Launcher, node_of

ENDED_BY_MPI = "MPI ended the job, as it does when a rank aborts, or leaves without finalising"

_SHIM_VARIABLE = "DTRAIN_SHIM"  # the shim's command, which differs from node to node
# Variables left by an MPI that the kernel initialised, or by a scheduler whose allocation is not the job's.
_FOREIGN = re.compile(
    r"PMI_\w+|PMIX_(?!MCA_)\w+|OMPI_(COMM_WORLD|APP_CTX|MCA_(ess|pmix|orte_(ess|hnp|launch|precondition)))\w*"
    r"|SLURM_\w+|PBS_(JOBID|NODEFILE|ENVIRONMENT)|LSB_\w+|PE_HOSTFILE"
)
_SHIMS_OWN = ("PATH", "PWD", "OLDPWD", "SHLVL", "_", "LC_CTYPE")


@dataclass(frozen=True)
class MpiSlot:
    """Holds what the launcher gave one shim, with which the real rank joins MPI in the shim's place."""

    env: Mapping[str, str]
    descriptors: Sequence[int]
    release: Callable[[], None]  # lets the shim exit with 0, once the rank has succeeded
    revoked: threading.Event  # set when the shim is gone, so that the launcher takes the rank for dead


class MpiWorld:
    def __init__(
        self,
        launch: Launch,
        args: AgentArgs,
        launcher: Launcher,
        processes: Processes,
        coordinator: PeerConnection,
    ) -> None:
        self._launch, self._args, self._launcher, self._processes = launch, args, launcher, processes
        self._coordinator = coordinator
        self._process: subprocess.Popen[bytes] | None = None
        self._env: dict[str, str] = {}
        self._settings: dict[str, str] = {}
        self._failure_reported = False
        # The shims' connections, kept open since a shim's exit would look like a failure.
        self._held: list[socket.socket] = []
        self.slots: dict[int, MpiSlot] = {}  # by rank
        self._address = str(processes.scratch / "shims")
        self._listener = socket.create_server(self._address, family=socket.AF_UNIX, backlog=socket.SOMAXCONN)

    def start(self, peers: Sequence[Peer], env: Mapping[str, str], daemon: str | None) -> dict[str, str]:
        """Starts the `daemon` command that node 0 sent, or else `mpiexec`. Returns the ranks' variables."""
        context = self._context(peers)
        env = {name: value for name, value in env.items() if not _FOREIGN.fullmatch(name)}
        defaults = self._launcher.settings(context, env)
        self._settings = {name: env.get(name, value) for name, value in defaults.items()}
        call = shlex.join([sys.executable, "-I", "-S", shim.__file__, self._address])
        self._env = {
            **env,
            **self._settings,
            "PATH": os.pathsep.join([str(self._write_remote_shell(call)), env["PATH"]]),
            "TMPDIR": context.scratch,
            _SHIM_VARIABLE: f"exec {call} rank",
        }
        command = ["/bin/sh", "-c", daemon or f'eval "${_SHIM_VARIABLE}"']
        if not daemon:
            command[:0] = self._launcher.command([node.procs for node in self._launch.nodes], context)
        in_background(accept_forever, self._listener, self._serve)
        self._process = self._processes.start(command, Path(context.scratch), self._env)
        return env

    def has_all_slots(self) -> bool:
        return self.slots.keys() == set(self._launch.ranks_of(self._args.node))

    def failure(self) -> dict[str, Any] | None:
        """Returns the fields of a failure event if the launcher has failed, on one call only.

        Once ranks have run, the failure is secondary, and only `mpiexec` counts, as its daemons end with it.
        """
        code = self._process.returncode if self._process else None
        ran, node = self.has_all_slots(), self._args.node
        if code is None or self._failure_reported or (ran and (code == 0 or node)):
            return None
        self._failure_reported = True
        who = f"MPI's daemon on node {node}" if node else self._launcher.path
        reason = f"{who} exited with code {code}"
        summary = f"{ENDED_BY_MPI}: {reason}" if ran else reason
        return {"summary": summary, "hint": "What it printed is in the log.", SECONDARY: ran}

    def release(self) -> None:
        """Lets all shims exit, once all ranks have succeeded. Hydra waits for its remote shells."""
        for connection in self._held:
            _release(connection)

    def has_ended(self) -> bool:
        return not self._process or self._process.returncode is not None

    def mute(self) -> None:
        """Stops logging the launcher, which complains at length when it is killed with a stopped job."""
        if self._process:
            self._processes.muted.add(self._process)

    def _context(self, peers: Sequence[Peer]) -> LaunchContext:
        address, scratch = peers[self._args.node].address, self._processes.scratch / "mpi"
        scratch.mkdir()
        here = sum(node.procs for node, peer in zip(self._launch.nodes, peers) if peer.address == address)
        oversubscribed = here > machine.usable_cores()
        return LaunchContext(self._args.node, address, interface_of(address), str(scratch), oversubscribed)

    def _write_remote_shell(self, call: str) -> Path:
        """Writes the script that stands in for ssh, and returns its folder."""
        script = self._args.folder / "mpi" / REMOTE_SHELL
        script.parent.mkdir(exist_ok=True)
        script.write_text(f'#!/bin/sh\nexec {call} shell "$@"\n')
        script.chmod(0o700)
        return script.parent

    def _serve(self, connection: socket.socket) -> None:
        self._held.append(connection)
        descriptors = socket.recv_fds(connection, 1, 1)[1]
        with connection.makefile("rb") as stream:
            request = json.loads(stream.readline())
        if request["role"] == "shell":
            host, *words = request["arguments"]
            self._coordinator.send("daemon", node=node_of(host), command=" ".join(words))
            return
        added = {
            name: value
            for name, value in request["env"].items()
            if self._env.get(name) != value and name not in _SHIMS_OWN
        }
        added.update(self._settings)  # Open MPI has replaced this node's settings with node 0's
        if descriptors:
            added[shim.PMI_FD_VARIABLE] = str(descriptors[0])
        rank = int(added.get("OMPI_COMM_WORLD_RANK") or added["PMI_RANK"])
        slot = MpiSlot(added, descriptors, functools.partial(_release, connection), threading.Event())
        self.slots[rank] = slot
        with contextlib.suppress(OSError):
            connection.recv(1)  # returns when the shim is gone
        slot.revoked.set()


def _release(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.sendall(b"\n")
