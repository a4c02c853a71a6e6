"""The first process of a node's container. It starts the agent, and ends it if the keeper dies.

It is run as a script by the image's Python, so it may use only the standard library of Python 3.9.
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
    order = json.loads(sys.stdin.buffer.readline())
    os.write(1, STARTED)
    env = {**os.environ, **order["env"]}
    if not os.access(os.path.expanduser("~"), os.W_OK):
        env["HOME"] = env.get("DTRAIN_CACHE", "/tmp")

    command, handed = [sys.executable, *order["arguments"]], []
    if order["leader_file"]:
        leader = Path(order["leader_file"])
        if order["leads"]:
            handed = [_listen(leader)]
            command += ["--listener", str(handed[0])]
        while not leader.exists():
            if os.path.exists(order["stop_file"]):
                return 1
            time.sleep(0.05)
        command += ["--leader", leader.read_text()]
    agent = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=2, pass_fds=handed)
    signal.signal(signal.SIGTERM, lambda *_: os.kill(agent.pid, signal.SIGTERM))  # such as `docker stop`'s
    threading.Thread(target=_end_with_keeper, args=[agent], daemon=True).start()
    for descriptor in handed:
        os.close(descriptor)
    while (ended := os.wait())[0] != agent.pid:  # as process 1, it inherits every orphan
        pass
    return 1 if ended[1] else 0


def _listen(leader: Path) -> int:
    """A socket can't be handed into a container, so node 0 opens it here and says where it is."""
    listener = socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)
    draft = leader.with_suffix(".draft")
    draft.write_text(f"127.0.0.1:{listener.getsockname()[1]}")
    draft.replace(leader)
    return listener.detach()


def _end_with_keeper(agent: subprocess.Popen[bytes]) -> None:
    os.read(0, 1)  # the keeper says no more, so this returns only when its pipe closes
    os.kill(agent.pid, signal.SIGKILL)


if __name__ == "__main__":
    sys.exit(main())
