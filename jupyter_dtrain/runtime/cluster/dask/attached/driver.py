"""Makes a job's one rank a driver of the Dask cluster that hosts it, as one client among others."""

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
from .task_environment import terms_of
from .worker_plugin import ANNOTATION

_SECONDS_BETWEEN_NEWS = 0.5


def initialise(bundle: Path, root: Path) -> None:
    import dask
    import distributed

    os.environ.setdefault("OCI__SYNC_DIR", str(make_output_folder()))
    terms = terms_of(bundle)
    # Not `dask.annotate`, which holds only in one thread, and so not for joblib.
    annotations = dask.get_annotations
    dask.get_annotations = lambda: {**annotations(), ANNOTATION: terms["job_id"]}
    relay = Relay(terms, distributed.Security().get_connection_args("client"))
    atexit.register(relay.finish)
    client: Any = distributed.Client
    client.restart = _refuse_to_restart
    adopt_cluster()


def _refuse_to_restart(client: Any, *args: Any, **options: Any) -> None:
    raise DTrainError("client.restart() would end this job, which runs on one of the workers. Leave it out.")


class Relay:
    """Brings what the job's tasks print, log and write to the driver, and so to the card."""

    def __init__(self, terms: dict[str, Any], connection: dict[str, Any]) -> None:
        self._loop, self._process = asyncio.new_event_loop(), os.getpid()
        self._stream, self._done = sys.stdout, threading.Event()
        self._gaps: set[str] = set()
        self._arrivals: dict[str, Path] = {}  # a folder for each worker's files
        address = os.environ["DASK_SCHEDULER_ADDRESS"]
        self._line = self._loop.run_until_complete(
            RpcConnection.open(
                address, connection, "attached/scheduler_session:SchedulerSession", terms["job_id"]
            )
        )
        try:
            self._call("move_in", terms)
        except RpcError as error:
            raise DTrainError(str(error)) from None
        self._thread = in_background(self._listen)

    def finish(self) -> None:
        if os.getpid() == self._process:
            self._done.set()
            self._thread.join()

    def _listen(self) -> None:
        try:
            self._hear(last=False)
            while not self._done.wait(_SECONDS_BETWEEN_NEWS):
                self._hear(last=False)
            self._hear(last=True)  # which may be the answer to an earlier question
            while self._hear(last=True):
                continue
            self._call("close")
        except (OSError, RpcError) as error:
            rank_channel.report(
                "warning", text=f"Some of the tasks' output was lost with the scheduler: {error}"
            )
        for number, folder in enumerate(self._arrivals.values()):
            _merge(folder, make_output_folder(), f"worker{number}")
        rank_channel.flush()

    def _hear(self, last: bool) -> bool:
        """Whether a worker may have more of its files."""
        more = False
        for origin, news in self._call("collect", last).items():
            for kind, content in news:
                if kind == "text":
                    self._stream.write(content)
                elif kind == "report":
                    rank_channel.report(**content)
                elif kind == "gap":
                    self._warn(origin, content)
                else:
                    self._store(origin, *content)
                    more = True
        return more

    def _warn(self, origin: str, gap: str) -> None:
        """Once, however many workers have it."""
        if gap not in self._gaps:
            self._gaps.add(gap)
            who = "The scheduler" if origin == SCHEDULER else f"The worker {origin}"
            advice = "Tasks run with the cluster's own packages, and --pip reaches only the cell itself."
            rank_channel.report("warning", text=f"{who} has {gap}. {advice}")

    def _store(self, origin: str, name: str, data: bytes) -> None:
        if origin not in self._arrivals:
            self._arrivals[origin] = Path(tempfile.mkdtemp(dir=make_output_folder().parent))
        path = self._arrivals[origin] / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "ab") as file:
            file.write(data)

    def _call(self, method: str, *arguments: Any) -> Any:
        return self._loop.run_until_complete(self._line.call(method, *arguments))


def _merge(folder: Path, output: Path, label: str) -> None:
    """Where two wrote different bytes to one path, the later is kept beside the earlier."""
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        target = output / path.relative_to(folder)
        if target.exists() and not filecmp.cmp(path, target, shallow=False):
            target = target.with_name(f"{target.stem}.{label}{target.suffix}")
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(str(path), target)
