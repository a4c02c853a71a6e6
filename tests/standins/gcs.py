"""gcp-storage-emulator, on loopback."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from functools import partial
from http.server import HTTPServer

BUCKET = "bucket"


class _Server(HTTPServer):
    request_queue_size = 128  # it serves one request at a time, and the emulator's own backlog is five


@contextlib.contextmanager
def gcs_server() -> Iterator[dict[str, str]]:
    """Yields the variables that point a process at it."""
    from gcp_storage_emulator.handlers.buckets import create_bucket
    from gcp_storage_emulator.server import RequestHandler
    from gcp_storage_emulator.storage import Storage

    storage = Storage(use_memory_fs=True)
    create_bucket(BUCKET, storage)
    with _Server(("127.0.0.1", 0), partial(RequestHandler, storage)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield {"STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{server.server_port}"}
        finally:
            server.shutdown()
