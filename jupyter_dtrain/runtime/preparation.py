"""What a node does before its ranks start: folder, variables, data, --setup and packages."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from . import machine
from .events import EventWriter
from .helpers import OUTPUT_VARIABLE
from .launch import JOB_VARIABLE, SECRETS_VARIABLE, Launch
from .post import Post
from .workspace import Workspace

Run = Callable[[Sequence[str], Mapping[str, str]], int]  # a command, to its end, with its output logged


class Unprepared(Exception):
    """Its arguments are what went wrong, and a hint."""


class Preparation:
    def __init__(
        self, launch: Launch, post: Post, workspace: Workspace, events: EventWriter, run: Run
    ) -> None:
        self._launch, self._post, self._workspace, self._events, self._run = (
            launch,
            post,
            workspace,
            events,
            run,
        )
        self.python = sys.executable
        self.env = self._environment()

    def carry_out(self) -> None:
        self._workspace.create()
        for path, source in self._launch.data.items():
            self._link(path, Path(source))
        for command in self._launch.setup:
            self._set_up(command)
        if self._launch.packages.pins or self._launch.packages.asked:
            self._provide_packages()

    def _environment(self) -> dict[str, str]:
        node = self._launch.nodes[self._post.node]
        threads = str(max(1, (node.cores or machine.usable_cores()) // node.procs))
        defaults = {"OMP_NUM_THREADS": threads, "TF_NUM_INTRAOP_THREADS": threads, "PYTHONUNBUFFERED": "1"}
        env = {**defaults, **os.environ, **self._workspace.shipped_env, **node.env, **self._launch.env}
        env.update({name: os.environ[name] for name in self._launch.secret_names})
        python_path = [str(self._post.bundle / "lib"), env.get("PYTHONPATH")]
        return {
            "MPLBACKEND": f"module://{__package__}.matplotlib_backend",
            **env,
            "PATH": _with_folder_of(sys.executable, env),
            "PYTHONPATH": os.pathsep.join(filter(None, python_path)),
            "DTRAIN_NODE": str(self._post.node),
            JOB_VARIABLE: self._launch.job_id,
            OUTPUT_VARIABLE: str(self._workspace.output),
            SECRETS_VARIABLE: " ".join(self._launch.secret_names),
        }

    def _link(self, path: str, source: Path) -> None:
        if not source.exists():
            raise Unprepared(f"node {self._post.node} finds no {source}", "Check --data and --mount.")
        place = self._workspace.place_of(path)
        if not (place.exists() and place.samefile(source)):
            if not self._workspace.holds(place):
                raise Unprepared(f"{path} is outside the job's folder", "Give --data a path inside it.")
            place.parent.mkdir(parents=True, exist_ok=True)
            if place.is_dir() and not any(place.iterdir()):
                place.rmdir()
            place.symlink_to(source)

    def _set_up(self, command: str) -> None:
        self._events.write("node", state="setting up")
        if code := self._run(["/bin/sh", "-c", command], self.env):
            summary = f"--setup failed on node {self._post.node}, code {code}: {command}"
            raise Unprepared(summary, "What it printed is in the log.")

    def _provide_packages(self) -> None:
        self._events.write("node", state="installing")
        answer = self._post.folder / "packages.json"
        self._run(
            [sys.executable, *map(str, (self._post.bundle / "lib", "packages", self._post.launch, answer))],
            self.env,
        )
        said = json.loads(answer.read_bytes()) if answer.exists() else {"error": "the installer crashed"}
        if "error" in said:
            summary = f"the packages could not be installed on node {self._post.node}: {said['error']}"
            raise Unprepared(summary, "The log has the rest. --pip and --requirements choose the packages.")
        for gap in said["gaps"]:
            self._events.write("warning", text=gap)
        self.python = said["python"]
        self.env["PATH"] = _with_folder_of(self.python, self.env)


def _with_folder_of(python: str, env: Mapping[str, str]) -> str:
    """So that `python` and `pip`, in --setup and in a shell command, are those of the ranks."""
    folders = [os.path.dirname(python), *env.get("PATH", os.defpath).split(os.pathsep)]
    return os.pathsep.join(dict.fromkeys(folders))
