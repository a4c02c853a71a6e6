"""Reads the follower's packages from the cluster's GCS, and publishes an attached job's archive there."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ...system.processes import in_background
from .attached import worker_bootstrap
from .attached.worker_bootstrap import NAMESPACE, PREFIX_VARIABLE

_PART_BYTES = 32 << 20
_SECONDS_A_BEAT = 5


@functools.cache
def _client() -> Any:
    return worker_bootstrap.connect(os.environ["RAY_ADDRESS"])


def read_package(name: str) -> bytes | None:
    content: bytes | None = _client().internal_kv_get(f"gcs://{name}".encode(), None)
    return content


def take_package(name: str) -> bytes:
    """Returns a package's content, and removes it from the GCS."""
    if (content := read_package(name)) is None:
        raise SystemExit("Ray dropped a part of the job's upload before it started. Submit it again.")
    _client().internal_kv_del(f"gcs://{name}".encode(), False, None)
    return content


@contextlib.contextmanager
def publish_archive(job_id: str, archive: Path, env: Mapping[str, str]) -> Iterator[dict[str, str]]:
    """Publishes what `worker_bootstrap` needs on other nodes. Yields the driver's variables."""
    prefix, ended = f"{job_id}/{os.urandom(8).hex()}", threading.Event()

    def put(name: str, content: bytes) -> None:
        _client().internal_kv_put(f"{prefix}/{name}".encode(), content, True, NAMESPACE)

    def beat() -> None:
        while not ended.wait(_SECONDS_A_BEAT):
            put("beat", str(time.time()).encode())

    with open(archive, "rb") as file:
        for number, part in enumerate(iter(lambda: file.read(_PART_BYTES), b"")):
            put(str(number), part)
    put("variables", json.dumps(dict(env)).encode())
    put("worker.py", Path(worker_bootstrap.__file__).read_bytes())
    put("beat", b"first")
    beating = in_background(beat)
    try:
        # So that each line is printed once: Ray would drop similar ones, and Ray Train would repeat some.
        yield {PREFIX_VARIABLE: prefix, "RAY_DEDUP_LOGS": "0", "RAY_TRAIN_ENABLE_PRINT_PATCH": "0"}
    finally:
        ended.set()
        beating.join()
        _client().internal_kv_del(prefix.encode(), True, NAMESPACE)
