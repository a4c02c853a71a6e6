"""Sets up a node before its ranks start: working folder, variables, data, --setup, packages and GPUs."""

from __future__ import annotations

import json
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ...wording import counted
from ..protocol.agent_args import AgentArgs
from ..protocol.events import EventWriter
from ..protocol.launch import JOB_VARIABLE, RETRIES_VARIABLE, SECRETS_VARIABLE, Launch, Source
from ..protocol.output_paths import OUTPUT_VARIABLE
from ..system import machine
from ..system.gpus import VISIBLE_VARIABLE, Gpus, is_slice, named_in
from . import data
from .workspace import Workspace

if TYPE_CHECKING:
    from ..frameworks.mpi.launchers import Launcher

Run = Callable[[Sequence[str], Mapping[str, str]], int]  # runs and logs a command; returns its code
_KERNELS_CLUSTER = ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS", "RAY_AUTH_MODE", "DASK_SCHEDULER_ADDRESS")
_THREAD_COUNTS = ("OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS")
_CHECK_CRASHED = "it crashed or hung in the attempt\nThe log may say why. Try another --image or machine."


class SetupError(Exception):
    """Raised when a node can't be set up. Its arguments are the problem and a hint."""


class NodeSetup:
    def __init__(
        self, launch: Launch, args: AgentArgs, workspace: Workspace, events: EventWriter, run: Run
    ) -> None:
        self._launch, self._args, self._workspace = launch, args, workspace
        self._events, self._run = events, run
        self._credentials = data.take_lent_credentials()
        self.python = sys.executable
        self.launcher: Launcher | None = None  # set only under MPI
        shipped = {
            name: value
            for name, value in workspace.shipped_env.items()
            if not (launch.attached and name in _KERNELS_CLUSTER)
        }
        self._given = {**os.environ, **shipped, **launch.nodes[args.node].env, **launch.env}
        self.env = self._environment()

    def run(self) -> None:
        self._workspace.create()
        for name, folder in self._launch.output_folders.items():
            if name not in self.env:
                (self._workspace.output / folder).mkdir(exist_ok=True)
                self.env[name] = f"{self._workspace.output / folder}/"
        sources = self._launch.data
        awaiting_driver = [path for path, each in sources.items() if each.lacks_driver]
        self._provide_data(path for path in sources if path not in awaiting_driver)
        for command in self._launch.setup:
            self._run_setup_command(command)
        if self._launch.packages.pins or self._launch.packages.asked:
            self._provide_packages()
        if count := self._launch.nodes[self._args.node].gpus:
            self._prepare_gpus(count)
        if self._launch.distributed and named_in(self.env) is None:
            self._name_gpus(count)
        self._provide_data(awaiting_driver)
        if self._launch.framework == "mpi":
            self._find_launcher()

    def worker_env(self, env: Mapping[str, str]) -> dict[str, str]:
        """Returns the variables of an engine's workers, which import the job's modules and share cores."""
        kept = {name: env[name] for name in env if name in self._given or name not in _THREAD_COUNTS}
        path = os.pathsep.join([*self._workspace.import_path, env["PYTHONPATH"]])
        return {**kept, "PYTHONPATH": path, "DTRAIN_FRAMEWORK": self._launch.framework}

    def _environment(self) -> dict[str, str]:
        node = self._launch.nodes[self._args.node]
        threads = str(max(1, (node.cores or machine.usable_cores()) // max(1, node.procs)))
        defaults = {**dict.fromkeys(_THREAD_COUNTS, threads), "PYTHONUNBUFFERED": "1"}
        # All ranks share a hash seed, or a vocabulary numbered from a set would differ between ranks.
        defaults["PYTHONHASHSEED"] = str(int.from_bytes(self._launch.job_id.encode(), "big") % 0xFFFFFFFB)
        env = {**defaults, **self._given}
        env.update({name: os.environ[name] for name in self._launch.secret_names})
        python_path = [str(self._args.bundle / "lib"), env.get("PYTHONPATH")]
        return {
            "MPLBACKEND": "module://jupyter_dtrain.runtime.rank.matplotlib_backend",
            **env,
            "PATH": _with_folder_of(sys.executable, env),
            "PYTHONPATH": os.pathsep.join(filter(None, python_path)),
            "DTRAIN_NODE": str(self._args.node),
            JOB_VARIABLE: self._launch.job_id,
            RETRIES_VARIABLE: str(self._launch.retries),
            OUTPUT_VARIABLE: str(self._workspace.output),
            SECRETS_VARIABLE: " ".join(self._launch.masked_names),
        }

    def _provide_data(self, paths: Iterable[str]) -> None:
        for path in paths:
            source, place = self._launch.data[path], self._workspace.place_of(path)
            if not source.driver and not os.path.exists(source.origin):
                raise SetupError(f"node {self._args.node} finds no {source}", "Check --data and --mount.")
            if not source.driver and place.exists() and place.samefile(source.origin):
                continue
            if not (os.path.isabs(path) or self._workspace.holds(place)):
                raise SetupError(f"{path} is outside the job's folder", "Give --data a path inside it.")
            try:
                data.link(place, self._copy(path, source) if source.copied else Path(source.origin))
            except OSError as error:
                summary = f"node {self._args.node} can't put {source} at {path}: {error.strerror}"
                raise SetupError(summary, "Give --data a relative path that is not in use.") from None

    def _copy(self, path: str, source: Source) -> Path:
        """Copies a source to outside the job's folder, so that it is never mistaken for the job's output."""
        self._events.write("node", state="copying")
        folder = self._workspace.copies / str(list(self._launch.data).index(path))
        shutil.rmtree(folder, ignore_errors=True)  # left by an agent that was killed
        folder.mkdir(parents=True)
        copy, error_file = folder / "copy" / Path(path).name, folder / "error.txt"
        arguments = (self._args.bundle / "lib", "data", self._args.launch, path, copy, error_file)
        if self._run([self.python, *map(str, arguments)], {**self._credentials, **self.env}):
            hint = error_file.read_text(encoding="utf-8") if error_file.exists() else "The log says why."
            raise SetupError(f"{source} could not be copied to node {self._args.node}", hint)
        return copy

    def _run_setup_command(self, command: str) -> None:
        self._events.write("node", state="setting up")
        if code := self._run(["/bin/sh", "-c", command], self.env):
            summary = f"--setup failed on node {self._args.node}, code {code}: {command}"
            raise SetupError(summary, "What it printed is in the log.")

    def _provide_packages(self) -> None:
        self._events.write("node", state="installing")
        answer_file = self._args.folder / "packages.json"
        arguments = (self._args.bundle / "lib", "packages", self._args.launch, answer_file)
        self._run([sys.executable, *map(str, arguments)], self.env)
        crashed = {"error": "the installer crashed"}
        answer = json.loads(answer_file.read_bytes()) if answer_file.exists() else crashed
        if "error" in answer:
            summary = f"the packages could not be installed on node {self._args.node}: {answer['error']}"
            raise SetupError(summary, "The log has the rest. --pip and --requirements choose the packages.")
        for text in answer["warnings"]:
            self._events.warn(text)
        self.python = answer["python"]
        self.env["PATH"] = _with_folder_of(self.python, self.env)

    def _prepare_gpus(self, count: int) -> None:
        """Limits the ranks to the node's own GPUs, and checks that the framework can use them."""
        named = named_in(self.env)
        names = [gpu.name for gpu in Gpus(self.env).visible()]
        if any(map(is_slice, names)) or (named is None and len(names) > count):
            self.env[VISIBLE_VARIABLE] = ",".join(names[:count])
        count = 1 if any(map(is_slice, names)) else min(count, count if named is None else len(named))
        if not (count and (framework := self._launch.packages.main_framework)):
            return
        self._events.write("node", state="setting up")
        error_file = self._args.folder / "gpus.txt"
        error_file.unlink(missing_ok=True)
        command = [self.python, "-m", f"{__package__}.gpu_check", framework, str(count), str(error_file)]
        if self._run(command, self.env) or error_file.exists():
            answer = error_file.read_text(encoding="utf-8") if error_file.exists() else _CHECK_CRASHED
            cause, _, fix = answer.partition("\n")
            given = f"the {counted(count, 'GPU')} of node {self._args.node}"
            raise SetupError(f"{framework} can't use {given}: {cause}", fix)

    def _name_gpus(self, count: int) -> None:
        """Lists the node's GPUs in the ranks' environment, so that each can hide the others'."""
        if names := [gpu.name for gpu in Gpus(self.env).visible()] or list(map(str, range(count))):
            self.env[VISIBLE_VARIABLE] = ",".join(names)

    def _find_launcher(self) -> None:
        from ..frameworks.mpi.launchers import NoLauncher, find_launcher

        try:
            self.launcher = find_launcher(self.python, self.env)
        except NoLauncher as error:
            raise SetupError(f"on node {self._args.node}, {error.args[0]}", error.args[1]) from None


def _with_folder_of(python: str, env: Mapping[str, str]) -> str:
    """Returns PATH with the folder of `python` first, so that shell commands get the ranks' Python."""
    folders = [os.path.dirname(python), *env.get("PATH", os.defpath).split(os.pathsep)]
    return os.pathsep.join(dict.fromkeys(folders))
