"""Makes the job's folder on a Ray head usable as a store from outside the cluster.

The dashboard serves the folder's files without their sizes, so the controller keeps an index. The dashboard
can't write there, so a command travels as a GCS package, which the controller writes into the folder.
"""

from __future__ import annotations

import base64
import contextlib
import json
import threading
import time
from pathlib import Path

from ...output.store import PathStore
from ...protocol.launch import CHECKPOINTS, STACK_REQUESTS
from .gcs import read_package

INDEX = "index.json"  # by name: the size, and the content in base64 or null

_LARGEST_INLINE, _MOST_INLINE = 32 << 10, 64 << 20  # bytes of one file, and of all
_SECONDS_OF_QUIET = 2  # so that a short job never pays for the import of Ray
_SECONDS_A_POLL = 0.3
_indexing = threading.Lock()


def write_index(folder: Path, *, final: bool = False) -> None:
    """Writes an index of all output but events. A `final` index embeds small files, to save requests."""
    with _indexing:
        store, index, room = PathStore(folder), {}, _MOST_INLINE * final
        for top in ("results", "artifacts", CHECKPOINTS):
            for name, size in (store / top).sizes().items():
                is_inline = final and size <= min(room, _LARGEST_INLINE)
                content = base64.b64encode((store / top / name).read()).decode() if is_inline else None
                index[f"{top}/{name}"], room = [size, content], room - size * is_inline
        (store / INDEX).write(json.dumps(index).encode())


def command_package(job_id: str, command: str) -> str:
    """Returns the name of the GCS package for a kind of command. `cleanup` finds it by its prefix."""
    return f"_ray_pkg_dtrain{job_id}{command.partition('/')[0]}.zip"


def receive_stack_requests(job_id: str, folder: Path) -> None:
    """Copies stack requests from the GCS forever. It imports Ray, which two threads can't do at once."""
    time.sleep(_SECONDS_OF_QUIET)
    while True:
        with contextlib.suppress(Exception):  # a busy GCS must not end the job
            name = (read_package(command_package(job_id, STACK_REQUESTS)) or b"").decode()
            if name and not (request := PathStore(folder / STACK_REQUESTS / Path(name).name)).exists():
                request.write(b"")
        time.sleep(_SECONDS_A_POLL)
