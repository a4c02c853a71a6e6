"""Runs a Dask scheduler or one worker. It serves no web pages, since TLS would not protect them."""

from __future__ import annotations

import asyncio
import json
import logging
import os
import signal
import sys
import threading
from pathlib import Path
from typing import Any, TextIO

from .dask_driver import drop_forwarded_output
from .engine_process import DASK_SECRET_VARIABLE, LOST_HEAD, DaskProcess


def main(description: str) -> None:
    process = DaskProcess(**json.loads(description))
    Path(process.folder).mkdir(parents=True, exist_ok=True)
    if process.identity and (secret := os.environ.pop(DASK_SECRET_VARIABLE, "")):
        from .tls_identity import write_identity  # only an export derives its identity on the node

        write_identity(Path(process.identity), secret)
    sys.stdout, sys.stderr = _WholeLines(sys.stdout), _WholeLines(sys.stderr)
    signal.signal(signal.SIGTERM, lambda number, frame: _exit(0))
    asyncio.run(_serve(process))


def _exit(status: int) -> None:
    """Flushes the output and exits, without waiting for the threads of tasks."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, _WholeLines):
            stream.end_lines()
    os._exit(status)


async def _serve(process: DaskProcess) -> None:
    import dask
    import distributed

    dask.config.set({"distributed.scheduler.http.routes": [], "distributed.worker.http.routes": []})
    logging.getLogger("distributed").setLevel(logging.WARNING)
    # The driver reports or handles a task's exception.
    logging.getLogger("distributed.worker").addFilter(lambda record: "Compute Failed" not in str(record.msg))
    drop_forwarded_output(distributed.Client)  # tasks make clients too
    common: dict[str, Any] = {
        "host": process.address,
        "protocol": process.protocol,
        "dashboard": False,
        "dashboard_address": "127.0.0.1:0",  # Dask always listens somewhere
    }
    server: Any
    if process.is_scheduler:
        server = distributed.Scheduler(port=process.port, **common)
    else:
        server = distributed.Worker(
            process.cluster_address,
            name=process.name,
            nthreads=process.threads,
            resources=process.resources,
            local_directory=process.folder,
            **common,
        )
    async with server:
        process.ready.touch()
        await server.finished()
        _exit(1 if process.is_scheduler else LOST_HEAD)


class _WholeLines:
    """Buffers each thread's output by line, since `print` writes word by word and threads would mix."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._lock = threading.RLock()
        self._unfinished: dict[int, str] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        thread = threading.get_ident()
        self._unfinished[thread] = self._unfinished.get(thread, "") + text
        if text.endswith(("\n", "\r")):
            self.flush()
        return len(text)

    def flush(self) -> None:
        with self._lock:
            self._stream.write(self._unfinished.pop(threading.get_ident(), ""))
            self._stream.flush()

    def end_lines(self) -> None:
        os.write(
            self._stream.fileno(), "".join(f"{text}\n" for text in list(self._unfinished.values())).encode()
        )
