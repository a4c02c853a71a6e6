"""Makes a job's one rank a driver of an existing Dask cluster, as one client among others."""

from __future__ import annotations

import asyncio
import atexit
import filecmp
import os
import shutil
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

from .....errors import DTrainError
from ....frameworks.engines.dask_driver import adopt_cluster
from ....protocol import rank_channel
from ....protocol.output_paths import make_output_folder
from ....system.processes import in_background
from ..rpc import RpcConnection, RpcError
from .scheduler_session import SCHEDULER
from .task_environment import task_environment
from .worker_plugin import ANNOTATION

_SESSION = "attached/scheduler_session:SchedulerSession"
_POLL_SECONDS = 0.5


def initialise(bundle: Path) -> None:
    import dask
    import distributed

    os.environ.setdefault("OCI__SYNC_DIR", str(make_output_folder()))
    environment = task_environment(bundle)
    # Not `dask.annotate`, which holds only in one thread, and so not for joblib.
    annotations = dask.get_annotations
    dask.get_annotations = lambda: {**annotations(), ANNOTATION: environment["job_id"]}
    collector = TaskOutputCollector(environment, distributed.Security().get_connection_args("client"))
    atexit.register(collector.finish)
    client: Any = distributed.Client
    client.restart = _refuse_to_restart
    adopt_cluster()


def _refuse_to_restart(client: Any, *args: Any, **options: Any) -> None:
    raise DTrainError("client.restart() would end this job, which runs on one of the workers. Leave it out.")


class TaskOutputCollector:
    """Brings what the job's tasks print, log and write to the driver, and so to the card."""

    def __init__(self, environment: dict[str, Any], connection: dict[str, Any]) -> None:
        self._loop, self._process = asyncio.new_event_loop(), os.getpid()
        self._stream, self._done = sys.stdout, threading.Event()
        self._warnings: set[str] = set()
        self._folders: dict[str, Path] = {}  # temporary folders for received files, by worker
        address = os.environ["DASK_SCHEDULER_ADDRESS"]
        opening = RpcConnection.open(address, connection, _SESSION, environment["job_id"])
        self._session = self._loop.run_until_complete(opening)
        try:
            self._call("setup", environment)
        except RpcError as error:
            raise DTrainError(str(error)) from None
        self._thread = in_background(self._run)

    def finish(self) -> None:
        if os.getpid() == self._process:
            self._done.set()
            self._thread.join()

    def _run(self) -> None:
        try:
            self._collect(last=False)
            while not self._done.wait(_POLL_SECONDS):
                self._collect(last=False)
            self._collect(last=True)  # workers may still be answering an earlier call
            while self._collect(last=True):
                continue
            self._call("close")
        except (OSError, RpcError) as error:
            text = f"Some of the tasks' output was lost with the scheduler: {error}"
            rank_channel.report("warning", text=text)
        for number, folder in enumerate(self._folders.values()):
            _merge(folder, make_output_folder(), f"worker{number}")
        rank_channel.flush()

    def _collect(self, last: bool) -> bool:
        """Fetches and handles the new messages. Returns whether a worker may have more files to send."""
        more = False
        for origin, messages in self._call("collect", last).items():
            for kind, content in messages:
                if kind == "text":
                    self._stream.write(content)
                elif kind == "report":
                    rank_channel.report(**content)
                elif kind == "warning":
                    self._warn(origin, content)
                else:
                    self._store(origin, *content)
                    more = True
        return more

    def _warn(self, origin: str, warning: str) -> None:
        """Reports the warning once, however many workers send it."""
        if warning not in self._warnings:
            self._warnings.add(warning)
            who = "The scheduler" if origin == SCHEDULER else f"The worker {origin}"
            advice = "Tasks run with the cluster's own packages, and --pip reaches only the cell itself."
            rank_channel.report("warning", text=f"{who} has {warning}. {advice}")

    def _store(self, origin: str, name: str, data: bytes) -> None:
        if origin not in self._folders:
            self._folders[origin] = Path(tempfile.mkdtemp(dir=make_output_folder().parent))
        path = self._folders[origin] / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "ab") as file:
            file.write(data)

    def _call(self, method: str, *arguments: Any) -> Any:
        return self._loop.run_until_complete(self._session.call(method, *arguments))


def _merge(folder: Path, output: Path, label: str) -> None:
    """Moves a worker's files into `output`, adding `label` to a name that a different file has taken."""
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        target = output / path.relative_to(folder)
        if target.exists() and not filecmp.cmp(path, target, shallow=False):
            target = target.with_name(f"{target.stem}.{label}{target.suffix}")
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(str(path), target)
