"""Finds a Python's `mpiexec`, and builds the command and settings for Open MPI or for MPICH's Hydra."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from ipaddress import IPv4Address

LAUNCHER_VARIABLE = "DTRAIN_MPIEXEC"
REMOTE_SHELL = "dtrain-rsh"  # found by PATH, since Open MPI would split a path at its spaces

_FIRST_ALIAS = IPv4Address("127.77.0.0")
_INSTALL = (
    "Install Open MPI or MPICH (apt-get install openmpi-bin, or conda install mpich), on a remote node by "
    f"--image or --setup. For one that is not on PATH, give --env {LAUNCHER_VARIABLE}=PATH."
)


class NoLauncher(Exception):
    """Raised when there is no usable `mpiexec`. Its arguments are the problem and a hint."""


@dataclass(frozen=True)
class LaunchContext:
    node: int
    address: str
    interface: str | None
    scratch: str
    oversubscribed: bool  # the node's machine has more ranks than cores


@dataclass(frozen=True)
class Launcher(ABC):
    path: str

    @abstractmethod
    def command(self, procs: Sequence[int], context: LaunchContext) -> list[str]:
        """Returns node 0's command, without the program to run. `procs` has each node's number of ranks."""

    @abstractmethod
    def settings(self, context: LaunchContext, env: Mapping[str, str]) -> dict[str, str]:
        """Returns the default variables of a node's daemon and ranks."""


class OpenMpi(Launcher):
    def command(self, procs: Sequence[int], context: LaunchContext) -> list[str]:
        return [
            *(self.path, "--allow-run-as-root", "--leave-session-attached"),
            *("--host", _hosts(procs), "-n", str(sum(procs)), "--map-by", "slot", "--bind-to", "none"),
            *("--mca", "plm_rsh_agent", REMOTE_SHELL, "--mca", "plm_rsh_no_tree_spawn", "1"),
            *("--mca", "plm_rsh_pass_environ_mca_params", "0"),  # each node has its own MCA settings
            *("--wdir", "/"),
        ]

    def settings(self, context: LaunchContext, env: Mapping[str, str]) -> dict[str, str]:
        # Shared memory is named by host and local rank, which would clash between nodes on one machine.
        values = dict.fromkeys(("btl_vader_backing_directory", "btl_sm_backing_directory"), context.scratch)
        if context.oversubscribed:
            values["mpi_yield_when_idle"] = "1"
        for layer in ("oob", "btl"):
            if context.interface and f"OMPI_MCA_{layer}_tcp_if_exclude" not in env:
                values[f"{layer}_tcp_if_include"] = context.interface
        # Without a name of its own, a node on node 0's machine would take node 0's ranks for its own.
        own_name = {"PMIX_HOSTNAME": _host(context.node)} if context.node else {}
        return {**{f"OMPI_MCA_{name}": value for name, value in values.items()}, **own_name}


class Hydra(Launcher):
    def command(self, procs: Sequence[int], context: LaunchContext) -> list[str]:
        return [
            *(self.path, "-hosts", _hosts(procs), "-n", str(sum(procs)), "-localhost", context.address),
            *("-launcher", "rsh", "-launcher-exec", REMOTE_SHELL),
            "-genvnone",  # each node has its own variables, and secrets stay off the network
            *("-wdir", "/"),
        ]

    def settings(self, context: LaunchContext, env: Mapping[str, str]) -> dict[str, str]:
        interface = {"FI_TCP_IFACE": context.interface, "FI_SOCKETS_IFACE": context.interface}
        values = {"MPIR_CVAR_CH3_INTERFACE_HOSTNAME": context.address, **interface}
        if not context.address.startswith("127.") and not os.path.exists("/dev/infiniband"):
            values["UCX_NET_DEVICES"] = context.interface  # UCX would try loopback and bridges too
        return {name: value for name, value in values.items() if value}


def find_launcher(python: str, env: Mapping[str, str]) -> Launcher:
    """Returns the launcher, preferring one beside `python`, since it must match the ranks' MPI library."""
    folders = os.pathsep.join([os.path.dirname(python), env.get("PATH", os.defpath)])
    names = [env[LAUNCHER_VARIABLE]] if env.get(LAUNCHER_VARIABLE) else ["mpiexec", "mpirun"]
    path = next(filter(None, (shutil.which(name, path=folders) for name in names)), None)
    if not path:
        raise NoLauncher(f"MPI needs {names[0]}, which is neither beside {python} nor on PATH", _INSTALL)
    try:
        result = subprocess.run(
            [path, "--version"], env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=60
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise NoLauncher(f"{path} does not run: {error}", _INSTALL) from None
    output = (result.stdout + result.stderr).decode(errors="replace").strip()
    if re.search("Open ?(MPI|RTE)", output):
        return OpenMpi(path)
    if "HYDRA" in output:
        return Hydra(path)
    version = output.partition("\n")[0]
    raise NoLauncher(f"{path} is neither Open MPI's nor MPICH's: its --version says {version!r}", _INSTALL)


def node_of(host: str) -> int:
    return int(IPv4Address(host)) - int(_FIRST_ALIAS)


def _host(node: int) -> str:
    """Returns a node's alias for MPI, never connected to. Nodes may share an address, and names need DNS."""
    return str(_FIRST_ALIAS + node) if node else "localhost"


def _hosts(procs: Sequence[int]) -> str:
    return ",".join(f"{_host(node)}:{count}" for node, count in enumerate(procs))
