"""What an OCI node runs, as one file with `mounted.node`: standard library only, Python 3.9 and up."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import re
import sys
import tempfile
import time
from pathlib import Path

from ..batch.bootstrap import FAULT, removing_secrets_on_fault, run_node, variables

STORES = "/oci/"  # stands for oci:// in a launch file
IN_STORE = re.compile(rf"{STORES}([^/]+@[^/]+)")
LAST_WORDS = "fault"  # in the job's folder, since a job need not have a log
_NODE_LIST_SECONDS = 1800


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("--job", type=Path, required=True, help="the job's folder in the mounted bucket")
    parser.add_argument("--every", required=True, help="seconds between two writes of events")
    parser.add_argument("--sync-every", required=True, help="and between two of files")
    parser.add_argument("--sync-to", help="a second place for the files")
    parser.add_argument("--store", nargs=2, action="append", default=[], help="a bucket, and its mount")
    parser.add_argument("--port", type=int, help="where node 0 listens")
    parser.add_argument("--ranks", type=int, nargs=2, help="the first and last node of this group")
    parser.add_argument("--bundle", type=Path, help="where the image has the bundle")
    parser.add_argument("--disk", type=Path, help="where the job's block storage is mounted")
    parser.add_argument("--needs-disk", action="store_true", help="its size was asked for")
    parser.add_argument("--python", help="go on in this interpreter")
    given = parser.parse_args()

    def mounted(origin: str) -> str:
        found = IN_STORE.match(origin)
        return str(dict(given.store)[found[1]] + origin[found.end() :]) if found else origin

    sync = [
        "--sync-every",
        given.sync_every,
        *(["--sync-to", mounted(given.sync_to)] if given.sync_to else []),
    ]
    try:
        with removing_secrets_on_fault(given.job):
            if given.python:
                _go_on_in(given.python)
            if given.disk:
                _work_on(given.disk, given.needs_disk)
        return run_node(
            given.job, given.every, lambda _: _place(given), mounted, variables, given.bundle, sync
        )
    except SystemExit as end:
        with contextlib.suppress(OSError):
            if isinstance(end.code, str):
                (given.job / LAST_WORDS).write_text(end.code, encoding="utf-8")
        raise


def _go_on_in(python: str) -> None:
    try:
        os.execvp(python, [python, "-I", *sys.argv, "--python", ""])
    except OSError as error:
        sys.exit(f"{FAULT}a node could not run {python}: {error.strerror}. Check --python.")


def _work_on(disk: Path, needed: bool) -> None:
    """Puts the job's folder, temporary files and caches on the block storage, and not on the boot volume."""
    scratch, cache = disk / "dtrain-tmp", disk / ".cache"
    try:
        scratch.mkdir(exist_ok=True)
    except OSError as error:
        if not needed:
            return
        sys.exit(
            f"{FAULT}a node could not write to its block storage, {disk}: {error.strerror}. "
            "--disk needs an image whose user may write there, such as root."
        )
    tempfile.tempdir = os.environ["TMPDIR"] = str(scratch)
    if os.path.isdir(os.path.expanduser("~/.cache")):  # the image may have models there
        os.environ.setdefault("DTRAIN_CACHE", str(cache / "jupyter-dtrain"))
    else:
        os.environ.setdefault("XDG_CACHE_HOME", str(cache))


def _place(given: argparse.Namespace) -> tuple[int, str]:
    rank, (first, last) = os.environ.get("NODE_RANK", ""), given.ranks
    if not (rank.isdigit() and first <= int(rank) <= last):
        sys.exit(
            f"{FAULT}OCI gave a node the rank {rank or 'none'}, where {first} to {last} was expected. "
            "If the pools differ in shape or image, make them alike."
        )
    limit = time.monotonic() + _NODE_LIST_SECONDS
    while not (address := _first_nodes_address()):
        if time.monotonic() > limit:
            sys.exit(f"{FAULT}OCI never listed the first node. It may have had no machine free: try again.")
        time.sleep(0.5)
    return int(rank), f"{address}:{given.port}"


def _first_nodes_address() -> str | None:
    """The list may be missing, cut off or short. The other nodes need not be in it: they call this one."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        for node in json.loads(Path(os.environ["CLUSTER_NODES_METADATA_FILE"]).read_bytes()):
            if str(node.get("Rank")) == "0" and node.get("IPAddress"):
                return str(node["IPAddress"])
    return None


if __name__ == "__main__":
    sys.exit(main())
