"""A rehearsal's folder and processes, which go when it ends, even if the kernel is killed."""

from __future__ import annotations

import contextlib
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from ...runtime.protocol.launch import JOB_VARIABLE, Launch
from ...runtime.system import reaper
from ...runtime.system.files import make_writable
from ...store.store import new_id


class Sandbox:
    def __init__(self) -> None:
        self.id = new_id()  # not the job's, by which code may name its outputs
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
        """With no grace, since nothing that the ranks might save is wanted."""
        self._reaper.communicate()
        for agent in self._agents:
            agent.kill()
            agent.wait()
        make_writable(self.folder)  # the reaper gives up at a read-only folder
        shutil.rmtree(self.folder, ignore_errors=True)

    def start_agents(self, python: str, bundle: Path, launch: Launch, env: Mapping[str, str]) -> None:
        launch_file = self.folder / "launch.json"
        launch_file.write_text(launch.to_json(), encoding="utf-8")
        agent = [python, bundle.absolute() / "lib", "agent", "--launch", launch_file, "--out", self.out]
        with (
            socket.create_server(("127.0.0.1", 0)) as listener,
            open(self.folder / "agents.log", "ab") as log,
        ):
            leader = f"--leader=127.0.0.1:{listener.getsockname()[1]}"
            for node in range(len(launch.nodes)):
                handed = [listener.fileno()] if node == 0 else []
                own = [f"--node={node}", f"--folder={self.folder / str(node)}"]
                process = subprocess.Popen(
                    [*map(str, agent), leader, *own, *(f"--listener={each}" for each in handed)],
                    cwd=self.folder,
                    env={**env, JOB_VARIABLE: self.id},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=handed,
                    start_new_session=True,
                )
                self._agents.append(process)
                self.doom(process.pid)

    def doom(self, session: int) -> None:
        """Its processes go too, whatever they have made of their environment."""
        assert self._reaper.stdin
        with contextlib.suppress(BrokenPipeError):
            self._reaper.stdin.write(f"+{session}\n".encode())

    def exit_codes(self) -> list[int | None]:
        return [agent.poll() for agent in self._agents]

    def last_words(self) -> str:
        """Of an agent that has crashed."""
        return (self.folder / "agents.log").read_text(errors="replace").strip().rpartition("\n")[2]
