"""Runs each node of a `local` job as an agent on this machine, which writes into the job's folder."""

from __future__ import annotations

import contextlib
import os
import pickle
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...boot import command_for, start_detached
from ...errors import DTrainError, Refused
from ...locks import Lock
from ...runtime.output.store import PathStore
from ...runtime.protocol.agent_args import agent_command, connected_on_loopback
from ...runtime.protocol.launch import JOB_VARIABLE, STOP_FILE, TOKEN_VARIABLE, Launch
from ...runtime.setup.data import credentials_to_lend
from ...runtime.system.files import log_tail
from ...runtime.system.machine import usable_cores
from ...spec import JobSpec, Pool
from ...spec.flags import flag
from ...wording import counted
from ..base import (
    AttemptPaths,
    Backend,
    Check,
    NodeLayout,
    NodePython,
    PlanInput,
    ProgressFn,
    Request,
    Status,
)
from ..commands import request_stacks, request_stop
from ..host import inheritable_variables, visible_gpus
from . import containers
from .gpus import lay_out

_MAX_RANKS = 256
_STARTED = "started"
_OTHER_HOST_TIMEOUT = 120  # seconds after a cancel, before a host that doesn't answer counts as gone


@dataclass(frozen=True)
class LocalOptions:
    python: str | None = flag(
        "PATH", "The ranks' interpreter or virtual environment, from Python 3.9 up. Default: the kernel's."
    )


class LocalBackend(Backend[LocalOptions]):
    Options = LocalOptions
    supported_flags = frozenset({"accelerator", "image", "dockerfile"})
    ignores_unsupported = True
    default_timeout = None
    poll_seconds = 0.2
    remote = False

    def __init__(self, options: LocalOptions) -> None:
        super().__init__(options)
        self._agents: dict[int, subprocess.Popen[bytes]] = {}

    def layout(self, pools: Sequence[Pool], framework: str) -> NodeLayout:
        layout = lay_out(pools, framework, visible_gpus())
        if self.options.python and any(pool.image for pool in pools):
            return NodeLayout(layout.nodes, (*layout.notes, "Ignored --python: an image brings its own."))
        return layout

    def python(self, spec: JobSpec, pools: Sequence[Pool], framework: str) -> NodePython:
        if spec.dockerfile or any(pool.image for pool in pools):
            return NodePython()
        if self._python() == sys.executable:
            return NodePython(is_kernels=True)
        return NodePython(interpreter=self._python(), is_users=True)

    def plan(self, paths: AttemptPaths, plan_input: PlanInput) -> Request:
        launch = plan_input.launch
        if launch.world_size > _MAX_RANKS:
            raise Refused(
                f"{launch.world_size} ranks are too many for one machine, where the limit is {_MAX_RANKS}. "
                "Lower --nodes or --procs."
            )
        python = self._python()
        commands = [
            agent_command(python, paths.bundle, paths.launch, paths.out, paths.private / str(node), node)
            for node in range(len(launch.nodes))
        ]
        return {"host": socket.gethostname(), "commands": commands, **containers.plan(paths, plan_input)}

    def diagnose(self, spec: JobSpec) -> list[Check]:
        cores, gpus = counted(usable_cores(), "core"), counted(len(visible_gpus()), "GPU")
        machine = Check("machine", f"{cores}, {gpus}")
        try:
            return [machine, Check("ranks' Python", self._python()), containers.diagnose()]
        except Refused as error:
            return [machine, Check("ranks' Python", "not usable", fix=str(error))]

    def submit(
        self, paths: AttemptPaths, request: Request, secrets: Mapping[str, str], progress: ProgressFn
    ) -> None:
        if request["host"] != socket.gethostname():
            raise Refused(f"It was meant for {request['host']}, which never started it. Submit it again.")
        credentials = credentials_to_lend(Launch.read(paths.launch).data.values(), os.environ)
        env = {
            **inheritable_variables(),
            **credentials,
            **secrets,
            JOB_VARIABLE: paths.job_id,
            TOKEN_VARIABLE: os.urandom(32).hex(),
        }
        try:
            paths.private.mkdir(exist_ok=True)
            paths.out.mkdir(exist_ok=True)
            if "images" in request:
                runner = command_for(f"{__name__}.container_runner", paths.id)  # the id is only for `ps`
                for node in range(len(request["commands"])):
                    self._start(paths, node, runner, env, input=pickle.dumps((paths, request, node)))
            else:
                for node, (command, inherited) in enumerate(connected_on_loopback(request["commands"])):
                    self._start(paths, node, command, env, inherited)
            (paths.private / _STARTED).touch()
        except OSError as error:
            self.cancel(paths, request, force=True)
            raise Refused(f"Its agents could not be started: {error}.") from None

    def status(self, paths: AttemptPaths, request: Request) -> Status | None:
        if not paths.private.exists():
            return None
        nodes = range(len(request["commands"]))
        if request["host"] != socket.gethostname():
            stop = paths.out / STOP_FILE
            if not stop.exists() or time.time() - stop.stat().st_mtime < _OTHER_HOST_TIMEOUT:
                raise DTrainError(
                    f"the job runs on {request['host']}, whose processes can't be seen from here"
                )
            return Status(finished=True)
        exited = {
            node: self._describe_exit(paths, node)
            for node in nodes
            if not Lock(paths.private / f"{node}.lock").held()
        }
        finished = len(exited) == len(nodes)
        if finished and not _has_started(paths):
            return None  # the follower died before any agent ran
        return Status(finished=finished, exited_nodes=exited)

    def read(self, paths: AttemptPaths, request: Request) -> None:
        """Collects the files and removes the containers that killed agents have left behind."""
        uncollected = [
            node for node in range(len(request["commands"])) if (paths.private / str(node) / "work").exists()
        ]
        if (
            (uncollected or ("images" in request and containers.left_behind(paths)))
            and not any(Lock(lock).held() for lock in paths.private.glob("*.lock"))
            and request["host"] == socket.gethostname()
        ):
            from ...runtime.setup.workspace import Workspace

            self.cancel(paths, request, force=True)
            data = Launch.read(paths.launch).data
            for node in uncollected:
                workspace = Workspace(paths.bundle, paths.private / str(node), data)
                workspace.collect(paths.out / "artifacts" / str(node))

    def cancel(self, paths: AttemptPaths, request: Request, *, force: bool = False) -> None:
        if force:
            from ...runtime.system.reaper import kill_marked

            kill_marked(
                f"{JOB_VARIABLE}={paths.job_id}",
                frozenset(agent.pid for agent in self._agents.values() if agent.poll() is None),
            )
            if "images" in request:
                containers.remove(paths)
        else:
            request_stop(PathStore(paths.out))

    def ask_for_stacks(self, paths: AttemptPaths, request: Request, name: str) -> None:
        request_stacks(PathStore(paths.out), paths, name)

    def delete(self, paths: AttemptPaths, request: Request) -> None:
        """Does nothing, since everything is in the job's folder."""

    def _python(self) -> str:
        if self.options.python is None:
            return sys.executable
        given = os.path.expanduser(self.options.python)  # a Path would drop the ./ of ./python
        found = shutil.which(os.path.join(given, "bin", "python") if os.path.isdir(given) else given)
        if not found:
            raise Refused(f"--python {given}: no such program. Give an interpreter or a virtual environment.")
        return os.path.abspath(found)

    def _start(
        self,
        paths: AttemptPaths,
        node: int,
        command: list[str],
        env: Mapping[str, str],
        inherited: Sequence[int] = (),
        input: bytes | None = None,
    ) -> None:
        # The agent inherits the lock, so that any later follower can tell whether it is alive.
        with Lock(paths.private / f"{node}.lock") as lock:
            log, descriptors = paths.private / f"{node}.log", [lock.descriptor, *inherited]
            self._agents[node] = start_detached(command, log, env=env, input=input, pass_fds=descriptors)

    def _describe_exit(self, paths: AttemptPaths, node: int) -> str:
        log = log_tail(paths.private / f"{node}.log")
        code = 0
        # An earlier follower may have started the agent, and an agent may still run after releasing its lock.
        with contextlib.suppress(KeyError, subprocess.TimeoutExpired):
            code = self._agents[node].wait(timeout=1)
        if code < 0:
            from ...runtime.diagnostics.failures import signal_name

            return f"was killed by {signal_name(-code)}"
        return f"ended without a word\n{log}" if log else "ended without a word; it may have been killed"


def _has_started(paths: AttemptPaths) -> bool:
    return (paths.private / _STARTED).exists() or any(paths.out.glob(f"events/{paths.attempt}-*"))
