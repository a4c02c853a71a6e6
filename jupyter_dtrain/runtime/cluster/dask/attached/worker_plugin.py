"""Installs an attached job's modules in one Dask process, and collects its tasks' output. Sent as text."""

from __future__ import annotations

import asyncio
import collections
import io
import os
import pickle
import shutil
import sys
import tarfile
import threading
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

from .process_hooks import ProcessHooks

Message = tuple[str, Any]  # the kind ("text", "report", "warning" or "file") and the content

ANNOTATION = "dtrain-job"  # marks each task with its job
_PART_BYTES = 16 << 20


class JobPlugin:
    def __init__(self, server: Any, environment: dict[str, Any], worker: Any = None) -> None:
        self.job_id, self.worker, self._environment = environment["job_id"], worker, environment
        self.folder = Path(server.local_directory, f"dtrain-plugin-{self.job_id}")
        self.modules: dict[str, str] = environment["modules"]  # a digest, by top-level name
        self.imported: set[str] = set()
        output = {name: str(self.folder / "output" / below) for name, below in environment["outputs"].items()}
        # `dtrain.log` reports only if the channel's path exists.
        env = {**output, **environment["env"], "DTRAIN_CHANNEL": str(self.folder)}
        self.variables = {os.fsencode(name): os.fsencode(value) for name, value in env.items()}
        self._messages: collections.deque[Message] = collections.deque()
        self._unfinished: dict[int, str] = {}  # each thread's incomplete line
        self._files = self._parts_of_files()

    async def setup(self) -> None:
        await asyncio.to_thread(self._unpack)
        if self._environment["private"]:  # the cluster is the job's own, on the driver's machine
            sys.path[:0] = [entry for entry in self._environment["path"] if entry not in sys.path]
            os.chdir(self._environment["cwd"])
            if self.worker:
                os.environ.update(self._environment["env"])
        ProcessHooks.get().register(self)

    async def teardown(self) -> None:
        if self in (hooks := ProcessHooks.get()).dtrain_jobs:
            hooks.unregister(self)
        await asyncio.to_thread(shutil.rmtree, self.folder, ignore_errors=True)

    def owns(self, worker: Any, task: Any) -> bool:
        if self._environment["private"]:  # the job then also owns code that runs outside a task
            return self.worker is not None
        return (
            bool(task) and worker is self.worker and (task.annotations or {}).get(ANNOTATION) == self.job_id
        )

    def write(self, text: str) -> int:
        """Queues a task's output by whole lines, since `print` writes word by word and threads would mix."""
        thread = threading.get_ident()
        self._unfinished[thread] = self._unfinished.get(thread, "") + text
        if text.endswith(("\n", "\r")):
            self._messages.append(("text", self._unfinished.pop(thread, "")))
        return len(text)

    def report(self, kind: str, **fields: Any) -> None:
        self._messages.append(("report", {"kind": kind, **fields}))

    def warn(self, text: str) -> None:
        self._messages.append(("warning", text))

    async def drain(self, last: bool) -> bytes:
        """Returns the queued messages. With `last`, as the driver ends, each call adds part of a file."""
        messages = [self._messages.popleft() for _ in range(len(self._messages))]
        if last:
            messages += [
                ("text", self._unfinished.pop(thread, "") + "\n") for thread in list(self._unfinished)
            ]
            messages += filter(None, [await asyncio.to_thread(next, self._files, None)])
        return pickle.dumps(messages, 4)

    def _unpack(self) -> None:
        self.folder.mkdir(mode=0o700)
        for below in self._environment["outputs"].values():
            (self.folder / "output" / below).mkdir(parents=True, exist_ok=True)
        with tarfile.open(fileobj=io.BytesIO(self._environment["archive"])) as archive:
            archive.extraction_filter = lambda member, path: member  # trusted: we run its code anyway
            archive.extractall(self.folder / "modules")
        for name, wanted in self._environment["versions"].items():
            if (found := version_of(name)) != wanted and not self._environment["private"]:
                self.warn(f"{f'{name} {found}' if found else f'no {name}'}, where the job has {wanted}")
        for name in self.modules.keys() & sys.modules.keys() - {"jupyter_dtrain"}:
            if not any(name in each.imported for each in ProcessHooks.get().dtrain_jobs):
                self.warn(f"a module {name} imported already, which hides the job's own")

    def _parts_of_files(self) -> Iterator[Message]:
        for path in sorted(filter(Path.is_file, (self.folder / "output").rglob("*"))):
            with open(path, "rb") as file:
                while (data := file.read(_PART_BYTES)) or not file.tell():
                    yield "file", (str(path.relative_to(self.folder / "output")), data)
                    if not data:
                        break


def version_of(distribution: str) -> str | None:
    try:
        return metadata.version(distribution).partition("+")[0]
    except metadata.PackageNotFoundError:
        return None


def plugin(environment: dict[str, Any]) -> Any:
    """Returns a Dask plugin, which Dask sets up on each worker, and on a new one before its first task."""
    from distributed import WorkerPlugin

    operation, jobs = f"dtrain-{environment['job_id']}", []

    async def setup(worker: Any) -> None:
        jobs.append(job := JobPlugin(worker, environment, worker))
        worker.handlers[operation] = job.drain
        try:
            await job.setup()
        except Exception as error:  # raising would keep the worker from starting
            job.warn(f"failed to take the job's modules ({error})")

    async def teardown(worker: Any) -> None:
        worker.handlers.pop(operation, None)
        await jobs.pop().teardown()

    worker_plugin: Any = WorkerPlugin()
    worker_plugin.setup, worker_plugin.teardown = setup, teardown
    return worker_plugin
