"""Holds what a backend tells one agent on its command line."""

from __future__ import annotations

import socket
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Sync:
    """Describes how a job's files are uploaded while it runs, and not only at its end."""

    every: float  # seconds
    to: Path | None = None  # a folder of the user's that gets them too


@dataclass(frozen=True)
class AgentArgs:
    """Holds where one agent works. It learns everything else from the launch file and its peers."""

    node: int
    bundle: Path
    launch: Path
    out: Path  # events, results and artifacts
    folder: Path  # the node's own
    leader: tuple[str, int] | None = None  # where node 0 listens; not needed with one node
    listener: socket.socket | None = None  # for node 0, if the backend has opened it already
    mirror: Path | None = None  # a mounted store, to which `out` is copied
    every: float = 2  # seconds between two such copies
    print_log: bool = False  # print the log too, for a platform's console
    sync: Sync | None = None  # with `mirror`
    relay: Path | None = None  # on a cluster, instead of `mirror`: the folder of a `RelayStore`
