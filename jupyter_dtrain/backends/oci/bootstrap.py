"""Extends the bootstrap for OCI. It runs on the nodes, with only Python 3.9's standard library."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from ..batch.bootstrap import Bootstrap, NodeFault

STORES = "/oci/"  # stands for oci:// in a launch file
_NODE_LIST_SECONDS = 1800


class OciBootstrap(Bootstrap):
    store_prefix = STORES

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--ranks", type=int, nargs=2, help="the first and last node of this group")
        parser.add_argument("--disk", type=Path, help="where the job's block storage is mounted")
        parser.add_argument("--needs-disk", action="store_true", help="its size was asked for")
        parser.add_argument("--python", help="continue in this interpreter")

    def prepare_machine(self) -> None:
        if python := self.args.python:
            try:
                os.execvp(python, [python, "-I", *sys.argv, "--python", ""])
            except OSError as error:
                raise NodeFault(f"a node could not run {python}: {error.strerror}. Check --python.") from None
        if self.args.disk:
            _use_block_storage(self.args.disk, self.args.needs_disk)

    def locate(self, nodes: list[dict[str, Any]]) -> tuple[int, str]:
        rank, (first, last) = os.environ.get("NODE_RANK", ""), self.args.ranks
        if not (rank.isdigit() and first <= int(rank) <= last):
            raise NodeFault(
                f"OCI gave a node the rank {rank or 'none'}, where {first} to {last} was expected. "
                "If the pools differ in shape or image, make them alike."
            )
        limit = time.monotonic() + _NODE_LIST_SECONDS
        while not (address := _leader_address()):
            if time.monotonic() > limit:
                raise NodeFault(
                    "OCI never listed the first node. It may have had no machine free: try again."
                )
            time.sleep(0.5)
        return int(rank), f"{address}:{self.args.port}"


def _use_block_storage(disk: Path, needed: bool) -> None:
    """Puts the job's folder, temporary files and caches on the block storage, and not on the boot volume."""
    scratch, cache = disk / "dtrain-tmp", disk / ".cache"
    try:
        scratch.mkdir(exist_ok=True)
    except OSError as error:
        if not needed:
            return
        raise NodeFault(
            f"a node could not write to its block storage, {disk}: {error.strerror}. "
            "--disk needs an image whose user may write there, such as root."
        ) from None
    tempfile.tempdir = os.environ["TMPDIR"] = str(scratch)
    if os.path.isdir(os.path.expanduser("~/.cache")):  # the image may have models there
        os.environ.setdefault("DTRAIN_CACHE", str(cache / "jupyter-dtrain"))
    else:
        os.environ.setdefault("XDG_CACHE_HOME", str(cache))


def _leader_address() -> str | None:
    """Returns node 0's address from OCI's list of nodes, which may still be missing, cut off or short.

    The other nodes need not be listed, since they connect to node 0.
    """
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        for node in json.loads(Path(os.environ["CLUSTER_NODES_METADATA_FILE"]).read_bytes()):
            if str(node.get("Rank")) == "0" and node.get("IPAddress"):
                return str(node["IPAddress"])
    return None
