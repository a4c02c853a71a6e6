"""Runs as a container's first process: starts the agent, and kills it if the container runner dies.

The image's Python runs this as a script, so it may use only the standard library of Python 3.9.
"""

from __future__ import annotations

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

STARTED = b"started\n"


def main() -> int:
    settings = json.loads(sys.stdin.buffer.readline())
    os.write(1, STARTED)
    env = {**os.environ, **settings["env"]}
    if not os.access(os.path.expanduser("~"), os.W_OK):
        env["HOME"] = env.get("DTRAIN_CACHE", "/tmp")

    command, inherited = [sys.executable, *settings["arguments"]], []
    if settings["leader_file"]:
        leader = Path(settings["leader_file"])
        if settings["leads"]:
            inherited = [_listen(leader)]
            command += ["--listener", str(inherited[0])]
        while not leader.exists():
            if os.path.exists(settings["stop_file"]):
                return 1
            time.sleep(0.05)
        command += ["--leader", leader.read_text()]
    agent = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=2, pass_fds=inherited)
    signal.signal(signal.SIGTERM, lambda *_: os.kill(agent.pid, signal.SIGTERM))  # as `docker stop` sends
    threading.Thread(target=_end_with_runner, args=[agent], daemon=True).start()
    for descriptor in inherited:
        os.close(descriptor)
    while (ended := os.wait())[0] != agent.pid:  # process 1 must also reap every orphan
        pass
    return 1 if ended[1] else 0


def _listen(leader: Path) -> int:
    """Opens node 0's socket, which can't be passed into a container, and writes its address to `leader`."""
    listener = socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)
    draft = leader.with_suffix(".draft")
    draft.write_text(f"127.0.0.1:{listener.getsockname()[1]}")
    draft.replace(leader)
    return listener.detach()


def _end_with_runner(agent: subprocess.Popen[bytes]) -> None:
    os.read(0, 1)  # the runner writes nothing more, so this returns only when its pipe closes
    os.kill(agent.pid, signal.SIGKILL)


if __name__ == "__main__":
    sys.exit(main())
