"""Builds the command line that starts an agent, and holds the arguments that the agent reads from it."""

from __future__ import annotations

import socket
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Sync:
    """Describes how a job's files are uploaded while it runs, and not only at its end."""

    every: float  # seconds
    to: Path | None = None  # a folder of the user's that gets the files too


@dataclass(frozen=True)
class AgentArgs:
    """Holds one agent's command-line arguments. All else comes from the launch file and its peers."""

    node: int
    bundle: Path
    launch: Path
    out: Path  # the folder for events, results and artifacts
    folder: Path  # the node's private folder
    leader: tuple[str, int] | None = None  # where node 0 listens; not needed with one node
    listener: socket.socket | None = None  # node 0's socket, if the backend has opened it already
    mirror: Path | None = None  # a mounted store, to which `out` is copied
    every: float = 2  # seconds between two copies to `mirror`
    print_log: bool = False  # print the log too, for a platform's console
    sync: Sync | None = None  # used only with `mirror`
    relay: Path | None = None  # on a cluster, instead of `mirror`: the folder of a `RelayStore`


def agent_command(
    python: str, bundle: Path, launch: Path, out: Path, folder: Path, node: int, *flags: str
) -> list[str]:
    """Returns the command that runs one node's agent from the bundle. `folder` is private to the node."""
    places = ["--launch", launch, "--out", out, "--node", node, "--folder", folder]
    return [python, str(bundle / "lib"), "agent", *map(str, places), *flags]


def connected_on_loopback(commands: Sequence[list[str]]) -> Iterator[tuple[list[str], list[int]]]:
    """Yields each agent's command with node 0's address added, and the descriptors that it must inherit.

    Node 0's socket is opened here, so that no other job can take the port in between. It is closed
    when the iteration ends, so start each agent inside the loop.
    """
    if len(commands) == 1:
        yield commands[0], []
        return
    with socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN) as listener:
        leader = ["--leader", f"127.0.0.1:{listener.getsockname()[1]}"]
        yield [*commands[0], *leader, "--listener", str(listener.fileno())], [listener.fileno()]
        for command in commands[1:]:
            yield [*command, *leader], []
