"""Owns a rehearsal's folder and processes. A reaper removes them, even if the kernel is killed."""

from __future__ import annotations

import contextlib
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from ...boot import start_detached
from ...runtime.frameworks.engines.tls_identity import identity_variables
from ...runtime.protocol.agent_args import agent_command, connected_on_loopback
from ...runtime.protocol.launch import JOB_VARIABLE, Launch
from ...runtime.system import reaper
from ...runtime.system.files import log_tail, make_writable
from ...store.store import new_id
from ...wording import last_line


class Sandbox:
    def __init__(self) -> None:
        self.id = new_id()  # not the real job's id, after which code may name its outputs
        self.folder = Path(tempfile.mkdtemp(prefix="dtrain-")).resolve()
        self.out = self.folder / "out"
        self._agents: list[subprocess.Popen[bytes]] = []
        self._reaper = subprocess.Popen(
            [sys.executable, "-I", "-S", reaper.__file__, f"{JOB_VARIABLE}={self.id}", self.folder],
            stdin=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """Kills everything at once, since nothing that the ranks might save is wanted."""
        self._reaper.communicate()
        for agent in self._agents:
            agent.kill()
            agent.wait()
        make_writable(self.folder)  # the reaper gives up at a read-only folder
        shutil.rmtree(self.folder, ignore_errors=True)

    def start_agents(self, python: str, bundle: Path, launch: Launch, env: Mapping[str, str]) -> None:
        launch_file = self.folder / "launch.json"
        launch_file.write_text(launch.to_json(), encoding="utf-8")
        commands = [
            agent_command(python, bundle.absolute(), launch_file, self.out, self.folder / str(node), node)
            for node in range(len(launch.nodes))
        ]
        log, env = self.folder / "agents.log", {**env, JOB_VARIABLE: self.id, **identity_variables(launch)}
        for command, inherited in connected_on_loopback(commands):
            self._agents.append(start_detached(command, log, env=env, pass_fds=inherited, cwd=self.folder))
            self.kill_on_exit(self._agents[-1].pid)

    def kill_on_exit(self, session: int) -> None:
        """Has the reaper kill this session too, even if its processes clear their environment."""
        assert self._reaper.stdin
        with contextlib.suppress(BrokenPipeError):
            self._reaper.stdin.write(f"+{session}\n".encode())

    def exit_codes(self) -> list[int | None]:
        return [agent.poll() for agent in self._agents]

    def last_error(self) -> str:
        """Returns the last line of the agents' log, which says why an agent has crashed."""
        return last_line(log_tail(self.folder / "agents.log"))
