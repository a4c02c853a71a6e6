"""Tells the ranks of a distributed job which of them see the same files."""

from __future__ import annotations

import json
import os
import re
import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from .launch import Launch

DISKS_VARIABLE = "DTRAIN_DISKS"

_NETWORK_DISK = re.compile(
    r"nfs4?|cifs|smb3|lustre|gpfs|ceph|beegfs|glusterfs|panfs|wekafs|fuse(\.(?!.*(overlay|squash|lxcfs)).*)?"
)


class Disks(NamedTuple):
    nodes: dict[int, Path]  # for each rank on this machine, its node's folder
    mounts: tuple[str, ...]  # the network disks of all nodes, each with a final slash

    @classmethod
    def of_this_rank(cls) -> Disks:
        nodes, mounts = json.loads(os.environ[DISKS_VARIABLE])
        return cls(
            {rank: Path(folder) for folder, first, end in nodes for rank in range(first, end)}, (*mounts,)
        )


def describe_node(folder: Path, scratch: Path) -> dict[str, Any]:
    """Returns what a node tells the others. Its `scratch` folder has a name that no other machine has."""
    paths = {"folder": os.path.realpath(folder), "scratch": str(scratch)}
    return {"host": socket.gethostname(), "mounts": _network_mounts(), **paths}


def variables(launch: Launch, described: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    """Returns the variable for this node's ranks, given every node's description."""
    nodes = [
        (each["folder"], launch.ranks_of(node).start, launch.ranks_of(node).stop)
        for node, each in enumerate(described)
        if each["host"] == socket.gethostname()
        and all(map(os.path.exists, (each["folder"], each["scratch"])))
    ]
    return {
        DISKS_VARIABLE: json.dumps([nodes, sorted({path for each in described for path in each["mounts"]})])
    }


def _network_mounts() -> list[str]:
    with suppress(OSError):  # only Linux has the table
        rows = map(str.split, Path("/proc/mounts").read_text(errors="replace").splitlines())
        return [row[1].replace(r"\040", " ") + "/" for row in rows if _NETWORK_DISK.fullmatch(row[2])]
    return []
