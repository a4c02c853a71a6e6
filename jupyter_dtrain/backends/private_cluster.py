"""Runs a job on a Ray or Dask cluster that is started for it alone, on this machine.

A detached process, the backend's `private_main`, starts the cluster, runs the job and stops the cluster, with
or without a follower. The process and the follower share the controller's store, in the job's folder.
"""

from __future__ import annotations

import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import IO, Self

from ..boot import command_for, start_detached
from ..errors import DTrainError
from ..locks import Lock
from ..runtime.frameworks.engines.engine_process import PRIVATE_VARIABLE, EngineProcess
from ..runtime.output.store import PathStore
from ..runtime.protocol.launch import STOP_FILE
from ..runtime.system.files import log_tail, write_atomically
from ..runtime.system.reaper import kill_marked
from ..wording import last_line
from . import commands
from .base import AttemptPaths, ProgressFn, Request, Status
from .cluster import ClusterAttempt, ClusterOutput

LOOPBACK = "127.0.0.1"


class PrivateAttempt(ClusterAttempt):
    """Starts and follows a job on a private cluster. `module` is what the detached process runs."""

    def __init__(self, paths: AttemptPaths, request: Request, module: str) -> None:
        super().__init__(paths, request)
        self._module = module

    def submit(self, secrets: Mapping[str, str], progress: ProgressFn) -> None:
        paths = self.paths
        store_of(paths).path.mkdir(parents=True, exist_ok=True)
        command = command_for(self._module, paths.id, detached=True)  # the id is only for `ps`
        job = pickle.dumps((paths, self.request, dict(secrets)))
        # The process inherits the lock, so that any later follower can tell whether it is alive.
        with Lock(_lock_file(paths)) as lock:
            start_detached(command, _log_file(paths), input=job, pass_fds=[lock.descriptor]).wait()

    def status(self) -> Status | None:
        paths = self.paths
        if not _lock_file(paths).exists():
            return None
        alive, output = Lock(_lock_file(paths)).held(), ClusterOutput(paths)
        complete = output.update(store_of(paths), controller_is_gone=not alive)
        if alive and not output.begun:
            return Status(activity="starting a private cluster")
        if alive or not complete:  # the job has not finished until its cluster is gone
            return replace(output.status, finished=False)
        if output.status.finished:
            return output.status
        if must_stop(paths):
            return Status(finished=True, cancelled=True)
        reason = log_tail(paths.private / "error") or last_line(log_tail(_log_file(paths)))
        error = f"the job's private cluster went down: {reason or 'it was killed'}"
        return Status(finished=True, error=error, interrupted=output.begun or not reason)

    def cancel(self, force: bool) -> None:
        if store_of(self.paths).path.exists():
            commands.request_stop(store_of(self.paths), force=force)

    def ask_for_stacks(self, name: str) -> None:
        if store_of(self.paths).path.exists():
            commands.request_stacks(store_of(self.paths), self.paths, name)

    def release(self) -> None:
        shutil.rmtree(self.paths.private / "cluster", ignore_errors=True)


def store_of(paths: AttemptPaths) -> PathStore:
    """Returns the controller's store. For a Ray job of format 1, that is `private` itself."""
    return PathStore(paths.private if _lock_file(paths).name == "keeper.lock" else paths.private / "cluster")


def must_stop(paths: AttemptPaths) -> bool:
    """Tells whether the job has been cancelled or deleted."""
    return (store_of(paths) / STOP_FILE).exists() or not paths.private.exists()


def _lock_file(paths: AttemptPaths) -> Path:
    of_format_1 = paths.private / "keeper.lock"
    return of_format_1 if of_format_1.exists() else paths.private / "cluster.lock"


def _log_file(paths: AttemptPaths) -> Path:
    return _lock_file(paths).with_suffix(".log")


def serve(run_job: Callable[[AttemptPaths, Request, Mapping[str, str]], None]) -> None:
    """Runs the detached process: calls `run_job` with what `submit` sent, and saves why it failed."""
    paths, request, secrets = pickle.load(sys.stdin.buffer)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("it was stopped"))
    try:
        run_job(paths, request, secrets)
    except DTrainError as error:
        write_atomically(paths.private / "error", str(error))


class Nodes:
    """Starts the cluster's processes, and on exit kills them and their descendants."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.mark = f"{PRIVATE_VARIABLE}={folder}"  # in the environment of each of the cluster's processes
        self._started: list[tuple[EngineProcess, subprocess.Popen[bytes], IO[bytes]]] = []

    def start(self, node: EngineProcess, env: Mapping[str, str]) -> None:
        # The log is an unnamed file, since nothing masks the secrets that a task's child process may print.
        log = tempfile.TemporaryFile()  # noqa: SIM115
        env = {**env, PRIVATE_VARIABLE: str(self.folder)}
        process = start_detached(node.command(sys.executable), log.fileno(), env=env, cwd="/")
        self._started.append((node, process, log))

    def are_ready(self) -> bool:
        """Tells whether all nodes have joined the cluster. Raises if a node has exited."""
        for _, process, log in self._started:
            if process.poll() is not None:
                log.seek(0)
                output = log.read().decode(errors="replace").strip()[-1500:]
                raise DTrainError(f"a node did not start\n{output or 'It was killed.'}")
        return all(node.ready.exists() for node, _, _ in self._started)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        kill_marked(self.mark, frozenset(each.pid for _, each, _ in self._started if each.returncode is None))
