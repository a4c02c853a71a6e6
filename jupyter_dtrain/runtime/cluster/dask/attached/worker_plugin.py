"""A hosted job in one process of the cluster: its modules, and what its tasks say. Travels as text."""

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

News = tuple[str, Any]  # "text", "report", "gap" or "file", and its content

ANNOTATION = "dtrain-job"  # on each task of a job's
_PART_BYTES = 16 << 20


class JobPlugin:
    def __init__(self, server: Any, terms: dict[str, Any], worker: Any = None) -> None:
        self.job_id, self.worker, self._terms = terms["job_id"], worker, terms
        self.folder = Path(server.local_directory, f"dtrain-tenant-{self.job_id}")
        self.modules: dict[str, str] = terms["modules"]  # a digest, by top-level name
        self.imported: set[str] = set()
        output = {name: str(self.folder / "output" / below) for name, below in terms["outputs"].items()}
        env = {
            **output,
            **terms["env"],
            "DTRAIN_CHANNEL": str(self.folder),
        }  # `dtrain.log` looks if that exists
        self.variables = {os.fsencode(name): os.fsencode(value) for name, value in env.items()}
        self._news: collections.deque[News] = collections.deque()
        self._unfinished: dict[int, str] = {}  # lines, by thread
        self._files = self._parts_of_files()

    async def move_in(self) -> None:
        await asyncio.to_thread(self._unpack)
        if self._terms["private"]:  # the cluster is the job's own, on the driver's machine
            sys.path[:0] = [entry for entry in self._terms["path"] if entry not in sys.path]
            os.chdir(self._terms["cwd"])
            if self.worker:
                os.environ.update(self._terms["env"])
        ProcessHooks.here().admit(self)

    async def move_out(self) -> None:
        if self in (house := ProcessHooks.here()).dtrain_tenants:
            house.see_off(self)
        await asyncio.to_thread(shutil.rmtree, self.folder, ignore_errors=True)

    def owns(self, worker: Any, task: Any) -> bool:
        if self._terms["private"]:  # also what runs outside a task
            return self.worker is not None
        return (
            bool(task) and worker is self.worker and (task.annotations or {}).get(ANNOTATION) == self.job_id
        )

    def write(self, text: str) -> int:
        """Whole lines, since `print` writes word by word, and tasks run side by side."""
        thread = threading.get_ident()
        self._unfinished[thread] = self._unfinished.get(thread, "") + text
        if text.endswith(("\n", "\r")):
            self._news.append(("text", self._unfinished.pop(thread, "")))
        return len(text)

    def report(self, kind: str, **fields: Any) -> None:
        self._news.append(("report", {"kind": kind, **fields}))

    def note_gap(self, text: str) -> None:
        self._news.append(("gap", text))

    async def hand_over(self, last: bool) -> bytes:
        """The news so far. Once the driver is done, also a part of a file with each call."""
        news = [self._news.popleft() for _ in range(len(self._news))]
        if last:
            news += [("text", self._unfinished.pop(thread, "") + "\n") for thread in list(self._unfinished)]
            news += filter(None, [await asyncio.to_thread(next, self._files, None)])
        return pickle.dumps(news, 4)

    def _unpack(self) -> None:
        self.folder.mkdir(mode=0o700)
        for below in self._terms["outputs"].values():
            (self.folder / "output" / below).mkdir(parents=True, exist_ok=True)
        with tarfile.open(fileobj=io.BytesIO(self._terms["archive"])) as archive:
            archive.extraction_filter = lambda member, path: member  # it holds the code that is about to run
            archive.extractall(self.folder / "modules")
        for name, wanted in self._terms["versions"].items():
            if (found := version_of(name)) != wanted and not self._terms["private"]:
                self.note_gap(f"{f'{name} {found}' if found else f'no {name}'}, where the job has {wanted}")
        for name in self.modules.keys() & sys.modules.keys() - {"jupyter_dtrain"}:
            if not any(name in each.imported for each in ProcessHooks.here().dtrain_tenants):
                self.note_gap(f"a module {name} imported already, which hides the job's own")

    def _parts_of_files(self) -> Iterator[News]:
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


def plugin(terms: dict[str, Any]) -> Any:
    """Dask sets it up on each worker, and on one that joins before it is given any task."""
    from distributed import WorkerPlugin

    operation, tenants = f"dtrain-{terms['job_id']}", []

    async def setup(worker: Any) -> None:
        tenants.append(tenant := JobPlugin(worker, terms, worker))
        worker.handlers[operation] = tenant.hand_over
        try:
            await tenant.move_in()
        except Exception as error:  # which would keep the worker from starting
            tenant.note_gap(f"failed to take the job's modules ({error})")

    async def teardown(worker: Any) -> None:
        worker.handlers.pop(operation, None)
        await tenants.pop().move_out()

    made: Any = WorkerPlugin()
    made.setup, made.teardown = setup, teardown
    return made
