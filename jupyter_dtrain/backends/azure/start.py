"""What an Azure node runs, as one file with `mounted.node`: standard library only, Python 3.9 and up."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path
from typing import Any

from ..batch.bootstrap import run_node, variables

_INFINIBAND = "/dev/infiniband"
_INSTALL_VERBS = (
    "(apt-get update && apt-get install -y --no-install-recommends libibverbs1 ibverbs-providers) >/dev/null"
    " || echo 'The image lacks libibverbs1 and ibverbs-providers, so NCCL will use TCP, and not InfiniBand.'"
)


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("--job", type=Path, required=True, help="the job's folder in mounted staging")
    parser.add_argument("--every", required=True, help="seconds between two writes of events")
    parser.add_argument("--bundle", type=Path, help="where the image has the bundle")
    parser.add_argument(
        "--store", nargs=2, action="append", default=[], help="its name in origins, and its mount"
    )
    given = parser.parse_args()
    stores = dict(given.store)
    return run_node(
        given.job,
        given.every,
        _place,
        lambda origin: _mounted(origin, stores),
        variables,
        given.bundle,
        setup=_infiniband_setup(),
    )


def _infiniband_setup() -> list[str]:
    """Returns the command that installs what NCCL needs to use this node's InfiniBand, if that is lacking."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or not os.path.isdir(_INFINIBAND):
        return []
    import ctypes.util

    return [] if ctypes.util.find_library("ibverbs") else [_INSTALL_VERBS]


def _place(nodes: list[dict[str, Any]]) -> tuple[int, str]:
    """Azure takes the job for PyTorch with one process a node, and keeps that port free on node 0."""
    return int(os.environ["NODE_RANK"]), f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"


def _mounted(origin: str, stores: dict[str, str]) -> str:
    store = "/".join(origin.split("/")[:3])
    return stores[store] + origin[len(store) :] if store in stores else origin


if __name__ == "__main__":
    sys.exit(main())
