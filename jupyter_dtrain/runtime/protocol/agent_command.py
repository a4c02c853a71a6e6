"""Builds the command line that starts an agent."""

from __future__ import annotations

import socket
from collections.abc import Iterator, Sequence
from pathlib import Path


def agent_command(
    python: str, bundle: Path, launch: Path, out: Path, folder: Path, node: int, *flags: str
) -> list[str]:
    """Returns the command that runs one node's agent from the bundle. `folder` is the node's own."""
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
